import pytest

from tests.runtab.integrations.providers.conftest import provider, sum_cost_usd  # noqa: F401
from tests.support.frameworks import TRACING_OFF


@pytest.fixture(autouse=True)
def _turn_off_tracing(monkeypatch):
    for name, value in TRACING_OFF.items():
        monkeypatch.setenv(name, value)
