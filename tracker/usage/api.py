"""The read API for usage totals and insights."""

from django.http import HttpResponse
from ninja import Query, Router, Schema
from ninja.errors import HttpError
from pydantic import Field

from tracker.accounts.api_keys import ApiRequest, read_key
from tracker.common.http import build_json_response
from tracker.common.schemas import Name
from tracker.runs.api import handle_read_query
from tracker.runs.models import Agent
from tracker.runs.schemas import UsageOut, serialize_usage
from tracker.runs.time_range import TimeRangeParams
from tracker.runs.totals import ZERO_TOTALS, sum_totals
from tracker.usage.groups import parse_group_by, query_groups
from tracker.usage.insights.agent import AgentInsight, build_agent_insight
from tracker.usage.insights.overview import Overview, build_overview
from tracker.usage.insights.tools import ToolInsight, ToolsInsight, build_tool_insight, build_tools_insight
from tracker.usage.params import PagedUsageParams
from tracker.usage.queries import STEP_DIMENSIONS

router = Router(tags=["usage"], auth=read_key)
insights_router = Router(tags=["insights"], auth=read_key, by_alias=True)
router.add_router("/insights", insights_router)

DEFAULT_GROUP_LIMIT = 1000
MAX_GROUP_LIMIT = 10_000


class UsageParams(PagedUsageParams):
    group_by: str = Field(
        default="",
        description="One or two of agent, model, provider, tool, user, day, month and tag:KEY, separated by a comma",
    )
    limit: int = Field(default=DEFAULT_GROUP_LIMIT, ge=1, le=MAX_GROUP_LIMIT)


class InsightParams(TimeRangeParams):
    limit: int = Field(default=100, ge=1, le=MAX_GROUP_LIMIT, description="How many agents, tools or end users to list")


class GroupOut(UsageOut):
    key: str = Field(description="`keys`, joined with a comma")
    keys: list[str] = Field(description="The value of each dimension, which is empty for the usage that has none")


class UsageReport(Schema):
    totals: UsageOut
    groups: list[GroupOut]
    ungrouped: UsageOut = Field(description="The tool calls if `group_by` is `model`, and the reverse. Otherwise zero")
    group_count: int = Field(description="On all pages")
    next: str | None


@router.get("/usage", response=UsageReport)
def get_usage(request: ApiRequest, params: Query[UsageParams]) -> HttpResponse:
    """Return usage from `since` up to, but not including, `until`. A time with no offset is in the project's zone.

    Groups are ordered by day or month, if they have one, and then by descending cost.
    """
    project = request.auth.project
    offset = params.offset
    with handle_read_query():
        group_by = parse_group_by(params.group_by)
        bounds = params.get_bounds_us(project.zone)
        filters = params.build_filter()
        dimensions = group_by if group_by in (["model"], ["tool"]) else STEP_DIMENSIONS
        page = query_groups(
            project, *bounds, group_by, filters, limit=params.limit, offset=offset, dimensions=dimensions
        )
        other_dimensions = [name for name in STEP_DIMENSIONS if name not in dimensions]
        ungrouped = ZERO_TOTALS
        if other_dimensions:
            ungrouped = query_groups(project, *bounds, (), filters, dimensions=other_dimensions).totals
    next_offset = offset + params.limit
    groups = [{"key": ",".join(keys), "keys": keys, **serialize_usage(totals)} for keys, totals in page.groups]
    return build_json_response(
        {
            "totals": serialize_usage(sum_totals([page.totals, ungrouped])),
            "groups": groups,
            "ungrouped": serialize_usage(ungrouped),
            "group_count": page.group_count,
            "next": str(next_offset) if next_offset < page.group_count else None,
        }
    )


@insights_router.get("/overview", response=Overview)
def get_overview(request: ApiRequest, params: Query[InsightParams]) -> Overview:
    """Compare the project's usage with the previous period, by agent. The default period is the last seven days."""
    project = request.auth.project
    with handle_read_query():
        return build_overview(project, params.resolve_range(project.zone), params.limit)


@insights_router.get("/agent", response=AgentInsight)
def get_agent(request: ApiRequest, name: Name, params: Query[InsightParams]) -> AgentInsight:
    """Return one agent's spend by model and end user, the causes of its change, and its wasted spend."""
    project = request.auth.project
    with handle_read_query():
        if not Agent.objects.filter(project=project.id, name=name).exists():
            raise HttpError(404, f"This project has no agent named {name!r}.")
        return build_agent_insight(project, params.resolve_range(project.zone), name, params.limit)


@insights_router.get("/tools", response=ToolsInsight)
def get_tools(request: ApiRequest, params: Query[InsightParams], agent: Name = "") -> ToolsInsight:
    """Return each tool's calls, failures and latency, in descending order of failures."""
    project = request.auth.project
    with handle_read_query():
        return build_tools_insight(project, params.resolve_range(project.zone), agent or None, params.limit)


@insights_router.get("/tool", response=ToolInsight)
def get_tool(request: ApiRequest, name: Name, params: Query[InsightParams], agent: Name = "") -> ToolInsight:
    """Return one tool's metrics by agent, and its failures grouped by error type and message."""
    project = request.auth.project
    with handle_read_query():
        return build_tool_insight(project, params.resolve_range(project.zone), name, agent or None, params.limit)
