"""Where checkpoints are kept: one owner-only directory each, with a log that one attempt at a time has locked."""

import os
import re
import sys
from contextlib import suppress
from io import FileIO
from time import monotonic, time

from runtab import hashing
from runtab.checkpoints.log_file import LogFile
from runtab.client import get_client
from runtab.export.atomic_write import open_owner_only
from runtab.file_lock import lock_file

TTL_S = 7 * 24 * 3600  # since the last write
SWEEP_INTERVAL_S = 3600

_LOG_NAME = "calls.log"
_DIRECTORY_PATTERN = re.compile(r"[\w-]*\.[0-9a-f]{32}\.checkpoint")


class InUseError(Exception):
    pass


class LockedLog(LogFile):
    """The log in `directory`, which is created if necessary. Raises InUseError if another attempt has it open."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._path = os.path.join(directory, _LOG_NAME)
        # A file lock does not exclude the process's own threads, and closing a second descriptor would release it.
        self._open_logs = get_client().open_checkpoint_logs
        if self._open_logs.setdefault(directory, self) is not self:
            raise InUseError
        try:
            file = self._open_locked_file()
        except BaseException:
            del self._open_logs[directory]
            raise
        super().__init__(file)
        self.is_expired = _is_expired(self._path)

    def close(self) -> None:
        try:
            super().close()
        finally:
            del self._open_logs[self.directory]

    def delete(self) -> None:
        """Delete the log and its directory, then close it."""
        self.clear()  # Windows cannot delete an open file
        with suppress(OSError):
            os.remove(self._path)
            os.rmdir(self.directory)
        self.close()

    def _open_locked_file(self) -> FileIO:
        """Repeats if the previous owner deletes the log between its opening and its locking."""
        os.makedirs(os.path.dirname(self.directory), mode=0o700, exist_ok=True)
        while True:
            os.makedirs(self.directory, mode=0o700, exist_ok=True)
            with suppress(FileNotFoundError):
                os.chmod(self.directory, 0o700)  # fails for a directory that another user has put there
                file = FileIO(open_owner_only(self._path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)), "r+")
                try:
                    if not lock_file(file.fileno(), wait=False):
                        raise InUseError
                    if not os.path.samestat(os.fstat(file.fileno()), os.stat(self._path)):
                        raise FileNotFoundError
                except BaseException:
                    file.close()
                    raise
                return file


def get_checkpoint_directory(name: str, agent: str, user: str | None) -> str:
    """Return the directory of the checkpoint `name`, which is distinct for each agent and end user."""
    root = os.environ.get("RUNTAB_CHECKPOINT_DIR", "").strip()
    if not root:
        from platformdirs import user_state_dir

        root = os.path.join(user_state_dir("runtab", appauthor=False), "checkpoints")
    readable_name = re.sub(r"[^A-Za-z0-9-]", "_", name[:60])
    directory_name = f"{readable_name}.{hashing.compute_stable_key(name, agent, user)}.checkpoint"
    return os.path.join(os.path.realpath(os.path.expanduser(root)), directory_name)


def open_log(directory: str) -> LockedLog:
    """Return the log in `directory`, which is empty if it is new or had expired. Delete other expired logs."""
    client = get_client()
    root = os.path.dirname(directory)
    if monotonic() >= client.checkpoint_sweep_times.get(root, 0):
        client.checkpoint_sweep_times[root] = monotonic() + SWEEP_INTERVAL_S
        _delete_expired_logs(root)
    log = LockedLog(directory)
    if log.is_expired:
        log.clear()
    for path in (directory, root):
        _sync_directory(path)
    return log


def _delete_expired_logs(root: str) -> None:
    with suppress(OSError):
        for name in filter(_DIRECTORY_PATTERN.fullmatch, os.listdir(root)):
            with suppress(OSError, InUseError):
                if _is_expired(os.path.join(root, name, _LOG_NAME)):
                    log = LockedLog(os.path.join(root, name))
                    if log.is_expired:  # another process may have used it before the lock was taken
                        log.delete()
                    else:
                        log.close()


def _is_expired(path: str) -> bool:
    return os.stat(path).st_mtime < time() - TTL_S


def _sync_directory(path: str) -> None:
    """Make the entries of `path` durable. Windows and some network file systems cannot, and do not need to."""
    if sys.platform != "win32":
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
