"""Splits a run's cost by the model or tool that was paid, and by what was billed."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

from django.db.models import Case, Count, F, Max, Q, Sum, When

from tracker.accounts.project_lock import ProjectState
from tracker.db.planner_hints import filter_in_storage_order
from tracker.prices.price_list_cache import get_price_list
from tracker.runs.models import Kind, Run, Step
from tracker.runs.totals import TOTALS_COLUMNS, Totals, sum_totals
from tracker.usage.insights.common import InsightSchema, NanosOut, TotalsOut

type Charge = Literal["input", "cache_read", "cache_write", "output", "tools", "other"]

MAX_SPLIT_GROUPS = 200  # the cost of cheaper groups of steps counts as `other`

_CHARGES: tuple[Charge, ...] = get_args(Charge.__value__)


class CostSource(InsightSchema):
    """One agent's calls to one model or paid tool."""

    kind: Literal["model", "tool"]
    name: str
    agent: str
    calls: int
    usage: TotalsOut


class ChargeShare(InsightSchema):
    """What one kind of token cost, approximately. `other` is stated costs and calls that have no token rates."""

    charge: Charge
    cost_nanos: NanosOut


def split_run_cost(project: ProjectState, run: Run) -> tuple[list[CostSource], list[ChargeShare]]:
    """Return the run's sources and charges, most expensive first. Each list sums to the run's cost."""
    rows: Iterable[Any] = (
        filter_in_storage_order(Step.objects.filter(run=run.id))
        .filter(Q(model_calls__gt=0) | Q(cost_nanos__gt=0))
        .annotate(source_name=Case(When(kind=Kind.TOOL, then=F("name")), default=F("model")))
        .values("kind", "source_name", "agent", "price_source")
        .annotate(calls=Count("id"), sample_id=Max("id"), **{f"sum_{name}": Sum(name) for name in TOTALS_COLUMNS})
    )
    groups = sorted(rows, key=lambda row: -row["sum_cost_nanos"])
    samples = Step.objects.in_bulk([group["sample_id"] for group in groups[:MAX_SPLIT_GROUPS]])
    sources: dict[tuple[str, str, str], CostSource] = {}
    cost_by_charge = dict.fromkeys(_CHARGES, 0)
    for group in groups:
        totals = Totals.from_columns(group[f"sum_{name}"] for name in TOTALS_COLUMNS)
        kind: Literal["model", "tool"] = "tool" if group["kind"] == Kind.TOOL else "model"
        source = sources.setdefault(
            (kind, group["source_name"], group["agent"]),
            CostSource(kind=kind, name=group["source_name"], agent=group["agent"], calls=0, usage=Totals()),
        )
        source.calls += group["calls"]
        source.usage = sum_totals([source.usage, totals])
        weights: dict[Charge, int] = {"tools": 1}
        if kind == "model":
            weights = _weigh_charges(project, samples.get(group["sample_id"]), totals)
        for charge, cost_nanos in _apportion_cost(totals.cost_nanos, weights).items():
            cost_by_charge[charge] += cost_nanos
    charges = [ChargeShare(charge=charge, cost_nanos=nanos) for charge, nanos in cost_by_charge.items() if nanos]
    return (
        sorted(sources.values(), key=lambda source: (-source.usage.cost_nanos, source.name, source.agent)),
        sorted(charges, key=lambda share: -share.cost_nanos),
    )


def _weigh_charges(project: ProjectState, sample: Step | None, totals: Totals) -> dict[Charge, int]:
    """Return what each kind of token in `totals` would cost at the rates of the call `sample`, in any unit."""
    quote = None
    if sample and sample.price_source in ("override", "catalogue"):
        quote = get_price_list(project).get_quote(sample.call, sample.started_us)
    if not sample or not quote:
        return {"other": 1}
    counts: dict[Charge, int] = {
        "input": max(0, totals.input_tokens - totals.cache_read_tokens - totals.cache_write_tokens),
        "cache_read": totals.cache_read_tokens,
        "cache_write": totals.cache_write_tokens,
        "output": totals.output_tokens,
    }
    weights = {
        charge: count * quote.rate_table.get_nanos_per_million(f"{charge}_tokens", sample.input_tokens)
        for charge, count in counts.items()
    }
    return weights if any(weights.values()) else {"other": 1}


def _apportion_cost(cost_nanos: int, weights: dict[Charge, int]) -> dict[Charge, int]:
    """Divide `cost_nanos` in proportion to `weights`. The largest part takes the rounding remainder."""
    total_weight = sum(weights.values())
    parts = {charge: cost_nanos * weight // total_weight for charge, weight in weights.items()}
    parts[max(weights, key=weights.__getitem__)] += cost_nanos - sum(parts.values())
    return parts
