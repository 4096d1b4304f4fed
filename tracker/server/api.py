"""The HTTP API: the routers of all apps, and their shared exception handlers."""

from typing import Any

from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse
from ninja import NinjaAPI
from ninja.errors import AuthenticationError

from tracker.common.http import INVALID_API_KEY_MESSAGE, build_error_response
from tracker.server.query_parameters import reject_unknown_parameters

api = NinjaAPI(title="runtab", version="1", urls_namespace="api")
api.add_decorator(reject_unknown_parameters)

for router_path in (
    "tracker.ingest.native.steps.router",
    "tracker.ingest.native.holds.router",
    "tracker.ingest.native.exchanges.api.router",
    "tracker.ingest.native.heartbeat.router",
    "tracker.ingest.native.current_key.router",
    "tracker.ingest.native.key_fingerprints.router",
    "tracker.usage.api.router",
    "tracker.runs.api.router",
    "tracker.savings.api.router",
    "tracker.runs.conversations_api.router",
    "tracker.run_analysis.api.router",
    "tracker.budgets.api.budgets.router",
    "tracker.alerts.api.alerts.router",
    "tracker.alerts.api.channels.router",
    "tracker.statements.api.router",
    "tracker.dashboard.statement_csv.router",
    "tracker.operations.prices_api.router",
    "tracker.reconciliation.api.router",
    "tracker.accounts.api.router",
    "tracker.operations.api.router",
    "tracker.operations.audit_api.router",
):
    api.add_router("", router_path)


@api.exception_handler(AuthenticationError)
def _handle_authentication_error(request: HttpRequest, error: object) -> HttpResponse:
    return build_error_response(INVALID_API_KEY_MESSAGE, 401)


@api.exception_handler(ValidationError)
def _handle_validation_error(request: HttpRequest, error: Any) -> HttpResponse:
    return build_error_response(" ".join(error.messages), 422)
