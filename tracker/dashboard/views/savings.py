"""The Savings page: ranked recommendations, and the cost of the same tokens on another model."""

from django.http.response import HttpResponseBase
from django.shortcuts import render

from tracker.common.schemas import Name
from tracker.dashboard.decorators import PageRequest, read_only_view
from tracker.dashboard.formatting import format_time_range
from tracker.dashboard.query_params import (
    build_agent_filter_context,
    build_time_range_context,
    parse_query_params,
    parse_time_range,
)
from tracker.runs.time_range import InvalidQueryError
from tracker.savings.api import SavingsParams
from tracker.savings.report import build_savings_report
from tracker.savings.scope import build_scope
from tracker.savings.what_if import build_what_if


class SavingsPageParams(SavingsParams):
    model: Name = ""  # of the what-if


@read_only_view
def savings_list(request: PageRequest) -> HttpResponseBase:
    """Show the savings of the project or of `?agent=`, and with `?model=` the what-if on that model."""
    params = parse_query_params(request, SavingsPageParams)
    time_params, time_range = parse_time_range(request)
    scope = build_scope(request.project_state, time_range, params.agent)
    what_if = None
    what_if_error = None
    if params.model:
        try:
            what_if = build_what_if(scope, params.model)
        except InvalidQueryError as error:
            what_if_error = error
    context = {
        **build_time_range_context(time_params, time_range),
        **build_agent_filter_context(request, params.agent),
        "caption": format_time_range(scope.days),
        "report": build_savings_report(scope, params.limit),
        "what_if_model": params.model,
        "what_if": what_if,
        "what_if_error": what_if_error,
    }
    return render(request, "dashboard/savings.html", context)
