"""The monitoring endpoints, `/healthz` and `/metrics`."""

from django.db import Error
from django.http import HttpRequest, HttpResponse, StreamingHttpResponse
from django.views.decorators.http import require_safe
from ninja.errors import HttpError

from tracker.accounts.api_keys import read_key
from tracker.accounts.models import Project
from tracker.common.http import build_database_unavailable_response, build_json_response


def health_check(request: HttpRequest) -> HttpResponse:
    try:
        Project.objects.exists()
    except Error as error:
        return build_database_unavailable_response(
            error, lambda _, status: build_json_response({"status": "the database is unavailable"}, status)
        )
    return build_json_response({"status": "ok"})


@require_safe
def prometheus_metrics(request: HttpRequest) -> StreamingHttpResponse:
    # Imported on first use: most installs are never scraped, and prometheus_client would slow down their start.
    from tracker.operations import metrics

    caller = read_key(request)
    if not caller:
        raise HttpError(401, "Send a read key as `Authorization: Bearer KEY`.")
    return StreamingHttpResponse(metrics.render_metrics(caller.project), content_type=metrics.CONTENT_TYPE)
