"""The texts of a recommendation: its title, how its amount was calculated, and the change to make."""

from typing import NamedTuple

from runtab.core.money import format_usd
from tracker.savings.detectors.tools import MAX_RESULT_TOKENS
from tracker.savings.models import SavingKind

TITLES = {
    SavingKind.LOOPS: "End runs that loop",
    SavingKind.FAILED_RUNS: "Fix failed and abandoned runs",
    SavingKind.OVERSIZED_RESULTS: "Shorten oversized tool results",
    SavingKind.UNUSED_TOOLS: "Remove tools that are never called",
    SavingKind.UNREAD_CACHE_WRITES: "Stop writing to a cache that is not read",
    SavingKind.UNCACHED_PREFIXES: "Cache the prompt prefixes that are resent",
}

# In a change, text between backticks is code.
_CHANGES = {
    SavingKind.LOOPS: (
        "End the run, or change its course, as soon as a tool call repeats with the same result. As a safeguard, turn "
        "on Stop loops on the agent's page, which ends a run after five repetitions."
    ),
    SavingKind.FAILED_RUNS: (
        "Open the example runs, which start at their errors, and fix the cause or fail before the costly calls. "
        "An abandoned run's process ended without finishing it."
    ),
    SavingKind.OVERSIZED_RESULTS: (
        f"Have these tools return at most {MAX_RESULT_TOKENS:,} tokens: filter, paginate or summarize the result, or "
        "return a reference that the model can look up."
    ),
    SavingKind.UNUSED_TOOLS: (
        "Leave these tools out of `tools`, or send them only for the tasks that need them. Keep any that is there for "
        "a rare case."
    ),
    SavingKind.UNREAD_CACHE_WRITES: (
        "Move the cache breakpoint before whatever changes between requests, such as a timestamp or the question. "
        "If nothing repeats within the cache's lifetime, remove the breakpoint."
    ),
}
_CACHE_CONTROL = '`cache_control={"type": "ephemeral"}`'
_LONG_CACHE_CONTROL = '`cache_control={"type": "ephemeral", "ttl": "1h"}`'
_CONVERSATION_CHANGE = "Pass {} with each request, and set the same on the last block of the system prompt."
_SYSTEM_CHANGE = "Set {} on the last block of the system prompt only, because caching the messages would not pay."
_LIFETIME_REASON = " The calls are too far apart for the default lifetime of five minutes."
_CACHE_CHANGES = {
    "conversation": _CONVERSATION_CHANGE.format(_CACHE_CONTROL),
    "conversation_1h": _CONVERSATION_CHANGE.format(_LONG_CACHE_CONTROL) + _LIFETIME_REASON,
    "system": _SYSTEM_CHANGE.format(_CACHE_CONTROL),
    "system_1h": _SYSTEM_CHANGE.format(_LONG_CACHE_CONTROL) + _LIFETIME_REASON,
    "automatic": (
        "This provider caches by itself, without a guarantee, and these calls missed. Keep the start of each request "
        "identical, including the order of tools. With OpenAI, send one `prompt_cache_key` for each conversation. With "
        "Gemini, an explicit cache guarantees the discount."
    ),
}


class Quantities(NamedTuple):
    """The sums of a recommendation's findings."""

    run_count: int
    call_count: int
    tokens: int
    saving_nanos: int
    fee_nanos: int
    inferred_nanos: int
    marginal_nanos: int


def describe_change(kind: SavingKind, variant: str) -> str:
    return _CACHE_CHANGES[variant] if kind == SavingKind.UNCACHED_PREFIXES else _CHANGES[kind]


def describe_calculation(kind: SavingKind, sums: Quantities) -> str:
    amount = format_usd(sums.saving_nanos)
    calls = f"{sums.call_count:,} paid {'call' if sums.call_count == 1 else 'calls'}"
    gross_nanos = sums.saving_nanos + sums.fee_nanos
    product = f"\N{MULTIPLICATION SIGN} {format_usd(gross_nanos * 10**6 // max(sums.tokens, 1))} per million"
    match kind:
        case SavingKind.LOOPS:
            return f"The {calls} made after a cycle of tool calls had first repeated cost {amount}."
        case SavingKind.FAILED_RUNS:
            return f"The {calls} of these runs, apart from any in a loop, cost {amount}."
        case SavingKind.OVERSIZED_RESULTS:
            excess = f"tokens beyond the first {MAX_RESULT_TOKENS:,} of a result, resent in later prompts,"
            return f"{sums.tokens:,} {excess} {product} = {amount}."
        case SavingKind.UNUSED_TOOLS:
            return f"{sums.tokens:,} tokens of definitions that no call in this period used {product} = {amount}."
        case SavingKind.UNREAD_CACHE_WRITES:
            return f"{sums.tokens:,} tokens written and never read {product} in write fees = {amount}."
    fee = format_usd(abs(sums.fee_nanos))
    fees = f"less {fee} in write fees" if sums.fee_nanos >= 0 else f"plus {fee} in write fees avoided"
    discount = f"{sums.tokens:,} tokens resent within the cache's lifetime {product} of discount"
    return f"{discount} = {format_usd(gross_nanos)}" + (f", {fees} = {amount}." if sums.fee_nanos else ".")
