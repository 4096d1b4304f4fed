"""Appends each paid step to a file as it ends, so that a later process can send it if this one is killed.

Steps are journaled without content, whose masking would slow the host's thread. Writes are not synced to the disk, so
the journal survives the death of the process, but not that of the machine.

Creating a file takes far longer than writing a step, so a file whose steps have all been sent is emptied and reused.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import FileIO
from time import monotonic

from runtab.export.encoding import encode_journal_line
from runtab.export.spool import Spool
from runtab.step_data import StepData

RETRY_DELAY_S = 1  # after a failed write, as on a read-only disk
MAX_IDLE_S = 60  # an empty file is deleted once no step has been released for this long


class _JournalFile:
    def __init__(self, stream: FileIO) -> None:
        self.stream = stream

    def __del__(self) -> None:
        self.stream.close()  # a forked child closes the files that it inherits, and leaves them in place

    def delete(self) -> None:
        self.stream.close()  # first, because Windows cannot delete an open file
        with suppress(OSError):
            os.remove(self.stream.name)


class _Segment:
    """The steps in one journal file, until each of them has been delivered or spooled."""

    __slots__ = ("agent_step_ids", "file", "is_accepting_steps", "pending_step_ids")

    def __init__(self, file: _JournalFile) -> None:
        self.file = file
        self.pending_step_ids: set[str] = set()
        self.agent_step_ids: set[str] = set()
        self.is_accepting_steps = True


class Journal:
    """Takes no lock, because a step can end inside a finalizer or a signal handler."""

    def __init__(self, spool: Spool, is_begun: Callable[[StepData], bool]) -> None:
        """`is_begun` returns whether a step is one that this process has begun and will end."""
        self._spool = spool
        self._is_begun = is_begun
        self._current_segment: _Segment | None = None
        self._segment_by_step_id: dict[str, _Segment] = {}
        self._open_segments: dict[_Segment, _JournalFile] = {}
        self._empty_files: deque[_JournalFile] = deque()
        self._released_at = 0.0
        self._is_closed = False
        self._error: OSError | None = None
        self._retry_at = 0.0

    def append_step(self, step: StepData) -> None:
        """Write the ended `step`, after the running agents around it that the file does not have yet.

        Their steps carry the run's name and tags.
        """
        # A job's result has the same id each time it is fetched, and a step is released from only one segment.
        if (self._retry_at and monotonic() < self._retry_at) or step.id in self._segment_by_step_id:
            return
        try:
            segment = self._reserve_segment(step.id)
            lines = encode_journal_line(step, is_ended=True)
            ancestor = step.parent
            while ancestor is not None:
                if ancestor.kind == "agent" and ancestor.id not in segment.agent_step_ids and self._is_begun(ancestor):
                    segment.agent_step_ids.add(ancestor.id)
                    lines = encode_journal_line(ancestor, is_ended=False) + b"\n" + lines
                ancestor = ancestor.parent
            segment.file.stream.write(b"\n" + lines)  # the first newline ends any partial write
        except OSError as error:
            self._error = error.with_traceback(None)
            self._retry_at = monotonic() + RETRY_DELAY_S

    def release_steps(self, step_ids: Iterable[str]) -> None:
        """Mark steps as delivered, spooled or dropped. Their file takes no more steps, so that it can be emptied."""
        for step_id in step_ids:
            if segment := self._segment_by_step_id.pop(step_id, None):
                segment.is_accepting_steps = False
                self._remove_from_segment(segment, step_id)

    def delete_idle_files(self) -> None:
        if self._empty_files and monotonic() > self._released_at + MAX_IDLE_S:
            self._delete_empty_files()

    def close(self) -> None:
        """Delete the empty files, and each other file once it is empty. Steps can still be appended."""
        self._is_closed = True
        self._delete_empty_files()

    def pop_error(self) -> OSError | None:
        """Return the last error of `append_step`, once."""
        error = self._error
        self._error = None
        return error

    def _reserve_segment(self, step_id: str) -> _Segment:
        """Return a segment that will not be emptied before the step is released."""
        segment = self._current_segment
        if segment:
            segment.pending_step_ids.add(step_id)
            if not segment.is_accepting_steps:  # checked after the addition, which keeps the file from being emptied
                self._remove_from_segment(segment, step_id)
                segment = None
        if segment is None:
            try:
                file = self._empty_files.pop()
            except IndexError:
                file = _JournalFile(self._spool.create_journal_file())
            segment = _Segment(file)
            self._open_segments[segment] = file
            segment.pending_step_ids.add(step_id)
            self._current_segment = segment
        self._segment_by_step_id[step_id] = segment
        return segment

    def _remove_from_segment(self, segment: _Segment, step_id: str) -> None:
        segment.pending_step_ids.discard(step_id)
        # Two threads can both find the segment empty. Only one of them pops its file.
        if not segment.pending_step_ids and (file := self._open_segments.pop(segment, None)):
            self._released_at = monotonic()
            try:
                file.stream.truncate(0)
            except OSError:
                file.delete()
                return
            self._empty_files.append(file)
            if self._is_closed:
                self._delete_empty_files()

    def _delete_empty_files(self) -> None:
        with suppress(IndexError):
            while True:
                self._empty_files.pop().delete()
