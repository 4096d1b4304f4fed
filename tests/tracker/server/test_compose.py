"""docker-compose.yml without Docker: its own commands and environment, as local processes.

Only addresses change: each service is on a free loopback port. The image is not built here.
"""

import re
import secrets
import signal
import subprocess
from pathlib import Path

import httpx2
import pytest
import yaml

from tests.support.receivers import HttpReceiver
from tests.support.services import wait_until
from tests.support.steps import make_step_with_cost
from tests.support.tracker import BIN, Tracker

ROOT = Path(__file__).parents[3]
COMPOSE = (ROOT / "docker-compose.yml").read_text()


def load_services(**dotenv):
    """Parse the compose file, with its variables substituted from `dotenv`."""

    def substitute_variable(match):
        name, operator, fallback = match.groups()
        return dotenv[name] if operator == "?" else dotenv.get(name, fallback)

    return yaml.safe_load(re.sub(r"\$\{(\w+):([-?])([^}]*)\}", substitute_variable, COMPOSE))["services"]


def test_secrets_have_no_defaults():
    for missing, provided in (("POSTGRES_PASSWORD", "RUNTAB_SECRET_KEY"), ("RUNTAB_SECRET_KEY", "POSTGRES_PASSWORD")):
        with pytest.raises(KeyError, match=missing):
            load_services(**{provided: "x"})


def test_only_the_web_port_and_the_optional_gateway_port_are_published():
    services = load_services(POSTGRES_PASSWORD="x", RUNTAB_SECRET_KEY="x")
    assert {name: service["ports"] for name, service in services.items() if "ports" in service} == {
        "web": ["127.0.0.1:8740:8740"],
        "gateway": ["127.0.0.1:8741:8741"],
    }
    assert services["gateway"]["profiles"] == ["gateway"]


def test_every_long_running_service_has_a_health_check():
    services = load_services(POSTGRES_PASSWORD="x", RUNTAB_SECRET_KEY="x")
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["migrate"]


def test_image_does_not_run_as_root():
    assert re.findall(r"^USER (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE) == ["10001"]


def test_services_start_and_deliver_an_overrun_alert(postgres, redis, tmp_path):
    services = load_services(
        POSTGRES_PASSWORD=secrets.token_hex(32),
        RUNTAB_SECRET_KEY=secrets.token_hex(32),
        RUNTAB_WEBHOOK_ALLOW_HOSTS="127.0.0.1",
    )
    host = Tracker(tmp_path)
    base_env = host.env
    database = postgres.create_database().partition("@")[2]

    def localize_addresses(text):
        text = (text or "").replace("postgres:5432/runtab", database).replace("redis:6379", f"127.0.0.1:{redis.port}")
        return text.replace("0.0.0.0", "127.0.0.1").replace("8740", str(host.port))

    def use_service_environment(name):
        """Give the service its own data directory, as a container would have."""
        service_env = {
            variable: localize_addresses(substitute_variable)
            for variable, substitute_variable in services[name]["environment"].items()
        }
        host.env = {**base_env, "RUNTAB_DATA_DIR": str(tmp_path / name), **service_env}

    def run_in_service(name, program, *arguments):
        use_service_environment(name)
        command = [BIN / program, *map(localize_addresses, arguments)]
        return subprocess.run(command, env=host.env, cwd=tmp_path, capture_output=True, text=True)

    def is_healthy(name):
        return run_in_service(name, *services[name]["healthcheck"]["test"][1:]).returncode == 0

    assert run_in_service("migrate", *services["migrate"]["command"]).returncode == 0
    assert not is_healthy("web")
    assert not is_healthy("worker")
    try:
        for name in ("web", "worker", "beat"):
            use_service_environment(name)
            host.spawn(name, *map(localize_addresses, services[name]["command"]))
        wait_until(lambda: is_healthy("web"), timeout_s=90, every_s=3)
        key = run_in_service("web", "runtab", "create-key", "--scope", "admin").stdout.strip()
        with (
            httpx2.Client(base_url=host.url, headers={"Authorization": f"Bearer {key}"}, trust_env=False) as api,
            HttpReceiver() as receiver,
        ):
            api.post("/api/v1/channels", json={"kind": "webhook", "url": receiver.url}).raise_for_status()
            api.post("/api/v1/budgets", json={"period": "total", "limit_usd": "1"}).raise_for_status()
            api.post("/api/v1/steps", json={"steps": [make_step_with_cost(2)]}).raise_for_status()
            assert wait_until(lambda: receiver.alerts, timeout_s=90)[0]["url"].startswith(host.url)
        wait_until(lambda: is_healthy("worker"), timeout_s=90, every_s=3)

        for process in host.processes.values():
            process.send_signal(signal.SIGTERM)
        assert [process.wait(60) for process in host.processes.values()] == [0, 0, 0]
    finally:
        host.__exit__()
