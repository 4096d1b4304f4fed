"""A run's page, the step panel beside its waterfall, and a step's whole prompt."""

from typing import Any, NamedTuple

from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, render

from runtab.core.names import normalize_name
from tracker.budgets import partitions, versions
from tracker.budgets.approvals import list_pending_approvals
from tracker.budgets.models import Budget
from tracker.budgets.run_partitions import RunScope, list_run_partitions
from tracker.dashboard.decorators import PageRequest, read_only_view
from tracker.dashboard.polling import is_poll, render_polled_page
from tracker.dashboard.run_summary import build_summary_context
from tracker.dashboard.transcript import Message, format_json_value, parse_messages
from tracker.dashboard.waterfall import CostPoint, build_waterfall
from tracker.run_analysis.prompts import assemble_prompt, get_earlier_message_count
from tracker.run_analysis.step_tree import StepTree
from tracker.run_analysis.summary import build_run_summary
from tracker.runs.content import load_steps_content
from tracker.runs.cost_breakdown import build_cost_breakdown, describe_missing_items
from tracker.runs.models import Kind, Run, Status, Step
from tracker.runs.search import find_run

MAX_AUDIT_ENTRIES = 10
POLL_INTERVAL_S = 2
STEPS_PER_POLL_SECOND = 10_000  # a poll reads every step, so a long run is polled less often
ENDED_POLL_INTERVAL_S = 10

_SECTION_TITLES = {"input": "Input", "output": "Output"}
_TOOL_SECTION_TITLES = {"input": "Arguments", "output": "Result"}
_COST_CURVE_HEIGHT = 92  # of the SVG's 100 units, which leaves a margin above the highest value


class ContentSection(NamedTuple):
    """A step's input or output. `text` is shown if there are no `messages`."""

    title: str
    messages: list[Message]
    text: str


class CostPaths(NamedTuple):
    """SVG path data, in a 100 by 100 view box."""

    cost: str
    limit: str


@read_only_view
def run_detail(request: PageRequest, trace_id: str) -> HttpResponse:
    """Show a run, with the step `?step=` selected. A poll omits the step panel, which timeline.js loads separately.

    An ended run is polled too, because a worker or a later attempt can reopen it. The response is empty until then.
    """
    project = request.project
    run = get_run_or_404(request, trace_id)
    is_running = run.status == Status.RUNNING
    is_active = is_running or run.is_awaiting_worker
    version = f"{run.status}-{run.step_count}-{run.open_step_count}-{run.cost_nanos}-{run.overrun:d}{is_active:d}"
    if is_poll(request) and not is_running and request.GET.get("version") == version:
        return HttpResponse(status=204, headers={"Cache-Control": "no-store"})
    requested_span_id = normalize_name(request.GET.get("step")).lower()
    with StepTree(run) as tree:
        tree.fold_repetitions()
        summary = build_run_summary(request.project_state, tree)
        waterfall = build_waterfall(tree, request.palette, requested_span_id)
    limit_nanos = _get_lowest_limit_nanos(request, run)
    poll_interval_s = POLL_INTERVAL_S + run.step_count // STEPS_PER_POLL_SECOND
    context = {
        **build_summary_context(run, summary),
        "run": run,
        "version": version,
        "is_active": is_active,
        "poll_interval_s": poll_interval_s if is_active else ENDED_POLL_INTERVAL_S,
        "tags": run.get_labels("tag"),
        "waterfall": waterfall,
        "is_step_link": requested_span_id == waterfall.selected_span_id,
        "ticks_us": [waterfall.duration_us * quarter // 4 for quarter in (1, 2, 3)],
        "limit_nanos": limit_nanos,
        "cost_paths": _build_cost_paths(waterfall.cost_curve, run.cost_nanos, limit_nanos),
        "is_stop_requested": project.stopped_runs.filter(trace_id=run.trace_id).exists(),
        "approvals": list_pending_approvals(project.id).filter(call_trace_id=run.trace_id),
        "audit_entries": project.audit_entries.filter(trace_id=run.trace_id)[:MAX_AUDIT_ENTRIES],
    }
    if not is_poll(request):
        context |= _build_step_context(request, run, run.steps.get(span_id=waterfall.selected_span_id))
    return render_polled_page(request, "dashboard/run.html", context)


@read_only_view
def step_detail(request: PageRequest, trace_id: str, span_id: str) -> HttpResponse:
    """Render the step panel as a fragment."""
    run = get_run_or_404(request, trace_id)
    step = get_object_or_404(run.steps, span_id=normalize_name(span_id))
    return render(request, "dashboard/partials/step.html", _build_step_context(request, run, step))


@read_only_view
def step_prompt(request: PageRequest, trace_id: str, span_id: str) -> HttpResponse:
    """Show a model step's whole prompt."""
    run = get_run_or_404(request, trace_id)
    step = get_object_or_404(run.steps, span_id=normalize_name(span_id))
    prompt = assemble_prompt(run, step)
    messages = [
        message
        for item in prompt.messages
        for message in parse_messages(item) or parse_messages({"role": "", "content": item})
    ]
    context = {"run": run, "step": step, "prompt_messages": messages, "missing_count": prompt.missing_count}
    return render(request, "dashboard/prompt.html", context)


def get_run_or_404(request: PageRequest, trace_id: str) -> Run:
    run = find_run(request.project.id, trace_id)
    if run is None:
        raise Http404
    return run


def _build_step_context(request: PageRequest, run: Run, step: Step) -> dict[str, Any]:
    content = load_steps_content([step]).get(step.id, {})
    section_titles = _TOOL_SECTION_TITLES if step.kind == Kind.TOOL else _SECTION_TITLES
    return {
        "run": run,
        "step": step,
        "step_duration_us": step.ended_us - step.started_us,
        "first_token_us": step.call.get("first_token_us"),
        "cost_lines": build_cost_breakdown(request.project_state, step),
        "missing_messages": describe_missing_items(step),
        "sections": [
            ContentSection(title=title, messages=parse_messages(content[key]), text=format_json_value(content[key]))
            for key, title in section_titles.items()
            if key in content
        ],
        "earlier_message_count": get_earlier_message_count(content),
        "attributes": format_json_value(content.get("attributes")),
        "is_content_deleted": step.content_key and not content,
    }


def _get_lowest_limit_nanos(request: PageRequest, run: Run) -> int:
    """Return the lowest dollar limit on `run`, from its code or from a per-run budget, or 0 if it has none."""
    budgets = versions.get_index_at(request.project_state, run.finished_us, run.id)
    keys = list_run_partitions(budgets, RunScope(run.trace_id, run.agent, run.user, run.labels))
    budget_limits = partitions.query_limits(
        [(budget, partition) for budget, partition in keys if budget.unit == Budget.Unit.USD and not partition.agent]
    )
    return min(filter(None, [run.limit_nanos, *budget_limits]), default=0)


def _build_cost_paths(cost_curve: list[CostPoint], cost_nanos: int, limit_nanos: int) -> CostPaths:
    max_nanos = max(cost_nanos, limit_nanos) or 1

    def format_y(nanos: int) -> str:
        return f"{100 - _COST_CURVE_HEIGHT * nanos / max_nanos:.1f}"

    segments = "".join(f"H{100 * point.progress:.2f}V{format_y(point.cumulative_cost_nanos)}" for point in cost_curve)
    return CostPaths(cost=f"M0 100{segments}H100", limit=f"M0 {format_y(limit_nanos)}H100")
