"""The median of the runs that one run is compared with."""

from statistics import median

from tracker.runs.models import TOTAL_TOKENS, Run, Status
from tracker.usage.insights.common import InsightSchema, NanosOut

SAMPLE_SIZE = 200


class Baseline(InsightSchema):
    """The medians of the agent's latest ended runs before this one. Later runs fill the sample if it is not full."""

    runs: int
    typical_run_id: str  # the run with the median cost
    cost_nanos: NanosOut
    tokens: float
    model_calls: float
    tool_calls: float
    duration_us: int


def build_baseline(run: Run) -> Baseline | None:
    """Return the medians of up to `SAMPLE_SIZE` other runs of the same agent, or None if it has no other ended run."""
    peers = (
        Run.objects.filter(project=run.project_id, agent=run.agent)
        .filter_visible()
        .exclude(status=Status.RUNNING)
        .exclude(id=run.id)
        .values_list("cost_nanos", "trace_id", TOTAL_TOKENS, "model_calls", "tool_calls", "duration_us")
    )
    rows = list(peers.filter(started_us__lte=run.started_us).order_by("-started_us")[:SAMPLE_SIZE])
    rows += peers.filter(started_us__gt=run.started_us).order_by("started_us")[: SAMPLE_SIZE - len(rows)]
    if not rows:
        return None
    costs_nanos, trace_ids, token_counts, model_calls, tool_calls, durations_us = zip(*sorted(rows), strict=True)
    return Baseline(
        runs=len(rows),
        typical_run_id=trace_ids[(len(rows) - 1) // 2],
        cost_nanos=round(median(costs_nanos)),
        tokens=median(token_counts),
        model_calls=median(model_calls),
        tool_calls=median(tool_calls),
        duration_us=round(median(durations_us)),
    )
