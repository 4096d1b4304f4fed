"""Pure comparisons of reported model calls: whether two may be the same call, and which report is more reliable."""

import re
from functools import lru_cache
from zlib import crc32

from tracker.common.timestamps import HOUR_US, SECOND_US
from tracker.ledger.step_row import StepRow
from tracker.runs.models import CODING_AGENT_SOURCES, SDK_SOURCE

# The instrumentation scopes of provider clients that emit their own spans.
PROVIDER_SCOPES = ("com.anthropic.", "com.openai.")
# Some instrumentors report a stream as an instant just after its end, and Node.js rounds timestamps.
TIME_TOLERANCE_US = SECOND_US // 50
# A coding agent's log event and its span for one call may be two instants, recorded by different threads.
CODING_AGENT_TOLERANCE_US = 30 * SECOND_US

# A lookup key is the hour times this, plus a 32-bit hash. The hour prefix keeps index inserts close together.
_HOUR_PREFIX_UNIT = 2**32
# Added to the hour, so that a key and the key of the hour before it are positive. 0 means that there is no key.
_HOUR_OFFSET = 2
# What surrounds a base model name: Bedrock's region and vendor before it, and a release and Bedrock's version after.
_MODEL_NAME_AFFIXES = re.compile(r"^([a-z-]+\.)+(?=[a-z])|([-@](\d{4}-?\d\d-?\d\d|\d{3,4}|latest))?(-v\d+:\d+)?$")


def set_lookup_keys(step: StepRow, conversation: str | None) -> None:
    """Set the indexed keys that a call shares with its duplicates: `usage_key` and, with a response id, `id_key`.

    A coding agent's tool call or failed model call has no usage, so its name and `conversation` identify it.
    """
    hour_prefix = ((step.reported_start_us or step.started_us) // HOUR_US + _HOUR_OFFSET) * _HOUR_PREFIX_UNIT
    identity = b"%d %d" % _get_token_counts(step)
    if step.source in CODING_AGENT_SOURCES and "usage" not in step.call:
        identity = f"{step.name} {conversation}".encode(errors="replace")
    step.usage_key = hour_prefix + crc32(identity, step.project_id)
    if response_id := step.call.get("response_id"):
        step.id_key = hour_prefix + crc32(response_id.encode(), step.project_id)


def get_adjacent_keys(key: int, step: StepRow) -> tuple[int, ...]:
    """Return `key` for each hour in which a duplicate may have started: the previous, the same, perhaps the next."""
    start_us, end_us = get_reported_range(step)
    reaches_next_hour = (end_us + get_tolerance_us(step)) // HOUR_US > start_us // HOUR_US
    if reaches_next_hour:
        return key - _HOUR_PREFIX_UNIT, key, key + _HOUR_PREFIX_UNIT
    return key - _HOUR_PREFIX_UNIT, key


def strip_hour_prefix(key: int) -> int:
    return key % _HOUR_PREFIX_UNIT


def get_reported_range(step: StepRow) -> tuple[int, int]:
    """Return the start and end by the sender's clock. Unlike clamped times, they do not depend on the arrival time."""
    if step.reported_start_us:
        return step.reported_start_us, step.reported_start_us + step.ended_us - step.started_us
    return step.started_us, step.ended_us


def get_tolerance_us(step: StepRow) -> int:
    """Return the longest possible gap between `step` and a duplicate of it."""
    return CODING_AGENT_TOLERANCE_US if _may_be_coding_agent_call(step) else TIME_TOLERANCE_US


def may_be_duplicates(left: StepRow, right: StepRow) -> bool:
    """Return whether two sources' calls overlap in time, and have the same response id, or the same usage and model."""
    if left.source == right.source or left.kind != right.kind or left.status == "stopped" or right.status == "stopped":
        return False
    are_coding_agent_steps = left.source in CODING_AGENT_SOURCES and right.source in CODING_AGENT_SOURCES
    tolerance_us = CODING_AGENT_TOLERANCE_US if _are_coding_agent_reports(left, right) else TIME_TOLERANCE_US
    left_start_us, left_end_us = get_reported_range(left)
    right_start_us, right_end_us = get_reported_range(right)
    if left_start_us > right_end_us + tolerance_us or right_start_us > left_end_us + tolerance_us:
        return False
    if abs(left_start_us // HOUR_US - right_start_us // HOUR_US) > 1:
        return False
    left_id = left.call.get("response_id")
    right_id = right.call.get("response_id")
    if left_id and right_id:
        return left_id == right_id
    if _get_token_counts(left) != _get_token_counts(right) or have_different_callers(left, right):
        return False
    left_names = get_base_names(left)
    right_names = get_base_names(right)
    if are_coding_agent_steps and not (left_names and right_names):  # the span that names the model is yet to arrive
        return True
    return not left_names.isdisjoint(right_names)


def have_different_callers(left: StepRow, right: StepRow) -> bool:
    """Return whether the request ids, sessions, users, services or agents of two calls show that they are distinct."""
    if _are_coding_agent_reports(left, right):
        for key in ("request_id", "session_id"):
            if (left_id := left.call.get(key)) and (right_id := right.call.get(key)):
                return left_id != right_id
    if left.run_id == right.run_id or (left.id_key and right.id_key):
        return False
    if left.source in CODING_AGENT_SOURCES or right.source in CODING_AGENT_SOURCES:
        return False  # its logs, its spans and a gateway each identify the engineer differently
    if left.user and right.user and left.user != right.user:
        return True
    if left.service and right.service and left.service != right.service:
        return True
    if not (left.agent_origin and right.agent_origin) or left.agent == right.agent:
        return False
    # The SDK and a framework in one process may name the same agent differently. Equal output counts then outweigh
    # the names, but embeddings have only an input count, which is often a fixed chunk size.
    return SDK_SOURCE not in (left.source, right.source) or not _get_token_counts(left)[1]


def may_aggregate(parent: StepRow, child: StepRow) -> bool:
    """Return whether a model span may include the usage of its child, and is not merely a duplicate of it."""
    parent_id = parent.call.get("response_id")
    child_id = child.call.get("response_id")
    if parent_id and child_id:
        parent_input, parent_output = _get_token_counts(parent)
        child_input, child_output = _get_token_counts(child)
        if parent_id != child_id:  # a call that is made while a stream is being read becomes the stream's child
            return parent_input == child_input and parent_output == child_output
        if parent_input > child_input and parent_output > child_output:  # a sum of responses, with the id of one
            return True
    return not may_be_duplicates(parent, child)


def get_match_distance(left: StepRow, right: StepRow) -> tuple[bool, bool, int]:
    """Return a sort key that is smaller for a pair that is more likely to be one call."""
    lacks_response_id = not (left.id_key and right.id_key)
    has_different_usage = _get_token_counts(left) != _get_token_counts(right)
    left_start_us, left_end_us = get_reported_range(left)
    right_start_us, right_end_us = get_reported_range(right)
    time_difference_us = abs(left_start_us - right_start_us) + abs(left_end_us - right_end_us)
    return lacks_response_id, has_different_usage, time_difference_us


def get_source_priority(step: StepRow) -> tuple[int, ...]:
    """Return a sort key that is larger for a more reliable report."""
    call = step.call
    usage = call.get("usage", {})
    return (
        bool(usage) and not call.get("estimated"),
        step.source == SDK_SOURCE,
        "unreported" not in call,
        step.source.startswith(PROVIDER_SCOPES),
        "cost_usd" in call,
        get_coding_agent_priority(step),
        bool(usage.get("output_tokens")),
        len(usage) - ("output_reasoning_tokens" in usage),  # the number of counts that affect the price
        -usage.get(
            "output_tokens", 0
        ),  # instrumentors sometimes sum a stream's cumulative counts, but never undercount
        "context" in call,
    )


def get_coding_agent_priority(step: StepRow) -> int:
    """Return a sort key that is larger for a coding agent's more complete report, and 0 for any other source."""
    return CODING_AGENT_SOURCES.index(step.source) if step.source in CODING_AGENT_SOURCES else 0


def _may_be_coding_agent_call(step: StepRow) -> bool:
    """A gateway's step qualifies: its clock is another machine's, and it has the provider's request id."""
    return step.source in CODING_AGENT_SOURCES or step.call.get("proxied", False)


def _are_coding_agent_reports(left: StepRow, right: StepRow) -> bool:
    return _may_be_coding_agent_call(left) and _may_be_coding_agent_call(right)


def _get_token_counts(step: StepRow) -> tuple[int, int]:
    """Return the input and output tokens, or zeros if they are missing or estimated."""
    call = step.call
    usage = call.get("usage")
    if not usage or call.get("estimated"):
        return 0, 0
    return usage.get("input_tokens", 0), usage.get("output_tokens", 0)


def get_base_names(step: StepRow) -> frozenset[str]:
    """Return a tool's name, or a model's names without affixes: the requested alias and the responding release."""
    if step.kind == "tool":
        return frozenset([step.name])
    return _strip_model_affixes(step.call.get("model"), step.call.get("request_model"))


@lru_cache(maxsize=1024)
def _strip_model_affixes(*names: str | None) -> frozenset[str]:
    return frozenset(_MODEL_NAME_AFFIXES.sub("", name.lower().rpartition("/")[2]) for name in names if name)
