"""The context that base.html needs. Expensive values are callables, which a template calls only if it uses them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from tracker.common.page_urls import build_page_url
from tracker.dashboard.decorators import PageRequest
from tracker.operations.job_health import has_stalled_jobs


class NavigationSection(NamedTuple):
    label: str
    url_name: str
    url_name_prefixes: tuple[str, ...]  # it is also current on each route whose name starts with one of these


class NavigationLink(NamedTuple):
    label: str
    url: str
    is_current: bool


MAIN_SECTIONS = (
    NavigationSection("Overview", "overview", ("overview", "agent")),
    NavigationSection("Spend", "spend", ("spend", "statement", "savings")),
    NavigationSection("Runs", "runs", ("run", "conversation")),
    NavigationSection("Tools", "tools", ("tools",)),
    NavigationSection("Budgets", "budgets", ("budget", "approval")),
    NavigationSection("Alerts", "alerts", ("alert",)),
    NavigationSection(
        "Settings", "settings", ("settings", "member", "key", "connect", "channel", "price", "reconciliation", "audit")
    ),
)
SPEND_SECTIONS = (
    NavigationSection("Breakdown", "spend", ()),
    NavigationSection("Agents", "spend_agents", ()),
    NavigationSection("Models", "spend_models", ()),
    NavigationSection("End users", "spend_users", ()),
    NavigationSection("Statements", "statements", ("statement",)),
    NavigationSection("Savings", "savings", ()),
)
SETTINGS_SECTIONS = (
    NavigationSection("Project", "settings", ("settings",)),
    NavigationSection("Members", "members", ("member",)),
    NavigationSection("API keys", "keys", ("key",)),
    NavigationSection("Connect", "connect", ("connect",)),
    NavigationSection("Channels", "channels", ("channel",)),
    NavigationSection("Prices", "prices", ("price",)),
    NavigationSection("Reconciliation", "reconciliation", ("reconciliation",)),
    NavigationSection("Audit log", "audit_log", ()),
)
_SPEND_PARAMS = ("period", "since", "until", "tag")  # they stay when the tab changes


def navigation(request: PageRequest) -> dict[str, Any]:
    """Provide the project, the user's role and the navigation links. Outside a project, `project` is None."""
    if not hasattr(request, "project"):
        return {"project": None}
    return {
        "project": request.project,
        "is_admin": request.is_admin,
        "workers_stalled": has_stalled_jobs,
        "main_links": partial(_build_links, MAIN_SECTIONS, request),
        "spend_links": partial(_build_links, SPEND_SECTIONS, request, _SPEND_PARAMS),
        "settings_links": partial(_build_links, SETTINGS_SECTIONS, request),
    }


def _build_links(
    sections: Sequence[NavigationSection], request: PageRequest, kept_params: Sequence[str] = ()
) -> list[NavigationLink]:
    query = {name: request.GET.getlist(name) for name in kept_params}
    url_name = request.resolver_match.view_name if request.resolver_match else ""
    return [
        NavigationLink(
            label=section.label,
            url=build_page_url(section.url_name, request.project.id, query),
            is_current=url_name == section.url_name or url_name.startswith(section.url_name_prefixes),
        )
        for section in sections
    ]
