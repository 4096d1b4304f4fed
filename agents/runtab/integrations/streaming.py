"""Tracks the responses that are still being read, so that each ends its attempt exactly once."""

import _thread
import gc
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from runtab.client import get_client
from runtab.internal_errors import suppress_internal_errors


class StreamObserver(Protocol):
    """What `OpenStreams` requires of the object that reads a response."""

    def close(self) -> None:
        """Called when the response is finalized. It passes `end_abandoned` to `OpenStreams.end_once`."""

    def end_abandoned(self) -> None:
        """End the attempt with what has been read so far."""


class OpenStreams:
    """The observers whose attempts have not ended. Each is abandoned when its response is dropped, or at exit."""

    def __init__(self) -> None:
        self._response_refs: dict[StreamObserver, weakref.ref[Any]] = {}
        self._has_process_hooks = False
        self._gc_thread_id = 0  # of the thread in which the garbage collector is running, if any

    def add_observer(self, observer: StreamObserver, response: object) -> None:
        if not self._has_process_hooks:  # installed late, so that a process that never streams has no gc callback
            self._has_process_hooks = True
            gc.callbacks.append(self._track_gc_thread)
            get_client().shutdown_callbacks.append(self._abandon_all)
        self._response_refs[observer] = weakref.ref(response, lambda _: observer.close())

    def end_once(self, observer: StreamObserver, end_attempt: Callable[[], None]) -> None:
        """Call `end_attempt`, unless the attempt of `observer` has already ended."""
        if self._response_refs.pop(observer, None) is None:
            return
        if self._gc_thread_id == _thread.get_ident():
            # The collector can interrupt any code, including code that holds a lock which ending a step needs.
            with suppress_internal_errors:
                _thread.start_new_thread(end_attempt, ())
        else:
            end_attempt()

    def reset_after_fork(self) -> None:
        """Forget the parent's streams, which the parent will end."""
        self._response_refs.clear()

    def _abandon_all(self) -> None:
        for observer in list(self._response_refs):
            self.end_once(observer, observer.end_abandoned)

    # `get_ident` is a default argument because module globals are gone at interpreter shutdown.
    def _track_gc_thread(self, phase: str, info: object, get_ident: Callable[[], int] = _thread.get_ident) -> None:
        self._gc_thread_id = get_ident() if phase == "start" else 0
