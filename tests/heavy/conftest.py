"""Turns off the libraries' telemetry and downloads before any is imported, and allows only loopback connections."""

import atexit
import os
import shutil
import sys
import tempfile

import pytest

from runtab.testing import Provider
from tests.runtab.conftest import fake_tracker, internal_errors, unattached_fake_tracker  # noqa: F401
from tests.support.skips import pytest_addoption, pytest_runtest_makereport  # noqa: F401

LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost", b"127.0.0.1", b"localhost", None)

_data_directory = tempfile.mkdtemp(prefix="runtab-heavy-")
atexit.register(shutil.rmtree, _data_directory, ignore_errors=True)

for name in [name for name in os.environ if name.startswith(("RUNTAB_", "OTEL_", "CREWAI_", "LITELLM_"))]:
    del os.environ[name]
os.environ |= {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "CREWAI_TESTING": "true",
    "XDG_DATA_HOME": _data_directory,
    "XDG_CACHE_HOME": _data_directory,
    "ANONYMIZED_TELEMETRY": "False",  # ChromaDB, which CrewAI imports
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "*",
}

_remote_hosts = []


def _block_remote_hosts(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host not in LOOPBACK_HOSTS:
        _remote_hosts.append(host)
        raise OSError(f"The tests may not connect to {host!r}.")


sys.addaudithook(_block_remote_hosts)


@pytest.fixture(autouse=True)
def _fail_on_remote_connection():
    """A library may suppress the error of a blocked connection."""
    yield
    hosts = _remote_hosts.copy()
    _remote_hosts.clear()
    assert not hosts


@pytest.fixture
def provider(monkeypatch):
    """The fake provider, with the environment variables that point the libraries at it."""
    with Provider() as running_provider:
        for name, value in running_provider.env.items():
            monkeypatch.setenv(name, value)
        yield running_provider
