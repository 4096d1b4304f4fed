"""The usage to charge for a call whose response has no final usage, for the SDK and for steps that have shapes."""

from typing import TYPE_CHECKING

from runtab.core.estimation import PREFERRED_OUTPUT_TOKENS
from runtab.core.pricing.usage import Usage
from runtab.core.providers.request import ModelRequest
from runtab.core.providers.response import ResponseParser

if TYPE_CHECKING:
    from runtab.core.protocol import Call


def estimate_unreported_usage(
    request: ModelRequest,
    parser: ResponseParser,
    held_call: Call | None,
    *,
    estimated_input_tokens: int,
    max_output_tokens: int | None,
) -> tuple[Usage, dict[str, str]]:
    """Return the usage to charge, and the price modifiers of `held_call` if that usage is taken from it."""
    response = parser.response
    # The outcome is still known if the request determines it, or if there was no output.
    is_derived = response.is_finished and request.derived_usage is not None
    has_no_output = response.error and not parser.delta_count
    if held_call and not (is_derived or has_no_output):
        return _merge_held_usage(response.usage, held_call.get("usage", {})), held_call.get("context", {})

    usage = {"input_tokens": 0, "output_tokens": 0} | response.usage
    if request.derived_usage is not None:
        return usage | request.derived_usage, {}
    usage["input_tokens"] = usage["input_tokens"] or estimated_input_tokens
    usage["output_tokens"] = max(usage["output_tokens"], _estimate_output_tokens(request, parser, max_output_tokens))
    return usage, {}


def _merge_held_usage(reported: Usage, held: Usage) -> Usage:
    """Return the usage to charge for a call whose outcome is unknown: all that was held, less any reported input."""
    if reported.get("input_tokens"):
        held = {key: count for key, count in held.items() if not key.startswith(("input_", "cache_"))}
    return {key: max(reported.get(key, 0), held.get(key, 0)) for key in held | reported}


def _estimate_output_tokens(request: ModelRequest, parser: ResponseParser, max_output_tokens: int | None) -> int:
    if request.is_background:  # its output is not observed
        return max_output_tokens or PREFERRED_OUTPUT_TOKENS
    output_tokens = parser.estimate_output_tokens()
    return output_tokens if max_output_tokens is None else min(output_tokens, max_output_tokens)
