"""`runtab serve`, as real processes."""

import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx2
import psutil
import pytest

from tests.support.accounts import PASSWORD
from tests.support.services import Postgres, wait_until
from tests.support.steps import make_model_step
from tests.support.tracker import Tracker

pytestmark = pytest.mark.slow

PUBLIC_URL = "https://runtab.example.com"  # used only as a header value, never connected to
RETRY_AFTER_BY_PATH = {"/api/v1/usage": "1", "/healthz": "1", "/metrics": "1", "/p/1/members": "5", "/login": "5"}


@pytest.fixture
def install(new_tracker):
    """A tracker that the test starts itself. Its processes are killed afterward."""
    tracker = new_tracker()
    yield tracker
    tracker.__exit__()


def make_http_client(tracker, **options):
    return httpx2.Client(base_url=tracker.url, trust_env=False, timeout=60, **options)


def find_last_login_link(log):
    return re.findall(r"/welcome/\S+", log)[-1]


def create_owner(client, path):
    page = client.get(path)
    token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', page.text)[1]
    form = {"csrfmiddlewaretoken": token, "username": "root", "password1": PASSWORD, "password2": PASSWORD}
    # Set the cookie manually, because the client does not send a Secure cookie over plain HTTP.
    return client.post(path, data=form, headers={"Cookie": page.headers["Set-Cookie"].split(";")[0]})


def restart_server(install):
    """Restart `runtab serve`, and return the output of the new process."""
    install.kill()
    log_length = len(install.read_log())
    wait_until(lambda: socket.create_server(("127.0.0.1", install.port)).close() is None)
    install.start_web()
    return install.read_log()[log_length:]


def test_startup_prints_the_owner_link_until_it_is_used_and_a_key_only_once(install):
    install.start_web()
    first_log = install.read_log()
    assert first_log.index("/welcome/") < first_log.index(f"export RUNTAB_URL={install.url}\n")
    key = re.search(r"export RUNTAB_API_KEY=(\S+)", first_log)[1]

    second_log = restart_server(install)
    assert "RUNTAB_API_KEY" not in second_log
    with (
        make_http_client(install, headers={"Authorization": f"Bearer {key}"}) as agent_client,
        make_http_client(install) as user_client,
    ):
        assert agent_client.post("/api/v1/steps", json={"steps": [make_model_step()]}).json()["accepted"] == 1
        assert agent_client.get("/api/v1/usage").status_code == 403
        assert create_owner(user_client, find_last_login_link(second_log)).status_code == 302
        assert user_client.get(find_last_login_link(first_log)).status_code == 410
    assert "/welcome/" not in restart_server(install)


@pytest.mark.cluster
def test_concurrent_commands_migrate_once(install, tmp_path):
    def create_key(number):
        # On PostgreSQL each has a data directory of its own, as on separate machines.
        url = install.env["RUNTAB_DATABASE_URL"]
        machine = Tracker(tmp_path / str(number), database_url=url) if url else install
        return machine.run_command("create-key", "--project", "shared").stdout

    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(create_key, range(3)))) == 3


def test_shutdown_completes_the_request_in_flight_and_leaves_no_process(tmp_path):
    body = json.dumps({"steps": [make_model_step()]}).encode()
    with Tracker(tmp_path) as tracker, socket.create_connection(("127.0.0.1", tracker.port), 60) as client:
        tracker.get("/usage")  # an idle connection must not delay the shutdown
        client.sendall(
            f"POST /api/v1/steps HTTP/1.1\r\nHost: tracker\r\nAuthorization: Bearer {tracker.key}\r\n"
            f"Expect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        )
        assert b"100 Continue" in client.recv(1000)
        supervisor = tracker.processes["web"]
        children = psutil.Process(supervisor.pid).children(recursive=True)
        supervisor.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_serving(tracker))

        client.sendall(body)
        assert client.recv(1000).startswith(b"HTTP/1.1 200")
        assert supervisor.wait(60) == 0
        wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
        assert "Traceback" not in tracker.read_log()


def is_serving(tracker):
    try:
        return httpx2.get(f"{tracker.url}/healthz", trust_env=False, timeout=0.5).is_success
    except httpx2.TransportError:
        return False


def test_https_public_url_enables_secure_settings_behind_a_proxy(tmp_path):
    proxy_headers = {"X-Forwarded-Proto": "https", "Origin": PUBLIC_URL}
    with (
        Tracker(tmp_path, RUNTAB_PUBLIC_URL="https://Runtab.example.com:443/") as tracker,
        make_http_client(tracker, headers=proxy_headers) as user_client,
        make_http_client(tracker, headers=tracker.api.headers) as api_client,
    ):
        assert f"{PUBLIC_URL}/welcome/" in tracker.read_log()
        signed_in = create_owner(user_client, find_last_login_link(tracker.read_log()))
        assert signed_in.headers["Strict-Transport-Security"] == "max-age=31536000"
        assert ["Secure" in cookie for cookie in signed_in.headers.get_list("Set-Cookie")] == [True, True]

        assert api_client.get("/login").headers["Location"] == f"{PUBLIC_URL}/login"
        for path in ("/healthz", "/metrics", "/api/v1/usage"):
            assert api_client.get(path).status_code == 200
        assert api_client.post("/v1/traces", json={}).status_code == 200
        tracker.run_command("check", "--deploy", "--fail-level", "WARNING")


@pytest.mark.usefixtures("postgres")  # skips the test if PostgreSQL is not installed
def test_postgres_outage_gives_503_and_no_request_fails_after_it(tmp_path):
    with (
        closing(Postgres()) as database,
        Tracker(tmp_path, database_url=database.create_database()) as tracker,
        make_http_client(tracker, headers=tracker.api.headers) as client,
        ThreadPoolExecutor(8) as pool,
    ):

        def get_status_codes():
            paths = list(RETRY_AFTER_BY_PATH) * 4
            return {response.status_code for response in pool.map(client.get, paths)}

        create_owner(client, find_last_login_link(tracker.read_log()))
        assert get_status_codes() == {200}
        database.stop()
        database.start()
        assert get_status_codes() == {200}

        database.stop()
        assert get_status_codes() == {503}
        retry_delays = {path: client.get(path).headers["Retry-After"] for path in RETRY_AFTER_BY_PATH}
        assert retry_delays == RETRY_AFTER_BY_PATH
        assert "The database is unavailable" in client.get("/p/1/members").text
        assert "cannot open its database" in tracker.run_command("verify", check=False).stderr
        database.start()
        assert get_status_codes() == {200}
        assert "Traceback" not in tracker.read_log()
