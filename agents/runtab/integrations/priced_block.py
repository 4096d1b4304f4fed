"""A `model_call` block or a priced tool stands for the calls inside it that runtab cannot price itself."""

from time import time_ns
from typing import TYPE_CHECKING

from runtab.client import get_client
from runtab.tracing.step import get_parent_step

if TYPE_CHECKING:
    from runtab.core.protocol import Call


def is_inside_priced_block() -> bool:
    """Return whether the current code runs in a `model_call` block or a priced tool of the current agent."""
    step = get_parent_step()
    while step is not None and step.kind != "agent":
        if step.call is not None and not step.end_us:
            return True
        step = step.parent
    return False


def find_block_call() -> Call | None:
    """Return the model and the `max_cost_usd`, as `cost_usd`, of a `model_call` block directly around the caller."""
    block = getattr(get_parent_step(), "open_block", None)
    return block.estimate.call if block and "cost_usd" in block.estimate.call else None


def has_price(call: Call) -> bool:
    """Return whether the project's prices cover `call`. The first use loads them, which takes about a second."""
    prices = get_client().budgets.policy_poller.get_cached_policy().prices
    prices.load()
    assert prices.loaded is not None
    return prices.loaded.calculate_price(call, time_ns() // 1000).source != "unpriced"
