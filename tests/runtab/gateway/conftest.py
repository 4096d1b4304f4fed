"""A gateway on a thread of this process, between the fake tracker and loopback upstreams."""

import socket
import threading
from contextlib import suppress

import httpx2
import pytest

from runtab.gateway.cli import DISABLED_INTEGRATIONS
from runtab.gateway.server import GatewayServer
from runtab.gateway.upstreams import build_upstreams
from runtab.testing import Provider
from tests.runtab.integrations.http.conftest import server  # noqa: F401
from tests.support.sdk import KEY
from tests.support.services import find_free_port

CALLER_KEY = "rt_caller_key"
PROVIDER_KEY = "plainproviderkey"  # in no format that the SDK would mask
ENVIRONMENT_KEY = "keyfromtheenvironment"
CHAT_PATH = "/v1/chat/completions"
CHAT_REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}
UNBOUND_IDENTITY = {"project_id": 1, "agent": "", "user": "", "tags": []}


@pytest.fixture
def provider():
    with Provider() as fake_provider:
        yield fake_provider


@pytest.fixture
def identities(unattached_fake_tracker):
    """What the tracker knows of each valid key."""
    identity_by_key = {KEY: UNBOUND_IDENTITY, CALLER_KEY: UNBOUND_IDENTITY}

    def describe_key(request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        identity = identity_by_key.get(headers["authorization"].removeprefix("Bearer "))
        return (200, identity) if identity else (401, {})

    unattached_fake_tracker.routes["/key"] = describe_key
    return identity_by_key


@pytest.fixture
def fake_tracker(unattached_fake_tracker):
    unattached_fake_tracker.init(disabled_integrations=DISABLED_INTEGRATIONS)
    return unattached_fake_tracker


@pytest.fixture
def gateway(fake_tracker, identities, provider, server, monkeypatch):  # noqa: F811
    """The default upstreams are `provider`, /raw and /keyed are `server`, and /down is closed."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server.respond = lambda request: (200, {"content-type": "application/json"}, b"{}")
    options = [f"{name}={provider.url}" for name in ("openai", "anthropic", "gemini")]
    options += [f"raw={server.url}", f"keyed={server.url}/base/", f"down=http://127.0.0.1:{find_free_port()}"]
    gateway_server = GatewayServer(build_upstreams(options, {"KEYED_API_KEY": ENVIRONMENT_KEY}))
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread = threading.Thread(target=gateway_server.run, args=([listener],))
    thread.start()
    with httpx2.Client(base_url=url, headers={"x-runtab-key": CALLER_KEY}, timeout=60, verify=False) as client:
        yield client
        with suppress(httpx2.TransportError):
            client.get("/healthz")  # a server that is stopped before it has started leaves its socket open
    gateway_server.should_exit = True
    thread.join()
