"""Access control of every URL, for every kind of caller. A new route fails these tests until it is listed here."""

import re
from contextlib import contextmanager

import pytest
from django.db import transaction
from django.test import Client
from django.urls import URLResolver, get_resolver
from ninja.utils import normalize_path

from tests.support.accounts import create_member, make_signed_in_client
from tests.support.api import Api
from tests.support.install import build_url_parameters, get_all_rows, populate_project
from tracker.accounts.projects import get_or_create_project
from tracker.server.api import api as ninja_api

pytestmark = pytest.mark.slow

# The scope that each route requires. An admin key may use all of them.
API_ROUTES_BY_SCOPE = {
    "ingest": """
        POST /holds/exchange, POST /steps/exchanges,
        POST /steps, POST /holds, POST /holds/renew, POST /holds/release, GET /policy, POST /heartbeat,
        GET /contexts, POST /contexts, GET /key-fingerprints, GET /key
    """,
    "read": """
        GET /usage, GET /drops, GET /project, GET /prices, GET /controls, GET /audit,
        GET /insights/overview, GET /insights/agent, GET /insights/tools, GET /insights/tool,
        GET /runs, GET /runs/{trace_id}, GET /runs/{trace_id}/steps/{span_id},
        GET /runs/{trace_id}/steps, GET /runs/{trace_id}/steps/{span_id}/prompt, GET /runs/{trace_id}/summary,
        GET /runs/{trace_id}/comparison/{other_trace_id}, GET /conversations, GET /conversations/{conversation_id},
        GET /budgets, GET /budgets/{budget_id}, GET /budgets/{budget_id}/periods, GET /budgets/{budget_id}/burn-down,
        GET /budget-advice, GET /approvals, GET /approvals/{approval_id}, GET /alerts, GET /alerts/{alert_id},
        GET /alerts/{alert_id}/occurrences,
        GET /channels, GET /channels/{channel_id}, GET /channels/{channel_id}/messages, GET /alert-rules, GET /mutes,
        GET /statements, GET /statements/draft, GET /statements/{statement_id}, GET /statements/{statement_id}/csv,
        GET /report-schedules,
        GET /savings, GET /savings/what-if,
        GET /reconciliation, GET /reconciliation/{provider}
    """,
    "admin": """
        POST /budgets, PATCH /budgets/{budget_id}, DELETE /budgets/{budget_id}, POST /controls,
        POST /approvals/{approval_id}/grant, POST /approvals/{approval_id}/deny, POST /runs/{run_id}/stop,
        POST /approvals/{approval_id}/undo, POST /budgets/apply,
        POST /statements, POST /statements/{statement_id}/send,
        POST /report-schedules, DELETE /report-schedules/{schedule_id},
        POST /alerts/{alert_id}/acknowledge, POST /channels, PATCH /channels/{channel_id},
        DELETE /channels/{channel_id}, POST /channels/{channel_id}/test,
        POST /channels/{channel_id}/messages/{message_id}/retry,
        PATCH /alert-rules, POST /alerts/{alert_id}/mute, DELETE /mutes/{mute_id},
        POST /prices, POST /prices/reprice, DELETE /prices/{rule_id}, GET /keys, POST /keys, DELETE /keys/{key_id},
        GET /members, POST /members, PATCH /members/{member_id}, DELETE /members/{member_id},
        POST /members/{member_id}/reset-password, PATCH /project, DELETE /project, DELETE /content, POST /erasures,
        POST /reconciliation, POST /reconciliation-imports, DELETE /reconciliation/{provider}
    """,
}
SCOPE_BY_ROUTE = {
    (route.split()[0], f"/api/v1{route.split()[1]}"): scope
    for scope in API_ROUTES_BY_SCOPE
    for route in API_ROUTES_BY_SCOPE[scope].split(",")
} | {("GET", "/metrics"): "read"}
SCOPE_BY_ROUTE |= {
    ("POST", path): "ingest" for path in ("/v1/traces", "/v1/logs", "/v1/metrics", "/api/public/otel/v1/traces")
}
BODIES = {
    "/api/v1/members/{member_id}": {"role": "admin"},
    "/api/v1/approvals/{approval_id}/grant": {"amount": "1"},
    "/api/v1/statements/{statement_id}/send": {"channel_id": 0},
    "/api/v1/alerts/{alert_id}/mute": {"hours": 1},
}

OTHER_URLS = {
    "anyone": (
        "healthz, login, logout, sso/login, sso/callback, welcome/<slug:token>, join/<slug:token>, "
        "api/v1/, api/v1/docs, api/v1/openapi.json"
    ),
    "a key": "metrics, ^(?:api/public/otel/)?v1/(?P<signal>traces|logs|metrics)/?$",
    "an account": ", password, projects/new",
}
# A project's pages, by the role that may GET them. Only an admin may POST.
PAGES_BY_ROLE = {
    "viewer": """
        overview connect first_run agent runs run run_step tools budgets budget approval prices
        statements statement_draft statement
        spend spend_agents spend_models spend_users savings
        run_prompt run_comparison conversations conversation
        alerts alert alert_rules alert_log channels settings members keys reconciliation audit_log
    """,
    "admin": "budget_new budget_limit_suggestion budget_edit channel_new channel settings_delete",
    "post only": """
        budget_delete approval_undo run_stop agent_control prices_reprice price_delete
        statement_issue statement_send statement_schedule_new statement_schedule_delete
        alerts_acknowledge alert_acknowledge alert_mute alert_unmute alert_retry channel_test channel_delete
        settings_erase_user
        settings_retention settings_erase member_role member_reset member_remove key_revoke reconciliation_delete
    """,
}
ROLE_BY_PAGE = {name: role for role, names in PAGES_BY_ROLE.items() for name in names.split()}
FORM_DATA = {"hours": 24, "role": "admin"}
PROJECT_PREFIX = "p/<int:project_id>/"


def iterate_routes(patterns=None, prefix=""):
    for pattern in patterns or get_resolver().url_patterns:
        if isinstance(pattern, URLResolver):
            yield from iterate_routes(pattern.url_patterns, prefix + str(pattern.pattern))
        else:
            yield prefix + str(pattern.pattern), pattern.name


def test_every_route_is_listed():
    operations = {
        (method, re.sub(r"\{\w+:", "{", normalize_path(f"/api/v1/{router.prefix}/{path}")))
        for router in ninja_api._get_bound_routers()
        for path, view in router.path_operations.items()
        for operation in view.operations
        for method in operation.methods
    }
    assert operations == {route for route in SCOPE_BY_ROUTE if route[1].startswith("/api/v1/")}
    assert {name for route, name in iterate_routes() if route.startswith(PROJECT_PREFIX)} == set(ROLE_BY_PAGE)
    route_by_path = {re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", f"/{route}"): route for route, _ in iterate_routes()}
    non_api_routes = {route for path, route in route_by_path.items() if path not in {path for _, path in operations}}
    listed = {route for routes in OTHER_URLS.values() for route in routes.split(", ")}
    assert {route for route in non_api_routes if not route.startswith(PROJECT_PREFIX)} == listed


@pytest.fixture
def ids(project, receiver):
    return build_url_parameters(populate_project(project, receiver.url))


@contextmanager
def roll_back_changes():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


@contextmanager
def assert_database_unchanged():
    def get_comparable_rows():
        rows = get_all_rows()
        rows["accounts_apikey"] = [{**key, "last_used_us": 0} for key in rows["accounts_apikey"]]
        return rows

    before = get_comparable_rows()
    yield
    assert get_comparable_rows() == before


def test_api_accepts_only_keys_with_the_required_scope_and_project(project, ids):
    client_by_scope = {scope: Api(project, scope).client for scope in API_ROUTES_BY_SCOPE}
    outsider = Api(get_or_create_project("elsewhere")).client
    revoked = Api(project)
    revoked.delete(f"/keys/{project.keys.latest('id').id}")
    unauthenticated_clients = (
        Client(),
        revoked.client,
        make_signed_in_client(create_member(project, "guest")),
        make_signed_in_client(create_member(project, "boss", "admin")),
    )

    def send_request(client, method, path):
        send = getattr(client, method.lower())
        if method == "GET":
            return send(path.format(**ids))
        return send(path.format(**ids), BODIES.get(path, {}), content_type="application/json")

    with assert_database_unchanged():
        for (method, path), required_scope in SCOPE_BY_ROUTE.items():
            assert [send_request(client, method, path).status_code for client in unauthenticated_clients] == [
                401
            ] * len(unauthenticated_clients), path
            for scope, client in client_by_scope.items():
                if scope in (required_scope, "admin"):
                    with roll_back_changes():
                        assert send_request(client, method, path).status_code in (200, 201, 202, 204, 422), (
                            scope,
                            path,
                        )
                else:
                    assert send_request(client, method, path).status_code == 403, (scope, method, path)
            if "{" in path:
                assert send_request(outsider, method, path).status_code == 404, (method, path)
            elif method == "GET":
                response_text = send_request(outsider, method, path).getvalue().decode()
                assert not re.search(rf'"bot"|acme|house|viewer"|Webhook|{ids["trace_id"]}', response_text), path


def test_pages_allow_members_to_read_and_only_admins_to_write(project, ids):
    other_project = get_or_create_project("elsewhere")
    viewer = make_signed_in_client(create_member(project, "guest"))
    admin = make_signed_in_client(create_member(project, "boss", "admin"))
    outsider = make_signed_in_client(create_member(other_project, "stranger", "admin"))
    signed_out = Client(), *(Api(project, scope).client for scope in API_ROUTES_BY_SCOPE)
    ids = {**ids, "message_id": ids["message_number"]}

    def request_statuses(client, path):
        """Return the status codes of a GET and a POST."""
        return client.get(path, {"name": "bot"}).status_code, client.post(path, FORM_DATA).status_code

    def build_path(route, project):
        return re.sub(r"<(?:\w+:)?(\w+)>", lambda name: str({**ids, "project_id": project.id}[name[1]]), f"/{route}")

    with assert_database_unchanged():
        for route in OTHER_URLS["an account"].split(", "):
            assert {client.get(f"/{route}").url for client in signed_out} == {f"/login?next=/{route}"}
        assert request_statuses(viewer, "/projects/new") == (403, 403)

        for route, name in iterate_routes():
            if not route.startswith(PROJECT_PREFIX):
                continue
            path = build_path(route, project)
            role = ROLE_BY_PAGE[name]
            for client in signed_out:
                assert client.get(path).url == client.post(path).url == f"/login?next={path}"
            assert request_statuses(outsider, path) == (404, 404), name
            # This project's ids must not resolve under the outsider's own project.
            if "_id>" in route.removeprefix(PROJECT_PREFIX):
                assert set(request_statuses(outsider, build_path(route, other_project))) <= {302, 404, 405}, name
            get_status, post_status = request_statuses(viewer, path)
            assert get_status in {"viewer": (200, 204), "admin": (403,), "post only": (302, 403)}[role], name
            assert post_status == 403, name
            with roll_back_changes():
                get_status, post_status = request_statuses(admin, path)
            assert get_status in ((302,) if role == "post only" else (200, 204)), name
            assert post_status in (200, 204, 302, 400, 405), name
