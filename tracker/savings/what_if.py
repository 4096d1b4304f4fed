"""Prices a period's analyzed tokens at another model's current rates."""

from collections import defaultdict
from typing import NamedTuple

from django.db.models import Max, Sum
from pydantic import Field

from runtab.core.pricing.rate_table import RateTable
from tracker.common.timestamps import now_us
from tracker.prices.price_list_cache import get_price_list
from tracker.runs.time_range import InvalidQueryError
from tracker.savings.models import ALL_AGENTS, TokenUsage
from tracker.savings.scope import Coverage, ReportScope
from tracker.usage.insights.common import InsightSchema, NanosOut

CAVEAT = (
    "This prices the same token counts, cache reads included, at the other model's standard rates today. It does not "
    "judge quality: that model may answer worse, count tokens differently, or need more calls."
)


class ModelComparison(InsightSchema):
    model: str
    calls: int
    cost_nanos: NanosOut
    what_if_nanos: NanosOut
    saving_nanos: NanosOut = Field(description="Negative if the other model costs more")
    exceeds_context_window: bool = Field(description="Whether a prompt was too long for the other model")


class WhatIf(InsightSchema):
    coverage: Coverage
    priced_as: str
    cost_nanos: NanosOut
    what_if_nanos: NanosOut
    saving_nanos: NanosOut
    excluded_nanos: NanosOut = Field(description="Spend on tools, media, embeddings, and stated or estimated calls")
    models: list[ModelComparison]
    caveat: str


class _UsageSums(NamedTuple):
    call_count: int
    input_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cache_write_1h_tokens: int
    output_tokens: int
    cost_nanos: int


def build_what_if(scope: ReportScope, model: str, provider: str = "") -> WhatIf:
    """Compare the cost of each model that was used with that of `model`, as `provider` or its vendor sells it."""
    prices = get_price_list(scope.project)
    quote = prices.get_quote({"model": model, "provider": provider}, now_us())
    if not quote or not (
        quote.rate_table.is_free or {"input_tokens", "output_tokens"} <= quote.rate_table.rates.keys()
    ):
        raise InvalidQueryError(
            f"The model {model!r} has no rates for input and output tokens. Check its name, or add a price for it."
        )
    entry = prices.find_entry(provider, model, "", now_us())
    context_window = entry.model.context_window if entry else None

    groups = scope.filter_results(TokenUsage.objects.filter(agent=scope.agent or ALL_AGENTS)).values_list(
        "model", "size_class"
    )
    sums_by_model = defaultdict(list)
    oversized_models = set()
    rows = groups.annotate(Max("max_input_tokens"), *(Sum(column) for column in _UsageSums._fields))
    for name, _, max_tokens, *values in rows:
        sums_by_model[name].append(_UsageSums._make(values))
        if context_window and max_tokens > context_window:
            oversized_models.add(name)
    excluded_nanos = sum(sums.cost_nanos for sums in sums_by_model.pop("", ()))

    comparisons = []
    for name, size_classes in sums_by_model.items():
        cost_nanos = sum(sums.cost_nanos for sums in size_classes)
        what_if_nanos = sum(_calculate_cost(sums, quote.rate_table) for sums in size_classes)
        comparison = ModelComparison(
            model=name,
            calls=sum(sums.call_count for sums in size_classes),
            cost_nanos=cost_nanos,
            what_if_nanos=what_if_nanos,
            saving_nanos=cost_nanos - what_if_nanos,
            exceeds_context_window=name in oversized_models,
        )
        comparisons.append(comparison)
    return WhatIf(
        coverage=scope.measure_coverage(),
        priced_as=quote.priced_as,
        cost_nanos=sum(comparison.cost_nanos for comparison in comparisons),
        what_if_nanos=sum(comparison.what_if_nanos for comparison in comparisons),
        saving_nanos=sum(comparison.saving_nanos for comparison in comparisons),
        excluded_nanos=excluded_nanos,
        models=sorted(comparisons, key=lambda comparison: (-comparison.cost_nanos, comparison.model)),
        caveat=CAVEAT,
    )


def _calculate_cost(sums: _UsageSums, rate_table: RateTable) -> int:
    """Return the cost of calls of one size class, at the tier of their mean size."""
    exclusive_counts = {
        "input_tokens": sums.input_tokens - sums.cache_read_tokens - sums.cache_write_tokens,
        "cache_read_tokens": sums.cache_read_tokens,
        "cache_write_tokens": sums.cache_write_tokens - sums.cache_write_1h_tokens,
        "cache_write_1h_tokens": sums.cache_write_1h_tokens,
        "output_tokens": sums.output_tokens,
        "requests": sums.call_count,
    }
    mean_tokens = sums.input_tokens // sums.call_count
    costs = (count * rate_table.get_nanos_per_million(key, mean_tokens) for key, count in exclusive_counts.items())
    return sum(costs) // 10**6
