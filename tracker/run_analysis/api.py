"""The endpoints that explain a run."""

from typing import Any

import orjson
from django.http import HttpResponse
from ninja import Router
from pydantic import BaseModel, Field

from tracker.accounts.api_keys import ApiRequest, read_key
from tracker.common.http import build_json_response
from tracker.run_analysis.comparison import RunComparison, compare_runs
from tracker.run_analysis.prompts import assemble_prompt
from tracker.run_analysis.step_tree import StepTree
from tracker.run_analysis.summary import RunSummary, build_run_summary
from tracker.runs.api import get_run_or_404, get_step_or_404, handle_read_query

router = Router(tags=["runs"], auth=read_key, by_alias=True)


class PromptOut(BaseModel):
    messages: list[Any]
    missing_messages: int = Field(description="The number of earlier messages that no stored step has")


@router.get("/runs/{trace_id}/summary", response=RunSummary)
def get_run_summary(request: ApiRequest, trace_id: str) -> RunSummary:
    """Return what the run's cost went on, what repeated and failed, its prompt sizes, and its agent's medians."""
    with handle_read_query(), StepTree(get_run_or_404(request, trace_id)) as tree:
        tree.fold_repetitions()
        return build_run_summary(request.auth.project, tree)


@router.get("/runs/{trace_id}/comparison/{other_trace_id}", response=RunComparison)
def get_run_comparison(request: ApiRequest, trace_id: str, other_trace_id: str) -> RunComparison:
    """Align the steps of this run, on the left, with those of another. Repeated steps are merged."""
    with handle_read_query():
        return compare_runs(get_run_or_404(request, trace_id), get_run_or_404(request, other_trace_id))


@router.get("/runs/{trace_id}/steps/{span_id}/prompt", response=PromptOut)
def get_step_prompt(request: ApiRequest, trace_id: str, span_id: str) -> HttpResponse:
    """Return a model step's whole prompt, including the messages that earlier steps stored."""
    with handle_read_query():
        run = get_run_or_404(request, trace_id)
        prompt = assemble_prompt(run, get_step_or_404(run, span_id))
    messages = [orjson.Fragment(orjson.dumps(message)) for message in prompt.messages]
    return build_json_response({"messages": messages, "missing_messages": prompt.missing_count})
