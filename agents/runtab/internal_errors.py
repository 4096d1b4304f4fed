"""Logs the SDK's own errors, so that they never reach the host program."""

import logging
from types import FrameType

from runtab.errors import BudgetExceeded

MAX_LOGGED_ERRORS = 100

logger = logging.getLogger("runtab")


class _InternalErrorSuppressor:
    """A context manager that logs and suppresses exceptions.

    It propagates BudgetExceeded, exceptions from a signal handler, and those that do not derive from Exception.
    """

    def __init__(self) -> None:
        self.logged_errors: set[tuple[type, object]] = set()

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, BudgetExceeded) or is_from_signal_handler(error):
            return False
        self.log(error)
        return True

    def log_or_raise(self, error: Exception) -> None:
        """Treat a caught `error` as the `with` block would. On a hot path, `try` saves the block's two calls."""
        if not self.__exit__(type(error), error, None):
            raise error

    def log(self, error: Exception) -> None:
        """Log `error` once for each type and source line. Hot paths call this from `except`, which is cheaper."""
        traceback = error.__traceback__
        location = traceback and (traceback.tb_frame.f_code, traceback.tb_lineno)
        key = (type(error), location)
        if key not in self.logged_errors and len(self.logged_errors) < MAX_LOGGED_ERRORS:
            self.logged_errors.add(key)
            logger.error("runtab suppressed an internal error.", exc_info=error)


suppress_internal_errors = _InternalErrorSuppressor()


def is_from_signal_handler(error: BaseException) -> bool:
    """Return whether a signal handler raised `error`, as the time limits of Celery and RQ do.

    Such an error can surface in any code, and belongs to the host. A handler's frame is recognized by its argument:
    only a signal handler receives the frame that it was called from.
    """
    traceback = error.__traceback__
    while traceback := traceback and traceback.tb_next:
        frame = traceback.tb_frame
        for value in frame.f_locals.values():
            argument = value[-1] if type(value) is tuple and value else value  # the handler may take `*args`
            if type(argument) is FrameType and argument is frame.f_back:
                return True
    return False
