"""Computes what one step adds to the totals."""

import orjson

from runtab.core import protocol
from runtab.core.pricing.price_list import Price, PriceList
from tracker.ledger.step_row import StepRow
from tracker.runs.models import SDK_SOURCE
from tracker.runs.totals import ZERO_TOTALS, Totals

_TOOL_CALL = Totals(tool_calls=1)
_FAILED_TOOL_CALL = Totals(tool_calls=1, tool_failures=1)


def compute_step_totals(step: StepRow, prices: PriceList) -> None:
    """Set the step's `totals`, `price_source`, `priced_as` and `missing_json`."""
    step.totals = ZERO_TOTALS
    step.price_source = ""
    step.priced_as = ""
    step.missing_json = ""
    if step.status == "running" or (step.status == "stopped" and not step.call_json):
        return
    if step.kind == "tool" and step.repeats != "copy":
        step.totals = _FAILED_TOOL_CALL if step.status == "error" else _TOOL_CALL
    if step.repeats or not (step.call_json or step.kind == "model"):
        return
    is_model_call = step.kind == "model" or step.reports_usage
    if not is_model_call and "cost_usd" not in step.call:
        return

    if step.preferred_call_json:
        call = orjson.loads(step.preferred_call_json)
        price = prices.calculate_price(call, step.started_us)
    else:
        call = step.call
        price = step.price or prices.calculate_price(call, step.started_us)
    usage = call.get("usage", {})
    step.price_source = price.source
    step.priced_as = price.priced_as
    if price.missing:
        step.missing_json = orjson.dumps(price.missing).decode()
    step.totals = Totals(
        model_calls=1 if is_model_call else 0,
        input_tokens=usage.get("input_tokens", 0),
        cache_read_tokens=usage.get("cache_read_tokens", 0),
        cache_write_tokens=usage.get("cache_write_tokens", 0),
        output_tokens=usage.get("output_tokens", 0),
        tool_calls=step.totals.tool_calls,
        tool_failures=step.totals.tool_failures,
        unpriced_calls=1 if price.source == "unpriced" else 0,
        estimated_calls=1 if call.get("estimated") or (price.missing and price.source != "unpriced") else 0,
        unenforced_calls=1 if step.source != SDK_SOURCE else 0,
        cost_nanos=price.nanos,
        cache_saved_nanos=price.cache_saved_nanos,
        definition_nanos=_price_definitions(call, price, prices, step.started_us) if "definition_tokens" in call else 0,
    )


def _price_definitions(call: protocol.Call, price: Price, prices: PriceList, started_us: int) -> int:
    """Return the part of `price` that paid for tool definitions: their proportion of the input cost."""
    usage = call.get("usage", {})
    input_tokens = usage.get("input_tokens", 0)
    definition_tokens = min(call["definition_tokens"], input_tokens)
    if not definition_tokens:
        return 0
    output_price = prices.calculate_price(
        {**call, "usage": {"output_tokens": usage.get("output_tokens", 0)}}, started_us
    )
    return max(0, price.nanos - output_price.nanos) * definition_tokens // input_tokens
