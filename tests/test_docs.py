"""Runs the Python blocks of the README and the docs as scripts, against a real tracker and the fake provider.

The blocks of each released version are stored in tests/stored, and must keep working too.
"""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from runtab.testing import Provider
from tests.support.docs import ROOT, find_python_blocks, list_doc_pages
from tests.support.tracker import Tracker

NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
# What the SDK logs when it suppresses an internal error or fails to deliver.
SDK_FAILURE_LOG = re.compile(r"runtab (suppressed an internal|has dropped|has lost|left|cannot|was refused|found no)")
CONNECTS_TO_TRACKER = re.compile(r"runtab\.init\(|RUNTAB_URL")
CREATES_STEP = re.compile(r"\.(run|agent|model_call)\b|/steps|start_as_current_span")

# Imports the slow libraries once, then forks for each script whose path it reads from stdin.
LAUNCHER = """
import gc, os, runpy, signal, sys
import anthropic, genai_prices, google.genai, openai, openai.resources

gc.freeze()
while script := sys.stdin.readline().strip():
    if not os.fork():
        signal.alarm(200)
        os.chdir(os.path.dirname(script))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT), 1)
        os.dup2(1, 2)
        sys.argv = [script]
        runpy.run_path(script, run_name="__main__")
        break
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""

BLOCKS = [
    pytest.param(block.code, id=f"{page.name}:{block.line_number}")
    for page in [*list_doc_pages(), *sorted(ROOT.glob("tests/stored/*.docs.md"))]
    for block in find_python_blocks(page)
]


@pytest.fixture(scope="module")
def shared_tracker(tmp_path_factory):
    with Tracker(tmp_path_factory.mktemp("docs")) as tracker:
        yield tracker


@pytest.fixture(scope="module")
def provider():
    with Provider() as fake_provider:
        yield fake_provider


@pytest.fixture(scope="module")
def launcher(shared_tracker, provider):
    env = shared_tracker.agent_env | provider.env | NO_TELEMETRY
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", LAUNCHER], env=env, start_new_session=True, **pipes) as process:
        yield process
        os.killpg(process.pid, signal.SIGKILL)


def get_runs_by_id(tracker):
    return {run["id"]: run for run in tracker.get("/runs", limit=500)["results"]}


@pytest.mark.parametrize("code", BLOCKS)
def test_block_runs_and_delivers_what_it_records(code, launcher, provider, shared_tracker, tmp_path):
    earlier_runs = get_runs_by_id(shared_tracker)
    earlier_call_count = len(provider.calls)
    script = tmp_path / "example.py"
    script.write_text(code)

    print(script, file=launcher.stdin, flush=True)
    exit_code = int(launcher.stdout.readline())
    output = (tmp_path / "output").read_text()
    for budget in shared_tracker.get("/budgets")["results"]:  # one block's budget must not stop the next
        shared_tracker.api.delete(f"/budgets/{budget['id']}").raise_for_status()

    assert exit_code == 0, output
    assert not SDK_FAILURE_LOG.search(output), output
    assert not list(Path(shared_tracker.agent_env["RUNTAB_SPOOL_DIR"]).glob("*/*.jsonl"))
    new_runs = [run for run_id, run in get_runs_by_id(shared_tracker).items() if run_id not in earlier_runs]
    provider_call_count = len(provider.calls) - earlier_call_count
    if CONNECTS_TO_TRACKER.search(code) and (provider_call_count or CREATES_STEP.search(code)):
        assert new_runs
        assert "running" not in {run["status"] for run in new_runs}
        assert sum(run["model_calls"] for run in new_runs) >= provider_call_count
