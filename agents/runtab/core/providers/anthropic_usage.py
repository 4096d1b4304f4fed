"""Reads what a response of Anthropic's Messages API bills: its usage, its provider-run tools, and its refusals."""

from itertools import groupby, zip_longest

from runtab.core.pricing.usage import sum_usage
from runtab.core.providers.json_utils import CountPaths, JsonObject, get_object, get_objects
from runtab.core.providers.response import NestedCall, ReportedUsage
from runtab.core.providers.stated_cost import parse_stated_cost

_CONTEXT_FIELDS = ("service_tier", "speed", "inference_geo")
_USAGE_PATHS = CountPaths(
    {
        "input_tokens": ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
        "output_tokens": ("output_tokens",),
        "cache_read_tokens": ("cache_read_input_tokens",),
        "cache_write_tokens": ("cache_creation_input_tokens",),
        "cache_write_5m_tokens": ("cache_creation.ephemeral_5m_input_tokens",),
        "cache_write_1h_tokens": ("cache_creation.ephemeral_1h_input_tokens",),
        "output_reasoning_tokens": ("output_tokens_details.thinking_tokens",),
        "web_searches": ("server_tool_use.web_search_requests",),
    },
    ignored=("iterations", "total_tokens", "server_tool_use.web_fetch_requests", *_CONTEXT_FIELDS),
)
_ATTEMPT_ITERATION_TYPES = ("message", "fallback_message")
_WEB_TOOL_NAMES = ("web_search", "web_fetch")
# The refusal categories that are free, and those that are billed, if the model declines before any output:
# https://platform.claude.com/docs/en/build-with-claude/refusals-and-fallback/pricing
_FREE_REFUSAL_CATEGORIES = (None, "cyber", "cryptanalysis", "general_harms")
_BILLED_REFUSAL_CATEGORIES = ("bio", "frontier_llm", "reasoning_extraction")


def parse_context(document: JsonObject) -> dict[str, str]:
    """Return the price modifiers in a request body or a usage object."""
    return {
        key: value
        for key in _CONTEXT_FIELDS
        if isinstance(value := document.get(key), str) and value not in ("auto", "standard_only")
    }


def parse_usage(usage: JsonObject) -> ReportedUsage:
    """Parse a usage object without the rest of its response."""
    return parse_billing({"usage": usage})


def parse_billing(body: JsonObject) -> ReportedUsage:
    """Parse the `usage` of a response, with the parts of its `content` and stop reason that affect the charge."""
    usage = get_object(body, "usage")
    blocks = get_objects(body, "content")
    counts = _USAGE_PATHS.sum_counts(usage, include_unknown=True)
    reported = ReportedUsage(counts, parse_stated_cost(usage), parse_context(usage))
    if iterations := get_objects(usage, "iterations"):
        _add_iterations(reported, iterations, str(body.get("model") or ""))
        _add_declined_attempts(reported, iterations, [block for block in blocks if block.get("type") == "fallback"])
    if code_execution_count := _count_billed_code_executions(blocks):
        reported.counts["code_executions"] = code_execution_count
    if body.get("stop_reason") == "refusal" and not reported.counts.get("output_tokens"):
        apply_refusal(reported, get_object(body, "stop_details").get("category"))
    return reported


def apply_refusal(reported: ReportedUsage, category: object) -> None:
    """Update `reported` for a refusal before any output, whose tokens are reported even if they are free."""
    if category in _FREE_REFUSAL_CATEGORIES:
        reported.cost_usd = reported.cost_usd or "0"
    elif category not in _BILLED_REFUSAL_CATEGORIES:
        reported.context["refusal_category"] = str(category)


def _add_iterations(reported: ReportedUsage, iterations: list[JsonObject], model: str) -> None:
    """Add the iterations that the top-level counts omit, other than declined attempts."""
    for iteration in iterations:
        iteration_type = iteration.get("type")
        counts = _USAGE_PATHS.sum_counts(iteration)
        if iteration_type == "compaction":
            reported.counts = sum_usage((reported.counts, counts))
        elif iteration_type == "advisor_message":
            reported.nested_calls.append(NestedCall(str(iteration.get("model") or model), counts))
        elif iteration_type not in _ATTEMPT_ITERATION_TYPES and counts:
            reported.counts = sum_usage((reported.counts, {"unknown.iterations": 1}))


def _add_declined_attempts(reported: ReportedUsage, iterations: list[JsonObject], fallbacks: list[JsonObject]) -> None:
    """Add a nested call for each billed attempt of a server-side fallback, other than the last.

    The top-level counts are those of the last attempt. One block in `fallbacks` follows each earlier attempt.
    """
    turns = [iteration for iteration in iterations if iteration.get("type") in _ATTEMPT_ITERATION_TYPES]
    if not fallbacks and all(turn["type"] == "message" for turn in turns):
        return
    declined_attempts = [list(attempt) for _, attempt in groupby(turns, lambda turn: turn.get("model"))][:-1]
    for attempt, fallback in zip_longest(declined_attempts, fallbacks[: len(declined_attempts)]):
        counts = sum_usage(map(_USAGE_PATHS.sum_counts, attempt))
        if "output_tokens" not in counts:
            category = get_object(fallback, "trigger").get("category") if fallback else "unreported"
            if category in _FREE_REFUSAL_CATEGORIES:
                continue
            apply_refusal(reported, category)
        model = attempt[0].get("model") or get_object(fallback or {}, "from").get("model") or "unknown"
        reported.nested_calls.append(NestedCall(str(model), counts))


def _count_billed_code_executions(blocks: list[JsonObject]) -> int:
    """Count the calls of the code execution tool, which is free in a request that also uses a web tool."""
    names = [str(block.get("name")) for block in blocks if block.get("type") == "server_tool_use"]
    if not names or any(name in _WEB_TOOL_NAMES for name in names):
        return 0
    return sum(name.endswith("code_execution") for name in names)
