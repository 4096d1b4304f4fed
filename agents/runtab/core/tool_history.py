"""The recent tool calls of a process: those that models requested, and those that steps recorded."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from itertools import takewhile
from typing import NamedTuple

MAX_TRACES = 4096
MAX_RECORDED_CALLS = 1024  # for each trace
MAX_PENDING_REQUESTS = 4096

ALL_TRACES = ""  # the trace key of a model call outside any run, whose tools can be recorded in any trace


class RecordedCall(NamedTuple):
    start_us: int
    name: str
    call_id: str  # empty if the reporter does not know the provider's id
    input_hash: int
    is_root: bool  # it is a step outside any run


class ToolHistory[Request]:
    """Bounded, and safe to share between threads without a lock: each method makes only atomic changes."""

    def __init__(self) -> None:
        self.is_watching = False  # until a model is given tools, nothing reads the calls that are made inside a run
        self._all_calls: deque[RecordedCall] = deque(maxlen=MAX_RECORDED_CALLS)
        self._calls_by_trace_id: OrderedDict[str, deque[RecordedCall]] = OrderedDict()
        self._pending_requests: OrderedDict[Hashable, Request] = OrderedDict()

    def watch_trace(self, trace_id: str) -> None:
        """Keep the calls that are recorded in `trace_id` from here on. The least recently watched trace is evicted."""
        self.is_watching = True
        if trace_id == ALL_TRACES:
            return
        calls_by_trace_id = self._calls_by_trace_id
        calls_by_trace_id.setdefault(trace_id, deque(maxlen=MAX_RECORDED_CALLS))
        calls_by_trace_id.move_to_end(trace_id)
        if len(calls_by_trace_id) > MAX_TRACES:
            calls_by_trace_id.popitem(last=False)

    def add_recorded_call(self, trace_id: str, call: RecordedCall) -> None:
        self._all_calls.append(call)
        if (calls := self._calls_by_trace_id.get(trace_id)) is not None:
            calls.append(call)

    def get_recorded_calls(self, trace_key: str, since_us: int) -> list[RecordedCall] | None:
        """Return the calls that started at or after `since_us`, or None if some of them may have been evicted."""
        calls = self._all_calls if trace_key == ALL_TRACES else self._calls_by_trace_id.get(trace_key)
        if calls is None:
            return None
        recent_calls = list(takewhile(lambda call: call.start_us >= since_us, reversed(calls.copy())))
        return recent_calls if len(recent_calls) < MAX_RECORDED_CALLS else None

    def add_pending_request(self, key: Hashable, request: Request) -> None:
        """Store a request until its result is seen. Above `MAX_PENDING_REQUESTS`, the oldest one is evicted."""
        self._pending_requests[key] = request
        if len(self._pending_requests) > MAX_PENDING_REQUESTS:
            self._pending_requests.popitem(last=False)

    def pop_pending_request(self, key: Hashable) -> Request | None:
        return self._pending_requests.pop(key, None)
