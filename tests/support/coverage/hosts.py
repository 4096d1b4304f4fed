"""The `spend` function of each host row. It runs a program of `host_programs`, and asserts that a call was rejected."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import urllib3

from tests.support.docs import ROOT

PROGRAMS = "tests.support.coverage.host_programs"
CALL_COUNT = 10
TIMEOUT_S = 120


@contextmanager
def start_python(case, *arguments, **options):
    """Run a module until the block ends, then send it SIGTERM and wait for it, as a process manager does."""
    command = [sys.executable, "-m", *map(str, arguments)]
    env = case.env | {"AGENT": case.agent, "C_FORCE_ROOT": "1"}
    with subprocess.Popen(command, env=env, cwd=ROOT, start_new_session=True, **options) as process:
        try:
            yield process
            process.terminate()
            process.wait(TIMEOUT_S)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def assert_budget_was_reached(outcomes):
    assert len(outcomes) == CALL_COUNT
    assert set(outcomes) == {"ok", "rejected"}


def get_page(listener):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    return urllib3.request("GET", url, timeout=TIMEOUT_S, retries=False).data.decode()


def run_program(case, *arguments):
    with start_python(case, PROGRAMS, *arguments, stdout=subprocess.PIPE) as process:
        assert_budget_was_reached(json.loads(process.communicate(timeout=TIMEOUT_S)[0]))


def spend_in_process_pool(case):
    run_program(case, "run_process_pool", case.mode)


def spend_in_greenlet_pool(case):
    run_program(case, "run_greenlet_pool")


def spend_under_gunicorn(case):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--preload", "--workers=2", f"--worker-class={case.mode.split()[0]}", "--no-control-socket"]
        arguments = ["gunicorn", *options, f"--bind=fd://{listener.fileno()}", f"{PROGRAMS}:create_wsgi_app()"]
        with start_python(case, *arguments, pass_fds=[listener.fileno()]), ThreadPoolExecutor(4) as pool:
            assert_budget_was_reached(list(pool.map(get_page, [listener] * CALL_COUNT)))


def spend_under_uvicorn(case):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = ["uvicorn", "--factory", f"--fd={listener.fileno()}", f"{PROGRAMS}:create_asgi_app"]
        with start_python(case, *arguments, pass_fds=[listener.fileno()]):
            assert_budget_was_reached(get_page(listener).split())


def spend_under_celery(case):
    from celery import Celery

    from tests.support.services import Redis

    with (
        closing(Redis()) as redis,
        start_python(case, PROGRAMS, "run_celery_worker", redis.url),
        Celery(broker=redis.url, backend=redis.url, set_as_current=False, fixups=[]) as app,
    ):
        results = [app.send_task("call_model") for _ in range(CALL_COUNT)]
        assert_budget_was_reached([result.get(TIMEOUT_S) for result in results])
