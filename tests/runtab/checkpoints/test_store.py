"""A checkpoint's life on disk: its name, permissions, lock, damage, deletion and expiry."""

import itertools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from decimal import Decimal

import pytest

import runtab
from runtab.checkpoints import store
from runtab.client import get_client
from runtab.tracing import resumption
from runtab.tracing.step import current_step
from tests.support.checkpoints import run_unfinished_attempt

LOCK_PROBE = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
LOCK_HOLDER = "import fcntl, sys; file = open(sys.argv[1], 'r+'); fcntl.lockf(file, fcntl.LOCK_EX); print(); input()"


@pytest.fixture
def get_next():
    counter = itertools.count()
    return runtab.tool(lambda: next(counter), name="get_next")


@pytest.fixture
def log_path(checkpoint_root, get_next):
    """The log of an attempt that made two calls."""
    with run_unfinished_attempt():
        assert [get_next(), get_next()] == [0, 1]
    [path] = checkpoint_root.glob("*/*")
    return path


def test_checkpoint_is_owner_only_and_is_deleted_on_success(log_path, checkpoint_root):
    assert [path.stat().st_mode & 0o777 for path in (log_path, log_path.parent, checkpoint_root)] == [
        0o600,
        0o700,
        0o700,
    ]
    with runtab.run("bot", checkpoint="job-42"):
        pass
    assert list(checkpoint_root.iterdir()) == []


def test_checkpoint_is_kept_when_a_signal_handler_exits_with_status_0(log_path):
    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
    try:
        with pytest.raises(SystemExit), runtab.run("bot", checkpoint="job-42"):
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert log_path.exists()
    with pytest.raises(SystemExit), runtab.run("bot", checkpoint="job-42"):
        sys.exit(0)
    assert not log_path.exists()


def test_attempt_that_is_interrupted_as_it_begins_releases_the_lock(log_path, get_next, monkeypatch):
    def raise_interrupt(step):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(resumption, "_wait_for_stop_removal", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            runtab.run("bot", checkpoint="job-42").__enter__()
    with run_unfinished_attempt():
        assert get_next() == 0


def test_any_name_stays_inside_the_directory(checkpoint_root):
    names = ["../escape", "a/b", "a_b", "x" * 1000, "日本\0", 42]
    for name in names:
        with run_unfinished_attempt(checkpoint=name):
            pass
    assert len(list(checkpoint_root.glob("*/calls.log"))) == len(names)


@pytest.mark.parametrize("name", [" ", True, object(), lambda: "job"])
def test_invalid_name_is_rejected(name):
    with pytest.raises((TypeError, ValueError), match="checkpoint must"):
        runtab.run("bot", checkpoint=name)


def test_agent_takes_its_checkpoint_from_its_arguments_and_covers_its_sub_agents(get_next):
    @runtab.agent(checkpoint="inner")
    def run_sub_agent():
        return get_next()

    @runtab.agent(checkpoint=lambda job_id, **_: f"job-{job_id}")
    def run_job(job_id, *, results):
        results.append(run_sub_agent())
        raise TimeoutError

    results = []
    for job_id in (1, 2, 1):
        with pytest.raises(TimeoutError):
            run_job(job_id, results=results)
    assert results == [0, 1, 0]


def test_checkpoint_in_use_is_refused_to_other_threads_and_processes(log_path):
    errors = []

    def begin_second_attempt():
        current_step.set(None)
        with pytest.raises(runtab.CheckpointError, match="'job-42' is in use") as caught, run_unfinished_attempt():
            pass
        errors.append(caught.value)

    with run_unfinished_attempt():
        thread = threading.Thread(target=begin_second_attempt)
        thread.start()
        thread.join()
        probe = subprocess.run([sys.executable, "-SIc", LOCK_PROBE, log_path], capture_output=True, text=True)
        assert "BlockingIOError" in probe.stderr
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-SIuc", LOCK_HOLDER, log_path], **pipes) as holder:
        holder.stdout.readline()
        begin_second_attempt()
        holder.kill()
    assert len(errors) == 2
    with run_unfinished_attempt():  # a killed process leaves no lock
        pass


def test_any_changed_or_missing_byte_is_refused(log_path):
    data = log_path.read_bytes()
    for offset in range(1, len(data), 7):
        for damaged_data in (data[:offset], data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]):
            log_path.write_bytes(damaged_data)
            with pytest.raises(runtab.CheckpointError, match=f"damaged.*delete {log_path.parent}"):
                runtab.run("bot", checkpoint="job-42").__enter__()
            assert log_path.read_bytes() == damaged_data


def test_interrupted_write_loses_only_its_own_record(log_path, get_next):
    earlier_data = log_path.read_bytes()
    with run_unfinished_attempt():
        assert [get_next() for _ in range(3)] == [0, 1, 2]
    log_path.write_bytes(earlier_data + log_path.read_bytes()[len(earlier_data) : -5])
    for _ in range(2):
        with run_unfinished_attempt():
            assert [get_next() for _ in range(3)] == [0, 1, 3]


def test_expired_checkpoint_is_not_replayed_and_is_deleted_by_any_run(log_path, get_next):
    expired_times = (time.time() - store.TTL_S - 60,) * 2
    os.utime(log_path, expired_times)
    with run_unfinished_attempt():
        assert get_next() == 2
    os.utime(log_path, expired_times)
    get_client().checkpoint_sweep_times.clear()
    with run_unfinished_attempt(checkpoint="other"):
        assert not log_path.parent.exists()


def test_unusable_directory_is_an_error_and_a_failed_write_is_a_warning(checkpoint_root, get_next, monkeypatch, caplog):
    def fail_to_commit(log):
        raise OSError("No space left on device")

    with run_unfinished_attempt():
        monkeypatch.setattr(store.LockedLog, "commit", fail_to_commit)
        assert [get_next(), get_next()] == [0, 1]
    assert caplog.text.count("cannot be written") == 1
    monkeypatch.setenv("RUNTAB_CHECKPOINT_DIR", str(next(checkpoint_root.glob("*/*"))))
    with pytest.raises(runtab.CheckpointError, match="RUNTAB_CHECKPOINT_DIR"), run_unfinished_attempt():
        pass


def test_scope_that_is_sent_to_a_child_process_has_no_checkpoint(caplog):
    with run_unfinished_attempt():
        assert pickle.loads(pickle.dumps(current_step.get().scope)).checkpoint is None
    assert "child processes" in caplog.text


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_budget_includes_what_the_child_processes_of_earlier_attempts_spent():
    pay = runtab.tool(lambda invoice: None, name="pay", cost_usd=1)
    with run_unfinished_attempt(budget_usd=10):
        pay("a")
        child = multiprocessing.get_context("fork").Process(target=pay, args=("b",))
        child.start()
        child.join()
    with run_unfinished_attempt(budget_usd=10) as run:
        assert run.remaining.usd == Decimal(8)
        pay("c")
    with run_unfinished_attempt(budget_usd=10) as run:
        assert run.remaining.usd == Decimal(7)
