"""Detects a run that repeats a cycle of tool calls with the same inputs, and with the same results or with failures.

The state is `Run.recent_tool_hashes`: the fixed-width hashes of the latest calls, oldest first. A hash is hexadecimal,
except that a failed call's starts with a marker.
"""

import re
from zlib import crc32

from tracker.ledger.step_row import StepRow

MAX_CYCLE_LENGTH = 4  # in tool calls
MIN_REPETITIONS = 5
# Failures whose arguments were not reported may be calls with different arguments, so more of them are required.
MIN_UNKNOWN_INPUT_REPETITIONS = MIN_REPETITIONS * MAX_CYCLE_LENGTH

_HASH_WIDTH = 8
_MAX_CYCLE_WIDTH = MAX_CYCLE_LENGTH * _HASH_WIDTH
_MAX_HISTORY_WIDTH = MIN_REPETITIONS * _MAX_CYCLE_WIDTH
_FAILURE_MARKER = "!"
_UNKNOWN_INPUT_MARKER = "?"
# A token that may be an id or a time: it has a digit, or an uppercase letter after a lowercase one.
_VARIABLE_TOKEN = re.compile(r"(?<![\w-])[\w-]*?(?:\d|[a-z][A-Z])[\w-]*")


def append_tool_call(hashes: str, step: StepRow, fingerprint: str | None) -> str:
    """Return `hashes` with one more call, and without the calls that can no longer be part of a cycle.

    The `fingerprint` of a failed call covers only its input, because errors contain request ids and timestamps.
    """
    if step.status == "running":
        # A slow call ends any cycle, because it may be a long poll. The retry of a failed call does not.
        return hashes if hashes[-_HASH_WIDTH:].startswith((_FAILURE_MARKER, _UNKNOWN_INPUT_MARKER)) else ""
    if fingerprint:
        call_hash = _compute_hash(step.name, fingerprint, _FAILURE_MARKER if step.status == "error" else "")
    elif step.status == "error":
        error_template = f"{step.error_type} {_VARIABLE_TOKEN.sub('', step.error_message)}"
        call_hash = _compute_hash(step.name, error_template, _UNKNOWN_INPUT_MARKER)
    else:  # the call may have made progress, so it ends any cycle
        return ""
    last_cycle = hashes[-_MAX_CYCLE_WIDTH:]
    if call_hash in last_cycle:
        return (hashes + call_hash)[-_MAX_HISTORY_WIDTH:]
    # A call that is not among the last `MAX_CYCLE_LENGTH` cannot continue a cycle that began before them.
    return (last_cycle + call_hash)[-_MAX_CYCLE_WIDTH:]


def is_loop(hashes: str) -> bool:
    """Return whether `hashes` ends with enough repetitions of one cycle."""
    if len(hashes) < MIN_REPETITIONS * _HASH_WIDTH:
        return False
    for cycle_length in range(1, MAX_CYCLE_LENGTH + 1):
        cycle = hashes[-cycle_length * _HASH_WIDTH :]
        repetition_count = MIN_UNKNOWN_INPUT_REPETITIONS if _UNKNOWN_INPUT_MARKER in cycle else MIN_REPETITIONS
        if hashes.endswith(cycle * repetition_count):
            return True
    return False


def _compute_hash(tool_name: str, fingerprint: str, marker: str) -> str:
    return marker + f"{crc32(f'{tool_name} {fingerprint}'.encode()):08x}"[len(marker) :]
