"""Every SDK test starts with no tracker attached, and fails if the SDK suppresses an internal error."""

import logging
from contextlib import closing

import pytest

import runtab
from runtab.client import get_client
from runtab.core.providers.input_estimator import InputEstimator
from runtab.internal_errors import logger, suppress_internal_errors
from runtab.tracing.step import current_step
from tests.support.sdk import FakeTracker


class InternalErrorHandler(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.tracebacks = []

    def emit(self, record):
        if record.exc_info:
            self.tracebacks.append(self.format(record))


def detach_tracker():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RUNTAB_URL", raising=False)
        patch.delenv("RUNTAB_API_KEY", raising=False)
        runtab.init()
    current_step.set(None)
    forget_prompt_counts()


def forget_prompt_counts():
    """The SDK remembers each prompt's token count, and the tests' providers give one prompt different counts."""
    get_client().input_estimator = InputEstimator()


@pytest.fixture(autouse=True)
def internal_errors(tmp_path, monkeypatch):
    """The tracebacks that `suppress_internal_errors` logged. A test that expects one removes it from this list."""
    monkeypatch.setenv("RUNTAB_SPOOL_DIR", str(tmp_path / "spool"))
    suppress_internal_errors.logged_errors.clear()
    forget_prompt_counts()
    handler = InternalErrorHandler()
    logger.addHandler(handler)
    yield handler.tracebacks
    detach_tracker()
    logger.removeHandler(handler)
    assert not handler.tracebacks, "\n\n".join(handler.tracebacks)


@pytest.fixture
def unattached_fake_tracker(tmp_path):
    with closing(FakeTracker(tmp_path / "spool")) as server:
        yield server
        detach_tracker()
    assert not server.validation_errors, "\n\n".join(server.validation_errors)


@pytest.fixture
def fake_tracker(unattached_fake_tracker):
    unattached_fake_tracker.init()
    return unattached_fake_tracker
