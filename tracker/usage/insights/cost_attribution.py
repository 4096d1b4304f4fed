"""Attributes a change in spend to its causes.

Model spend is the number of calls, times the fraction that is priced, times the mean cost of a call. That mean is a
sum over the models, each with its own share of the calls, token counts, list rates and saving from caching.
Each cause is assigned its Shapley value: its effect, averaged over every order in which the causes could have changed.
The result depends on no order, and the parts sum to the whole change.
"""

from collections.abc import Mapping
from itertools import product
from math import comb
from typing import Literal, NamedTuple

from tracker.runs.totals import Totals, sum_totals

Cause = Literal[
    "runs",
    "calls_per_run",
    "sub_agent_calls",
    "unpriced_calls",
    "call_length",
    "reply_length",
    "model_price",
    "caching",
    "paid_tools",
]

DEFAULT_OUTPUT_WEIGHT = 4  # the input tokens that cost as much as one output token, for a model with no known rates
NEGLIGIBLE_SHARE = 1e-5  # of the spend; an effect this small comes from rounding the cost of each call

_CALL_COUNT_CAUSES: tuple[Cause, ...] = ("runs", "calls_per_run", "sub_agent_calls", "unpriced_calls")
_CALL_COST_CAUSES: tuple[Cause, ...] = ("call_length", "reply_length", "model_price", "caching")


class TokenRates(NamedTuple):
    """List rates, in nano-dollars per token."""

    input: float
    output: float


class PeriodSpend(NamedTuple):
    run_count: int
    sub_agent_calls: int  # the model calls made in runs that another agent started
    totals_by_model: Mapping[str, Totals]
    tool_totals: Totals


class Effect(NamedTuple):
    """The change in spend that one cause explains, and the value of its metric in each period."""

    change_nanos: int
    before: float | None
    after: float | None


class _ModelFactors(NamedTuple):
    """One model's priced calls in one period. Token counts are means per call."""

    share: float  # of all priced calls
    input_tokens: float
    output_tokens: float
    rates: TokenRates
    flat_nanos: float  # the list price of a call, if calls have no tokens
    paid_fraction: float  # of the list price, after caching


class _Period:
    """The factors of one period's model spend. One that is undefined, such as the size of zero calls, is None."""

    def __init__(self, spend: PeriodSpend, rates_by_model: Mapping[str, TokenRates]) -> None:
        totals = sum_totals(spend.totals_by_model.values())
        priced_calls = sum(map(_count_priced_calls, spend.totals_by_model.values()))
        sub_agent_calls = min(spend.sub_agent_calls, totals.model_calls) if spend.run_count else totals.model_calls
        self.cost_nanos = totals.cost_nanos
        self.models = {
            model: _build_model_factors(model_totals, priced_calls, rates_by_model.get(model))
            for model, model_totals in spend.totals_by_model.items()
            if _count_priced_calls(model_totals)
        }
        self.metrics: dict[Cause, float | None] = {
            "runs": spend.run_count,
            "calls_per_run": _divide_or_none(totals.model_calls - sub_agent_calls, spend.run_count),
            "sub_agent_calls": sub_agent_calls,
            "unpriced_calls": _divide_or_none(max(0, totals.model_calls - priced_calls), totals.model_calls),
            "call_length": self._compute_mean("input_tokens"),
            "reply_length": self._compute_mean("output_tokens"),
            "model_price": None,
            "caching": _divide_or_none(totals.cache_saved_nanos, totals.cost_nanos + totals.cache_saved_nanos),
            "paid_tools": spend.tool_totals.tool_calls,
        }

    def get_model_factors(self, model: str, other: _Period) -> _ModelFactors:
        """Return the factors of `model`. If only `other` called it, they are what this period's calls would have."""
        if model in self.models:
            return self.models[model]
        factors = other.models[model]
        if not self.models:
            return factors
        return factors._replace(
            share=0,
            input_tokens=self._compute_mean("input_tokens") or factors.input_tokens,
            output_tokens=self._compute_mean("output_tokens") or factors.output_tokens,
        )

    def compute_mean_price(self, input_tokens: float, output_tokens: float) -> float | None:
        """Return the list price, in USD per million tokens, of calls of this size to this period's mix of models."""
        list_nanos = sum(
            factors.share * (input_tokens * factors.rates.input + output_tokens * factors.rates.output)
            for factors in self.models.values()
        )
        return _divide_or_none(list_nanos / 1000, input_tokens + output_tokens) if self.models else None

    def _compute_mean(self, field: str) -> float | None:
        values = [factors.share * getattr(factors, field) for factors in self.models.values()]
        return sum(values) if values else None


def attribute_cost_change(
    before: PeriodSpend, after: PeriodSpend, rates_by_model: Mapping[str, TokenRates]
) -> dict[Cause, Effect]:
    """Return each cause's effect. `rates_by_model` divides a model's cost between its input and its output."""
    periods = (_Period(before, rates_by_model), _Period(after, rates_by_model))
    call_counts = _compute_call_counts(*periods)
    call_costs = _compute_call_costs(*periods)
    spend_by_flags = {
        (*count_flags, *cost_flags): call_count * call_cost
        for count_flags, call_count in call_counts.items()
        for cost_flags, call_cost in call_costs.items()
    }
    negligible_nanos = NEGLIGIBLE_SHARE * max(period.cost_nanos for period in periods)
    changes: dict[Cause, int] = {}
    for index, cause in enumerate((*_CALL_COUNT_CAUSES, *_CALL_COST_CAUSES)):
        change_nanos = _compute_shapley_value(spend_by_flags, index)
        changes[cause] = round(change_nanos) if abs(change_nanos) > negligible_nanos else 0
    largest_cause = max(changes, key=lambda cause: abs(changes[cause]))
    changes[largest_cause] += periods[1].cost_nanos - periods[0].cost_nanos - sum(changes.values())
    changes["paid_tools"] = after.tool_totals.cost_nanos - before.tool_totals.cost_nanos

    # Both prices are for calls of the same size, so that only a change in models or rates shows.
    input_tokens = sum(period.metrics["call_length"] or 0 for period in periods)
    output_tokens = sum(period.metrics["reply_length"] or 0 for period in periods)
    for period in periods:
        period.metrics["model_price"] = period.compute_mean_price(input_tokens, output_tokens)
    return {
        cause: Effect(nanos, periods[0].metrics[cause], periods[1].metrics[cause]) for cause, nanos in changes.items()
    }


def _count_priced_calls(totals: Totals) -> int:
    return max(0, totals.model_calls - totals.unpriced_calls)


def _build_model_factors(totals: Totals, all_priced_calls: int, rates: TokenRates | None) -> _ModelFactors:
    call_count = _count_priced_calls(totals)
    list_nanos = totals.cost_nanos + totals.cache_saved_nanos
    weights = rates or TokenRates(1, DEFAULT_OUTPUT_WEIGHT)
    weighted_tokens = totals.input_tokens * weights.input + totals.output_tokens * weights.output
    # The token counts include those of unpriced calls, unless such a call reported none.
    priced_token_share = call_count / totals.model_calls
    if totals.unpriced_calls and rates and weighted_tokens:
        priced_token_share = min(1, list_nanos / weighted_tokens)
    scale = _divide_or_none(list_nanos, weighted_tokens * priced_token_share)
    return _ModelFactors(
        share=call_count / all_priced_calls,
        input_tokens=totals.input_tokens * priced_token_share / call_count,
        output_tokens=totals.output_tokens * priced_token_share / call_count,
        rates=TokenRates(weights.input * (scale or 0), weights.output * (scale or 0)),
        flat_nanos=list_nanos / call_count if scale is None else 0,
        paid_fraction=totals.cost_nanos / list_nanos if list_nanos else 1,
    )


def _compute_call_counts(before: _Period, after: _Period) -> dict[tuple[int, ...], float]:
    """Return the number of priced calls for each choice of period, 0 or 1, for each of `_CALL_COUNT_CAUSES`."""
    value_pairs = []
    for cause in _CALL_COUNT_CAUSES:  # a factor that one period does not define counts as unchanged
        values = [value for value in (before.metrics[cause], after.metrics[cause]) if value is not None] or [0]
        value_pairs.append((values[0], values[-1]))
    call_counts = {}
    for flags in product((0, 1), repeat=len(value_pairs)):
        runs, calls_per_run, sub_agent_calls, unpriced_share = (
            pair[flag] for pair, flag in zip(value_pairs, flags, strict=True)
        )
        call_counts[flags] = (runs * calls_per_run + sub_agent_calls) * (1 - unpriced_share)
    return call_counts


def _compute_call_costs(before: _Period, after: _Period) -> dict[tuple[int, ...], float]:
    """Return the mean cost of a priced call for each choice of period, 0 or 1, for each of `_CALL_COST_CAUSES`."""
    factor_pairs = [
        (before.get_model_factors(model, after), after.get_model_factors(model, before))
        for model in sorted(before.models.keys() | after.models.keys())
    ]
    call_costs = {}
    for flags in product((0, 1), repeat=len(_CALL_COST_CAUSES)):
        cost_nanos = 0.0
        for pair in factor_pairs:
            prompt, reply, price, caching = (pair[flag] for flag in flags)
            token_nanos = prompt.input_tokens * price.rates.input + reply.output_tokens * price.rates.output
            cost_nanos += price.share * (token_nanos + price.flat_nanos) * caching.paid_fraction
        call_costs[flags] = cost_nanos
    return call_costs


def _compute_shapley_value(spend_by_flags: Mapping[tuple[int, ...], float], index: int) -> float:
    """Return the effect of changing the flag at `index`, weighted by the orders that lead to each state before it."""
    weighted_sum = 0.0
    for flags, spend in spend_by_flags.items():
        if not flags[index]:
            effect = spend_by_flags[(*flags[:index], 1, *flags[index + 1 :])] - spend
            weighted_sum += effect / (len(flags) * comb(len(flags) - 1, sum(flags)))
    return weighted_sum


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None
