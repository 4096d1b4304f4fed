"""Stores unsent steps on disk, one JSON object a line. Processes with the same URL and key share a directory.

A file is written atomically, under a name that holds its step count and size, and is deleted once the tracker has
acknowledged it. If a process dies before the deletion, the tracker ignores the duplicate steps.

The directory also has the journal files of running processes, and a file that identifies its URL and key.
"""

import io
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, Self

from runtab.config import Config
from runtab.core import key_fingerprint
from runtab.export.atomic_write import TEMPORARY_SUFFIX, open_owner_only, write_atomically
from runtab.export.drop_counter import DropCounter
from runtab.export.encoding import EncodedStep, count_ended_steps, decode_journal_line, decode_line, get_total_bytes
from runtab.file_lock import lock_file

MAX_BYTES = 256 * 2**20
CONTENT_FRACTION = 0.5  # above this fraction of MAX_BYTES, steps are stored without content
FREE_STEPS_FRACTION = 0.75  # above this one, only paid steps are stored
MAX_WRITE_S = 3600  # an older temporary file belongs to a dead process

_DISK_BLOCK_BYTES = 4096
_FILE_NAME_PATTERN = re.compile(r"\d+-[0-9a-f]+-(?P<step_count>\d+)-(?P<size>\d+)-(?P<content>full|bare)\.v1\.jsonl")
_DROP_REPORT_SUFFIX = ".v1.drops"
_JOURNAL_SUFFIX = ".v1.journal"
_OWNER_FILE_NAME = "owner"


class SpoolOwner(NamedTuple):
    """The tracker and the key for which a directory's steps were recorded."""

    url: str
    key_fingerprint: str

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(config.url, key_fingerprint.compute_from_key(config.api_key))


class SpoolFile(NamedTuple):
    name: str
    step_count: int  # ended steps only
    size_bytes: int
    has_content: bool


class Spool:
    def __init__(self, directory: str, drop_counter: DropCounter, owner: SpoolOwner | None = None) -> None:
        """`owner` is None for the directory of another key."""
        self.directory = directory
        self.owner = owner
        self.files_in_flight: list[SpoolFile] = []
        self._drop_counter = drop_counter
        self._is_directory_verified = False
        self._drop_report_names: list[str] = []

    def list_files(self) -> list[SpoolFile]:
        """Return the step files, oldest first."""
        return _parse_file_names(self._list_names())

    def recover_and_list_files(self) -> list[SpoolFile]:
        """Convert the journal files of dead processes to step files, then return the step files, oldest first."""
        names = self._list_names()
        self._drop_report_names = [name for name in names if name.endswith(_DROP_REPORT_SUFFIX)]
        journal_names = [
            name
            for name in names
            if name.endswith(_JOURNAL_SUFFIX) and not name.startswith(self._drop_counter.process_id)
        ]
        for name in journal_names:
            with suppress(OSError):  # another process has recovered it, or the disk is full
                self._recover_journal_file(name)
        return self.list_files() if journal_names else _parse_file_names(names)

    def create_journal_file(self) -> io.FileIO:
        """Return a new file, open for appending. Its lock tells other processes that this one is alive."""
        path = self._get_path(f"{self._drop_counter.process_id}-{time.time_ns()}{_JOURNAL_SUFFIX}")
        try:
            file = io.FileIO(path, "a", opener=open_owner_only) if self._is_directory_verified else None
        except FileNotFoundError:
            file = None
        if file is None:
            self._create_directory()
            file = io.FileIO(path, "a", opener=open_owner_only)
        lock_file(file.fileno(), wait=True)
        return file

    def read_owner(self) -> SpoolOwner | None:
        """Return the stored owner, or None if the directory does not record one."""
        with suppress(OSError, ValueError, TypeError):
            return SpoolOwner(*self._read_file(_OWNER_FILE_NAME).decode().splitlines())
        return None

    def write_owner(self) -> None:
        """Store the owner in the directory, if that exists and records none."""
        path = self._get_path(_OWNER_FILE_NAME)
        if self.owner and not os.path.exists(path):
            with suppress(OSError):
                write_atomically(path, "\n".join(self.owner).encode())

    def write_steps(self, steps: list[EncodedStep]) -> None:
        """Store `steps`. When the spool is too full, drop content first, then free steps, and paid steps last.

        What is dropped is removed from `steps`, so that a retry after an OSError does not count it again.
        """
        self._create_directory()
        files = self.list_files()
        used_bytes = sum(max(file.size_bytes, _DISK_BLOCK_BYTES) for file in files)
        if used_bytes + get_total_bytes(steps) > MAX_BYTES * CONTENT_FRACTION:
            steps[:] = self._drop_counter.drop_content(steps, "no_room")
        max_used_bytes = MAX_BYTES * FREE_STEPS_FRACTION - get_total_bytes(steps)
        for file in files:
            if file.has_content and used_bytes > max_used_bytes and file not in self.files_in_flight:
                used_bytes -= self._drop_file_content(file)
        if used_bytes > max_used_bytes:
            self._drop_counter.record_dropped_steps([step for step in steps if not step.is_paid], "no_room")
            steps[:] = [step for step in steps if step.is_paid]
        if used_bytes + get_total_bytes(steps) > MAX_BYTES:
            self._drop_counter.record_dropped_steps(steps, "no_room")
        else:
            self._create_file(steps)

    def read_steps(self, file: SpoolFile) -> list[EncodedStep]:
        """Return the readable steps of `file`, and count the corrupt ones as dropped."""
        steps = [step for line in self._read_file(file.name).splitlines() if (step := decode_line(line))]
        corrupt_count = file.step_count - count_ended_steps(steps)
        if corrupt_count > 0 and os.path.exists(self._get_path(file.name)):
            self._drop_counter.increment("steps", "unreadable", count=corrupt_count)
        return steps

    def replace_files(self, files: list[SpoolFile], remaining_steps: list[EncodedStep]) -> None:
        """Delete `files`. `remaining_steps` become the newest file, so that a batch that keeps failing blocks none."""
        self._create_file(remaining_steps)
        for file in files:
            self._delete_file(file.name)

    def write_drop_report(self, process_id: str, heartbeat: bytes) -> None:
        """Store a heartbeat with drop counts, for a later process to send."""
        self._create_directory()
        write_atomically(self._get_path(process_id + _DROP_REPORT_SUFFIX), heartbeat)

    def consume_drop_reports(self) -> Iterator[bytes]:
        """Yield each heartbeat that `recover_and_list_files` last found, and delete it when the iteration continues."""
        for name in self._drop_report_names:
            if heartbeat := self._read_file(name):
                yield heartbeat
                self._delete_file(name)

    def delete_stale_temporary_files(self) -> None:
        for name in self._list_names():
            with suppress(OSError):
                if name.endswith(TEMPORARY_SUFFIX) and self._is_stale(name):
                    self._delete_file(name)

    @contextmanager
    def try_acquire_sender_lock(self) -> Iterator[bool]:
        """Yield whether this process may send the spool. The lock ends with the process; a fork does not inherit it."""
        with open(self._get_path("lock"), "ab", opener=open_owner_only) as file:
            yield lock_file(file.fileno(), wait=False)

    def _recover_journal_file(self, name: str) -> None:
        if not os.path.getsize(self._get_path(name)) and not self._is_stale(name):
            return  # its process may be about to lock it, or is keeping it for reuse
        with open(self._get_path(name), "r+b") as file:
            if not lock_file(file.fileno(), wait=False):
                return
            lines = file.read().splitlines()
            # A line is incomplete only if the process died before that step's call returned.
            self.write_steps([step for line in lines if (step := decode_journal_line(line))])
        self._delete_file(name)

    def _is_stale(self, name: str) -> bool:
        return time.time() - os.path.getmtime(self._get_path(name)) > MAX_WRITE_S

    def _drop_file_content(self, file: SpoolFile) -> int:
        """Rewrite `file` without content, and return the number of bytes freed."""
        steps = self._drop_counter.drop_content(self.read_steps(file), "no_room")
        self.replace_files([file], steps)
        return file.size_bytes - get_total_bytes(steps)

    def _create_file(self, steps: list[EncodedStep]) -> None:
        if not steps:
            return
        data = b"\n".join(step.json for step in steps)
        content = "full" if any(step.has_content for step in steps) else "bare"
        name = f"{time.time_ns():020}-{os.urandom(4).hex()}-{count_ended_steps(steps)}-{len(data)}-{content}.v1.jsonl"
        write_atomically(self._get_path(name), data)

    def _create_directory(self) -> None:
        os.makedirs(self.directory, 0o700, exist_ok=True)
        os.chmod(self.directory, 0o700)  # fails if another user owns the directory
        self.write_owner()
        self._is_directory_verified = True

    def _list_names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.directory))
        except OSError:
            return []

    def _read_file(self, name: str) -> bytes:
        try:
            with open(self._get_path(name), "rb") as file:
                return file.read()
        except FileNotFoundError:  # another process has sent it
            return b""

    def _delete_file(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.remove(self._get_path(name))

    def _get_path(self, name: str) -> str:
        return os.path.join(self.directory, name)


def _parse_file_names(names: list[str]) -> list[SpoolFile]:
    return [
        SpoolFile(name, int(match["step_count"]), int(match["size"]), has_content=match["content"] == "full")
        for name in names
        if (match := _FILE_NAME_PATTERN.fullmatch(name))
    ]
