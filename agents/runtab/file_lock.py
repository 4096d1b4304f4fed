"""An exclusive lock on an open file, between processes."""

import sys

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


def lock_file(descriptor: int, *, wait: bool) -> bool:
    """Lock the file until it is closed or the process ends. Return False if it is locked and `wait` is false.

    A forked child does not inherit the lock. It does not exclude the threads of one process from each other.
    """
    try:
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
        else:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError, PermissionError:
        return False
    return True
