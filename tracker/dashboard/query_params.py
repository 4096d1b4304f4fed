"""Parses the query string of a read-only page, and builds the context for the controls that set it."""

from collections.abc import Sequence
from typing import Any, Final

from pydantic import BaseModel, ValidationError

from tracker.common.timestamps import to_datetime
from tracker.dashboard.charts.colors import MAX_INDEXED_AGENTS
from tracker.dashboard.decorators import PageRequest
from tracker.dashboard.formatting import format_time_range
from tracker.dashboard.validation_messages import describe_validation_error
from tracker.runs.time_range import InvalidQueryError, Preset, TimeRange, TimeRangeParams

PERIOD_PRESETS = {
    "today": "Today",
    "yesterday": "Yesterday",
    "7d": "7 days",
    "30d": "30 days",
    "90d": "90 days",
    "this_month": "This month",
    "last_month": "Last month",
}
_DAY_PERIODS = ("today", "yesterday", "7d", "30d", "90d")
DEFAULT_PERIOD: Final = "7d"


def parse_query_params[Params: BaseModel](request: PageRequest, schema: type[Params]) -> Params:
    """Validate the query string with `schema`, which the API uses too. A blank parameter counts as omitted."""
    raw_values: dict[str, Any] = {name: value for name, value in request.GET.dict().items() if value.strip()}
    raw_values["tag"] = [tag for tag in request.GET.getlist("tag") if tag.strip()]
    try:
        return schema.model_validate(raw_values)
    except ValidationError as error:
        raise InvalidQueryError(describe_validation_error(error)) from error


def parse_time_range(
    request: PageRequest, default_period: Preset = DEFAULT_PERIOD
) -> tuple[TimeRangeParams, TimeRange]:
    """Return the parameters that select exactly the runs of the requested time range, and that time range."""
    zone = request.project.zone
    params = parse_query_params(request, TimeRangeParams)
    if not (params.period or params.since or params.until):
        params = TimeRangeParams(period=default_period)
    time_range = params.resolve_range(zone)
    if params.since or params.until:
        since = to_datetime(time_range.since_us, zone)
        until = to_datetime(time_range.until_us, zone)
        return TimeRangeParams(since=since, until=until), time_range
    return params, time_range


def build_time_range_context(
    params: TimeRangeParams, time_range: TimeRange, periods: Sequence[str] = _DAY_PERIODS
) -> dict[str, Any]:
    """Return the context for the period picker and its captions. `{% page_url %}` adds `time_query` to links."""
    return {
        "time_query": params.model_dump(mode="json", exclude_none=True),
        "time_range": time_range,
        "period_presets": {key: label for key, label in PERIOD_PRESETS.items() if key in (*periods, params.period)},
        "selected_period": params.period,
        "caption": format_time_range(time_range),
        "previous_caption": format_time_range(time_range.get_previous_range()),
    }


def build_agent_filter_context(request: PageRequest, selected_agent: str) -> dict[str, Any]:
    """Return the context for the agent filter. It is a text input if there are too many agents for a select."""
    names = sorted({*request.palette.agent_indexes, selected_agent} - {""}, key=str.casefold)
    has_all_agents = len(request.palette.agent_indexes) < MAX_INDEXED_AGENTS
    return {
        "has_all_agents": has_all_agents,
        "selected_agent": selected_agent,
        "agent_choices": {name: name for name in names},
    }
