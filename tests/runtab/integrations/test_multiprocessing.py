import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import InterpreterPoolExecutor
from pathlib import Path

import pytest

import runtab

SCRIPT = """
import json, multiprocessing, os, sys
from concurrent.futures import ProcessPoolExecutor
import runtab

def call_model(_=None):
    try:
        with runtab.model_call("any", input_tokens=100, max_output_tokens=0) as call:
            call.record(input_tokens=100, output_tokens=0)
    except runtab.BudgetExceeded:
        return 0
    return 1

def exit_with_call_count():
    sys.exit(call_model() + call_model())

def is_in_run(_=None):
    return runtab.current_run() is not None

def mask_name(text):
    return text.replace("Jo", "[name]")

def echo(text):
    return runtab.tool(lambda text: None, name="echo")(text)

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
"""
LIMIT_SCRIPT = """
    if "RUNTAB_URL" in os.environ:
        runtab.init()
    counts = {}
    with context.Pool(2) as pool, ProcessPoolExecutor(2, context) as executor:
        imap = lambda function, items: pool.imap_unordered(function, items, chunksize=2)
        for name, map_calls in {"pool": pool.map, "imap": imap, "executor": executor.map}.items():
            with runtab.run(name, user="acme", budget_tokens=500) as run, runtab.run("inner", max_steps=100):
                counts[name] = call_model() + sum(map_calls(call_model, range(10))) + call_model()
                assert run.remaining.tokens == 0
            assert not any(map_calls(is_in_run, range(4)))
    with runtab.run("process", user="acme", max_steps=4), runtab.run("inner"):
        processes = [context.Process(target=exit_with_call_count) for _ in range(2)]
        counts["process"] = call_model()
        for process in processes:
            process.start()
        for process in processes:
            process.join()
            counts["process"] += process.exitcode
    print(json.dumps(counts))
"""
MASK_SCRIPT = """
    for mask in (mask_name, lambda text: mask_name(text)):
        runtab.init(mask=mask)
        with context.Pool(1) as pool:
            pool.apply(echo, ["Jo"])
"""
EXPECTED_COUNTS = {"pool": 5, "imap": 5, "executor": 5, "process": 4}


def run_script(directory, body, start_method, env):
    (directory / "main.py").write_text(SCRIPT + body)
    command = [sys.executable, directory / "main.py", start_method]
    # Not under `directory`, whose path is too long for the fork server's socket.
    with tempfile.TemporaryDirectory() as temporary_directory:
        result = subprocess.run(command, env=env | {"TMPDIR": temporary_directory}, capture_output=True, text=True)
        assert list(Path(temporary_directory).glob("runtab-*")) == []
    return result


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_run_user_and_limits_follow_work_into_child_processes(unattached_fake_tracker, tmp_path, start_method):
    result = run_script(tmp_path, LIMIT_SCRIPT, start_method, unattached_fake_tracker.env)
    assert result.returncode == 0, result.stderr
    assert "runtab" not in result.stderr
    assert json.loads(result.stdout) == EXPECTED_COUNTS
    steps = unattached_fake_tracker.get_ended_steps()
    inner_steps = {step["id"]: step for step in steps if step["name"] == "inner"}
    paid_steps = [step for step in steps if step.get("call")]
    assert len(paid_steps) == sum(EXPECTED_COUNTS.values())
    assert {(step["agent"], step["user"]) for step in paid_steps} == {("inner", "acme")}
    assert all(step["trace_id"] == inner_steps[step["parent_id"]]["trace_id"] for step in paid_steps)


def test_limits_in_code_hold_across_workers_without_init(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("RUNTAB_")}
    result = run_script(tmp_path, LIMIT_SCRIPT, "forkserver", env)
    assert result.stderr == ""
    assert json.loads(result.stdout) == EXPECTED_COUNTS


def test_worker_applies_an_importable_mask_and_otherwise_sends_no_content(unattached_fake_tracker, tmp_path):
    result = run_script(tmp_path, MASK_SCRIPT, "forkserver", unattached_fake_tracker.env)
    assert [step.get("input") for step in unattached_fake_tracker.get_ended_steps()] == [{"text": "[name]"}, None]
    assert "cannot import the mask" in result.stderr


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_hold_of_a_killed_worker_is_charged():
    def die_during_call():
        with runtab.model_call("any", input_tokens=1000, max_output_tokens=0):
            os.kill(os.getpid(), signal.SIGKILL)

    with runtab.run("bot", budget_tokens=1500):
        process = multiprocessing.get_context("fork").Process(target=die_during_call)
        process.start()
        process.join()
        with pytest.raises(runtab.BudgetExceeded) as caught:
            runtab.model_call("any", input_tokens=1000, max_output_tokens=0).begin()
    assert caught.value.reason == "limit"
    assert caught.value.spent == 1000


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_limit_that_cannot_be_shared_is_exhausted(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with runtab.run("bot", max_steps=5) as run:
        process = multiprocessing.get_context("fork").Process()
        process.start()
        process.join()
        assert run.remaining.steps == 0
    assert "cannot share" in caplog.text


def test_interpreter_pool_runs_its_functions():
    runtab.init()
    with InterpreterPoolExecutor(1) as pool, runtab.run("bot"):
        assert pool.submit(pow, 2, 10).result() == 1024
