"""Prepares a run's summary for display."""

from collections.abc import Callable
from typing import Any, NamedTuple

from runtab.core.money import format_usd
from tracker.dashboard import formatting
from tracker.run_analysis.baseline import Baseline
from tracker.run_analysis.summary import RunSummary
from tracker.runs.models import Run

MAX_SOURCE_ROWS = 4
MIN_REPETITION_SHARE = 0.5  # of the run's cost, for a repetition to be reported in a run that is not looping
MAX_TYPICAL_RATIO = 2  # a value within this factor of the median is typical

_CHARGE_LABELS = {
    "input": "Uncached input",
    "cache_read": "Cache reads",
    "cache_write": "Cache writes",
    "output": "Output",
    "tools": "Paid tools",
    "other": "Other charges",
}


class ChargeSegment(NamedTuple):
    charge: str
    label: str
    share: float


class MedianRow(NamedTuple):
    label: str
    value: str
    median: str
    ratio: str
    is_high: bool


def build_summary_context(run: Run, summary: RunSummary) -> dict[str, Any]:
    """Return the context of partials/run_summary.html."""
    repetition = summary.repetition
    is_repetition_notable = repetition and (
        run.looping or repetition.cost_nanos > MIN_REPETITION_SHARE * run.cost_nanos
    )
    failure = summary.frequent_failure
    is_final_error_frequent = summary.final_error and failure and failure.step_id == summary.final_error.step_id
    return {
        "summary": summary,
        "repetition": repetition if is_repetition_notable else None,
        "final_error": failure if is_final_error_frequent else summary.final_error,
        "frequent_failure": None if is_final_error_frequent else failure,
        "sources": summary.sources[:MAX_SOURCE_ROWS],
        "charges": [
            ChargeSegment(share.charge, _CHARGE_LABELS[share.charge], share.cost_nanos / run.cost_nanos)
            for share in summary.charges
        ],
        "largest_prompt": max(summary.context, key=lambda point: point.input_tokens, default=None),
        "median_rows": _build_median_rows(run, summary.baseline) if summary.baseline else [],
    }


def _build_median_rows(run: Run, baseline: Baseline) -> list[MedianRow]:
    def build_row(label: str, value: float, median: float, format_value: Callable[[Any], str]) -> MedianRow:
        is_high = value > MAX_TYPICAL_RATIO * median > 0
        return MedianRow(label, format_value(value), format_value(median), _format_ratio(value, median), is_high)

    cost_row = build_row("Cost", run.cost_nanos, baseline.cost_nanos, format_usd)
    return [
        cost_row._replace(value=formatting.format_cost(run)),
        build_row("Model calls", run.model_calls, baseline.model_calls, formatting.format_compact),
        build_row("Tokens", run.totals.tokens, baseline.tokens, formatting.format_compact),
        build_row("Duration", run.elapsed_us, baseline.duration_us, formatting.format_duration),
    ]


def _format_ratio(value: float, median: float) -> str:
    if not median:
        return formatting.NO_VALUE
    ratio = value / median
    if 0 < ratio < 0.1:
        return "<0.1\N{MULTIPLICATION SIGN}"
    return f"{ratio:,.{0 if ratio >= 10 else 1}f}\N{MULTIPLICATION SIGN}"
