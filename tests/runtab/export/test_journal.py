import json
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import runtab
from runtab.export import encoding, journal
from runtab.export.drop_counter import DropCounter
from runtab.export.spool import Spool
from runtab.tracing.step import Step
from tests.support.services import wait_until

PAID_CALLS = """
import os, signal, sys, runtab
from runtab.export import exporter

exporter.ENCODE_INTERVAL_S = 3600
runtab.init()
run = runtab.run("bot", user="acme", tags=["beta"]).__enter__()
for _ in range(3):
    runtab.tool(lambda text: text, name="search", cost_usd="0.01")("private")
"""


def list_journal_files(fake_tracker):
    return list(fake_tracker.spool_directory.glob("*/*.journal"))


def test_paid_steps_of_a_killed_process_are_sent_by_the_next(unattached_fake_tracker):
    result = unattached_fake_tracker.run_script(f"{PAID_CALLS}os.kill(os.getpid(), signal.SIGKILL)")
    assert result.returncode == -signal.SIGKILL
    [journal_file] = list_journal_files(unattached_fake_tracker)
    assert journal_file.stat().st_mode & 0o777 == 0o600
    assert b"private" not in journal_file.read_bytes()
    journal_file.write_bytes(journal_file.read_bytes() + b'\n{"status":"ok","trace_')

    unattached_fake_tracker.init()
    steps = unattached_fake_tracker.get_steps()
    assert [(step["user"], step["call"]["cost_usd"]) for step in steps] == [("acme", "0.01")] * 3
    assert [step["tags"] for step in unattached_fake_tracker.received if step["kind"] == "agent"] == [["beta"]]
    assert list_journal_files(unattached_fake_tracker) == []


def test_journal_of_a_running_process_is_left_to_it(unattached_fake_tracker):
    command = [sys.executable, "-c", textwrap.dedent(f"{PAID_CALLS}print(flush=True); sys.stdin.read()")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=unattached_fake_tracker.env, **pipes) as process:
        process.stdout.readline()
        unattached_fake_tracker.init()
        assert unattached_fake_tracker.get_steps() == []
    assert [step["output"] for step in unattached_fake_tracker.get_ended_steps()] == ["private"] * 3
    assert list_journal_files(unattached_fake_tracker) == []


def test_journal_is_emptied_once_its_steps_are_delivered_or_spooled(fake_tracker):
    def count_nonempty_files():
        return sum(path.stat().st_size > 0 for path in list_journal_files(fake_tracker))

    paid_tool = runtab.tool(lambda index: index, name="search", cost_usd="0.01")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(paid_tool, range(3000)))
    assert len(fake_tracker.get_steps()) == 3000
    assert count_nonempty_files() == 0
    empty_files = set(list_journal_files(fake_tracker))

    fake_tracker.routes["/steps"] = lambda _: (503, {})
    paid_tool(0)
    assert count_nonempty_files() == 1
    assert set(list_journal_files(fake_tracker)) == empty_files
    wait_until(lambda: count_nonempty_files() == 0)
    fake_tracker.routes["/steps"] = fake_tracker.accept
    assert len(fake_tracker.get_steps()) == 3001


def test_step_that_is_appended_again_before_its_release_leaves_no_file(tmp_path):
    step_journal = journal.Journal(Spool(str(tmp_path), DropCounter("bot")), is_begun=lambda step: False)
    result, other_step = Step("model", "result"), Step("model", "other")
    step_journal.append_step(result)
    step_journal.append_step(other_step)
    step_journal.release_steps([other_step.id])
    step_journal.append_step(result)
    step_journal.release_steps([result.id, result.id])
    step_journal.close()
    assert list(tmp_path.glob("*.journal")) == []


def test_recovered_step_has_a_call_that_the_tracker_accepts():
    step = Step("model", "long name")
    step.call = {"model": "m" * 300, "provider": None, "usage": {"input_tokens": 7.0}}
    recovered = encoding.decode_journal_line(encoding.encode_journal_line(step, is_ended=True))
    assert b'"call":{"model":"%b","usage":{"input_tokens":7}}' % (b"m" * 200) in recovered.json


def test_empty_journal_is_deleted_when_idle(fake_tracker, monkeypatch):
    monkeypatch.setattr(journal, "MAX_IDLE_S", 0)
    runtab.tool(lambda: 1, name="search", cost_usd="0.01")()
    assert len(fake_tracker.get_steps()) == 1
    wait_until(lambda: not list_journal_files(fake_tracker))


def test_reused_journal_has_only_the_unsent_steps_and_their_run(unattached_fake_tracker):
    unattached_fake_tracker.run_script(
        f"""{PAID_CALLS}
runtab.flush()
runtab.tool(lambda: 1, name="unsent", cost_usd="0.01")()
os.kill(os.getpid(), signal.SIGKILL)"""
    )
    [journal_file] = list_journal_files(unattached_fake_tracker)
    assert [json.loads(line)["name"] for line in journal_file.read_bytes().split()] == ["bot", "unsent"]


def test_free_steps_create_no_file(fake_tracker):
    runtab.agent(runtab.tool(lambda: 1, name="free"))()
    assert list_journal_files(fake_tracker) == []
