"""URLs of a project's pages, for alerts and for the dashboard. The routes are defined in `tracker.dashboard.urls`.

A table has hundreds of links, and one `reverse` call per link would dominate its render time, so paths are cached.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from urllib.parse import quote_plus

from django.urls import reverse

type PageQuery = Mapping[str, str | Sequence[str]]  # a parameter with several values is repeated

_quote_value = lru_cache(maxsize=4096)(quote_plus)


def build_page_url(url_name: str, project_id: int, query: PageQuery | None = None) -> str:
    """Return the URL of the route `url_name`, whose only argument is the project. Empty `query` values are omitted."""
    path = _get_page_path(url_name, project_id)
    query_string = "&".join(
        f"{name}={_quote_value(value)}"
        for name, values in (query or {}).items()
        if values
        for value in ([values] if isinstance(values, str) else values)
    )
    return f"{path}?{query_string}" if query_string else path


def build_run_url(project_id: int, trace_id: str, span_id: str = "") -> str:
    """Return the URL of a run's page, with the step `span_id` selected if it is set. Both ids are hexadecimal."""
    path = f"{_get_page_path('runs', project_id)}/{trace_id}"
    return f"{path}?step={span_id}" if span_id else path


def build_agent_url(project_id: int, agent_name: str) -> str:
    return build_page_url("agent", project_id, {"name": agent_name})


def build_inbox_url(project_id: int) -> str:
    return build_page_url("alerts", project_id)


def build_alert_url(project_id: int, alert_id: int) -> str:
    return f"{build_inbox_url(project_id)}/{alert_id}"


def build_prices_url(project_id: int) -> str:
    return build_page_url("prices", project_id)


def build_budget_url(project_id: int, budget_id: int) -> str:
    return f"{_get_page_path('budgets', project_id)}/{budget_id}"


def build_approval_url(project_id: int, approval_id: int) -> str:
    return reverse("approval", args=[project_id, approval_id])


@lru_cache(maxsize=1024)
def _get_page_path(url_name: str, project_id: int) -> str:
    return reverse(url_name, args=[project_id])
