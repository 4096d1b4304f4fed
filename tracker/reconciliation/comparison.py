"""Compares billed with recorded spend by day and model, and splits each difference by cause."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, timedelta
from fractions import Fraction
from typing import NamedTuple

from tracker.accounts.project_lock import ProjectState
from tracker.common.timestamps import HOUR_US, get_midnight_us
from tracker.reconciliation.models import BilledDay, ProviderAccount
from tracker.reconciliation.recorded_usage import NO_MODEL, RecordedUsage, RecordedUsageReader
from tracker.reconciliation.statement import AmountsByModel, TokenType


class Comparison(NamedTuple):
    """Amounts in nano-dollars. The last four add up to `difference`."""

    billed: int = 0
    recorded: int = 0
    untracked: int = 0  # billed tokens that no step reports; negative for recorded calls that were not billed
    inexact: int = 0  # what unpriced and estimated calls were billed, less what they were recorded at
    rates: int = 0  # the same for exactly priced calls
    unexplained: int = 0  # the provider's token counts, which the split needs, are missing

    @property
    def difference(self) -> int:
        return self.billed - self.recorded


class DayComparison(NamedTuple):
    day: date
    is_final: bool  # the costs were imported after the provider's reporting delay
    by_model: dict[str, Comparison]

    @property
    def total(self) -> Comparison:
        return sum_comparisons(self.by_model.values())


def sum_comparisons(comparisons: Iterable[Comparison]) -> Comparison:
    return Comparison._make(map(sum, zip(Comparison(), *comparisons, strict=True)))


def compare_days(project: ProjectState, account: ProviderAccount, since: date, until: date) -> list[DayComparison]:
    """Compare each imported day from `since` to `until` inclusive, newest first, in the provider's time zone."""
    reader = RecordedUsageReader(project, account.provider)
    billed_days = account.days.filter(day__range=(since, until), costs__isnull=False).order_by("-day")
    return [_compare_day(reader, account, billed_day) for billed_day in billed_days]


def compare_model(costs: Mapping[str, int], tokens: Mapping[str, int], usage: RecordedUsage) -> Comparison:
    """Split the difference for one model, given the provider's `costs` and `tokens` by token type.

    The provider's own cost per token of each type prices the recorded tokens. What remains of the bill is untracked.
    """
    billed = sum(costs.values())
    recorded = usage.exact.cost_nanos + usage.inexact.cost_nanos
    comparison = Comparison(billed=billed, recorded=recorded)
    if not (usage.exact.call_count or usage.inexact.call_count) or not billed:
        return comparison._replace(untracked=comparison.difference)
    token_costs = {token_type: cost for token_type, cost in costs.items() if cost and token_type != TokenType.OTHER}
    if not token_costs or not all(tokens.get(token_type) for token_type in token_costs):
        return comparison._replace(unexplained=comparison.difference)

    # A cost without tokens cannot be checked, so it is assumed to be what was billed.
    billed_exact = Fraction(usage.exact.tokenless_nanos)
    billed_inexact = Fraction(usage.inexact.tokenless_nanos)
    for token_type, cost in token_costs.items():
        rate = Fraction(cost, tokens[token_type])
        exact_count = usage.exact.tokens[token_type]
        billed_exact += rate * exact_count
        # An estimate can exceed what was billed.
        billed_inexact += rate * min(usage.inexact.tokens[token_type], max(0, tokens[token_type] - exact_count))
    rates = round(billed_exact) - usage.exact.cost_nanos
    inexact = round(billed_inexact) - usage.inexact.cost_nanos
    return comparison._replace(untracked=comparison.difference - rates - inexact, inexact=inexact, rates=rates)


def _compare_day(reader: RecordedUsageReader, account: ProviderAccount, billed_day: BilledDay) -> DayComparison:
    end_us = get_midnight_us(billed_day.day + timedelta(days=1), account.zone)
    costs = _group_by_model_id(reader, billed_day.costs or {})
    tokens = _group_by_model_id(reader, billed_day.tokens)
    usage_by_model = reader.sum_usage(get_midnight_us(billed_day.day, account.zone), end_us, billed_models=costs)
    by_model = {
        model: compare_model(costs[model], tokens[model], usage_by_model.get(model) or RecordedUsage())
        for model in sorted(costs.keys() | usage_by_model.keys())
    }
    if set(billed_day.costs or ()) == {NO_MODEL} and usage_by_model.keys() - {NO_MODEL}:  # not broken down by model
        total = sum_comparisons(by_model.values())
        by_model = {NO_MODEL: Comparison(billed=total.billed, recorded=total.recorded, unexplained=total.difference)}
    is_final = billed_day.imported_us >= end_us + account.delay_hours * HOUR_US
    return DayComparison(billed_day.day, is_final, by_model)


def _group_by_model_id(reader: RecordedUsageReader, amounts: AmountsByModel) -> defaultdict[str, Counter[str]]:
    grouped: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, amount_by_type in amounts.items():
        grouped[reader.get_model_id(name)].update(amount_by_type)
    return grouped
