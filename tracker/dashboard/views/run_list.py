"""The run list, with its filters and CSV export."""

from collections.abc import Iterator
from typing import Any
from zoneinfo import ZoneInfo

from django.http.response import HttpResponseBase
from django.shortcuts import render

from tracker.accounts.project_lock import ProjectState
from tracker.common.timestamps import to_datetime
from tracker.dashboard.csv_export import build_csv_response
from tracker.dashboard.decorators import PageRequest, read_only_view
from tracker.dashboard.filter_controls import FilterField, build_filter_chips, build_tag_fields
from tracker.dashboard.formatting import format_status
from tracker.dashboard.polling import render_polled_page
from tracker.dashboard.query_params import PERIOD_PRESETS, build_agent_filter_context, parse_query_params
from tracker.runs.filters import RunSearchParams
from tracker.runs.models import Status
from tracker.runs.schemas import RunOut, serialize_run
from tracker.runs.search import iterate_runs, search_runs
from tracker.runs.time_range import InvalidQueryError
from tracker.usage.run_totals import sum_matching_runs, sum_runs

_TEXT_FILTER_LABELS = {
    "model": "Model",
    "provider": "Provider",
    "tool": "Tool",
    "failed_tool": "Tool that failed",
    "error_type": "Failing with",
    "user": "End user",
    "conversation": "Conversation",
    "involving": "Involving the agent",
    "min_cost_usd": "Cost from",
    "max_cost_usd": "Cost up to",
}
_TIME_FILTER_LABELS = {"since": "From", "until": "Until"}
_FLAG_FILTER_LABELS = {
    "overrun": "Overrun",
    "looping": "Looping",
    "unpriced": "Unpriced calls",
    "estimated": "Estimated calls",
}
_FLAG_INPUT_VALUES = {True: "yes", False: "no", None: ""}
_PRESERVED_PARAMS = RunSearchParams.model_fields.keys() - {"cursor"}  # kept by a link that adds a filter
_CSV_COLUMNS = ("id", *(column for column in RunOut.model_fields if column != "id"))


@read_only_view
def run_list(request: PageRequest) -> HttpResponseBase:
    """Show a page of the runs that match the query string. `?csv` exports every match."""
    project = request.project_state
    try:
        search = parse_query_params(request, RunSearchParams)
        run_page = search_runs(project, search)
    except InvalidQueryError as error:
        context = {**_build_filter_context(request, request.GET.dict()), "error": error}
        return render(request, "dashboard/runs.html", context, status=400)
    if "csv" in request.GET:
        return build_csv_response("runs", _CSV_COLUMNS, _iterate_csv_rows(project, search))
    input_values = request.GET.dict() | _format_input_values(search, project.zone)
    context = {**_build_filter_context(request, input_values), "error": None, "search": search, "page": run_page}
    if search.text:
        context["results"] = [(run, run_page.matches_by_run_id[run.id]) for run in run_page.runs]
        context["remaining_count"] = search.limit - len(run_page.runs)
        return render_polled_page(request, "dashboard/run_search.html", context, element_id="matches")
    is_only_page = not (run_page.next or search.cursor)
    context["run_totals"] = sum_runs(run_page.runs) if is_only_page else sum_matching_runs(project, search)
    return render_polled_page(request, "dashboard/runs.html", context)


def _format_input_values(search: RunSearchParams, zone: ZoneInfo) -> dict[str, str]:
    """Return the time and flag filters of `search` in the format that their form controls require."""
    values = {name: _FLAG_INPUT_VALUES[getattr(search, name)] for name in _FLAG_FILTER_LABELS}
    since_us, until_us = search.get_bounds_us(zone)
    for name, timestamp_us in {"since": since_us, "until": until_us}.items():
        values[name] = f"{to_datetime(timestamp_us or 0, zone):%Y-%m-%d %H:%M}" if getattr(search, name) else ""
    return values


def _build_filter_context(request: PageRequest, input_values: dict[str, Any]) -> dict[str, Any]:
    values = dict.fromkeys(RunSearchParams.model_fields, "") | input_values

    def build_fields(labels: dict[str, str]) -> list[FilterField]:
        return [FilterField(name, label, values[name]) for name, label in labels.items()]

    text_fields = build_fields(_TEXT_FILTER_LABELS) + build_tag_fields(request.GET.getlist("tag"))
    time_fields = build_fields(_TIME_FILTER_LABELS)
    flag_fields = build_fields(_FLAG_FILTER_LABELS)
    return {
        **build_agent_filter_context(request, values["agent"]),
        "filters": {name: values for name, values in request.GET.lists() if name in _PRESERVED_PARAMS},
        "values": values,
        "text_fields": text_fields,
        "time_fields": time_fields,
        "flag_fields": flag_fields,
        "chips": build_filter_chips(request.GET, (*text_fields, *time_fields, *flag_fields)),
        "flag_choices": {"yes": "Yes", "no": "No"},
        "status_choices": {status.value: format_status(status) for status in Status},
        "period_presets": PERIOD_PRESETS,
    }


def _iterate_csv_rows(project: ProjectState, search: RunSearchParams) -> Iterator[list[object]]:
    for run in iterate_runs(project, search):
        fields = serialize_run(run)
        fields["started_at"] = to_datetime(run.started_us, project.zone).isoformat()
        cells = (fields[column] for column in _CSV_COLUMNS)
        yield [", ".join(cell) if isinstance(cell, list) else cell for cell in cells]
