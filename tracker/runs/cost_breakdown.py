"""Itemizes a step's cost, and says what keeps it from being exact."""

from dataclasses import dataclass, replace

import orjson

from runtab.core.money import format_exact_usd
from runtab.core.pricing.rate_table import RateTable
from runtab.core.pricing.units import ANCESTOR_KEYS, TOKEN_KEYS, UNITS
from runtab.core.pricing.usage import PARENT_KEYS, Usage
from tracker.accounts.project_lock import ProjectState
from tracker.prices.price_list_cache import get_price_list
from tracker.runs.models import Step

_MILLION = 10**6

# In the order of their lines. Any other key follows, with a label that is derived from it.
_LABEL_BY_USAGE_KEY = {
    "input_tokens": "Input",
    "input_audio_tokens": "Audio input",
    "input_image_tokens": "Image input",
    "input_video_tokens": "Video input",
    "cache_read_tokens": "Cache reads",
    "cache_audio_read_tokens": "Cache reads, audio",
    "cache_image_read_tokens": "Cache reads, images",
    "cache_write_tokens": "Cache writes",
    "cache_write_5m_tokens": "Cache writes, 5 minutes",
    "cache_write_1h_tokens": "Cache writes, 1 hour",
    "cache_write_12h_tokens": "Cache writes, 12 hours",
    "output_tokens": "Output",
    "output_audio_tokens": "Audio output",
    "output_image_tokens": "Image output",
    "output_video_tokens": "Video output",
    "output_reasoning_tokens": "Reasoning",
    "output_citation_tokens": "Citations",
}
_MESSAGE_BY_MISSING_ITEM = {
    "rate:model": "This model has no price.",
    "rate:region": "The call names no region, so the global rates were used. A regional endpoint costs more.",
    "count:usage": "It reported no usage, so its cost cannot be calculated.",
    "count:final_usage": "The provider gave no final counts, so these are a guess.",
}
# The price sources that give a total and no rates.
_LABEL_BY_PRICE_SOURCE = {"stated": "Charge stated by the caller", "reported": "Cost reported by the instrumentor"}


@dataclass(frozen=True, kw_only=True)
class CostLine:
    label: str
    count: int | None = None
    rate: str = ""  # display text, such as "$2.50 per million"
    nanos: int


def build_cost_breakdown(project: ProjectState, step: Step) -> list[CostLine]:
    """Return lines that sum to the step's cost, or no lines if the step is unpriced or a duplicate."""
    if step.price_source in _LABEL_BY_PRICE_SOURCE:
        return [CostLine(label=_LABEL_BY_PRICE_SOURCE[step.price_source], nanos=step.cost_nanos)]
    if step.price_source not in ("override", "catalogue"):
        return []
    usage = step.call.get("usage", {})
    quote = get_price_list(project).get_quote(step.call, step.started_us)
    if not quote or quote.rate_table.calculate_nanos(usage) != step.cost_nanos:
        return [CostLine(label="Priced at rates that have since changed", nanos=step.cost_nanos)]

    rate_table = quote.rate_table
    counts = _split_usage(rate_table, usage)
    lines = [
        _build_line(key, counts[key], rate_table.get_nanos_per_million(key, usage.get("input_tokens", 0)))
        for key in dict.fromkeys((*_LABEL_BY_USAGE_KEY, *UNITS))
        if counts.get(key)
    ]
    if lines:  # each line is rounded, and the cost only once
        remainder_nanos = step.cost_nanos - sum(line.nanos for line in lines)
        lines[-1] = replace(lines[-1], nanos=lines[-1].nanos + remainder_nanos)
    return lines


def get_missing_items(step: Step) -> list[str]:
    """Return what the step's cost lacks, in the form of `Price.missing`. The list is empty if the cost is exact."""
    if not (step.unpriced_calls or step.estimated_calls):
        return []
    call = step.call
    items: list[str] = orjson.loads(step.missing_json or "[]")
    if step.unpriced_calls and not items:
        items.append("rate:model" if call.get("usage") else "count:usage")
    if call.get("estimated"):
        items.append("count:final_usage")
    return items


def describe_missing_items(step: Step) -> list[str]:
    """Return a sentence for each item of `get_missing_items`."""
    usage = step.call.get("usage", {})
    return [_MESSAGE_BY_MISSING_ITEM.get(item) or _describe_item(item, usage) for item in get_missing_items(step)]


def _describe_item(item: str, usage: Usage) -> str:
    kind, _, name = item.partition(":")
    if kind == "count":
        return f"The source gives no reliable count of {name}, which this model bills."
    if name in usage:
        return f"No rate is known for {name.removeprefix('unknown.')} ({usage[name]:,})."
    return f"No rate is known for {name}."


def _split_usage(rate_table: RateTable, usage: Usage) -> Usage:
    """Return the count of each line. A common subcount, such as reasoning, has a line even at its parent's rate."""
    counts = rate_table.split_usage(usage)
    for key, parent_key in PARENT_KEYS.items():
        count = usage.get(key, 0)
        has_own_lines = key in counts or any(key in ANCESTOR_KEYS[other_key] for other_key in counts)
        if parent_key and not has_own_lines and 0 < count <= counts.get(parent_key, 0):
            counts[key] = count
            counts[parent_key] -= count
    return counts


def _build_line(usage_key: str, count: int, nanos_per_million: int) -> CostLine:
    if usage_key in TOKEN_KEYS:
        rate = f"{format_exact_usd(nanos_per_million)} per million"
    else:
        rate = f"{format_exact_usd(nanos_per_million // _MILLION)} each"
    label = _LABEL_BY_USAGE_KEY.get(usage_key) or usage_key.replace("_", " ").capitalize()
    nanos = (nanos_per_million * count + _MILLION // 2) // _MILLION
    return CostLine(label=label, count=count, rate=rate, nanos=nanos)
