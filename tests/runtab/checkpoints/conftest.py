import pytest

import runtab
from runtab.testing import Provider, Reply
from tests.runtab.integrations.http.conftest import post, server  # noqa: F401


@pytest.fixture(autouse=True)
def checkpoint_root(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNTAB_CHECKPOINT_DIR", str(tmp_path / "checkpoints"))
    runtab.init()
    return tmp_path / "checkpoints"


@pytest.fixture
def provider(monkeypatch):
    """Gives each call another answer, so that a live call cannot be mistaken for a replayed one."""
    with Provider() as fake_provider:
        fake_provider.script = lambda request: Reply(f"Answer {len(fake_provider.calls)}.", output_tokens=1000)
        for name, value in fake_provider.env.items():
            monkeypatch.setenv(name, value)
        yield fake_provider
