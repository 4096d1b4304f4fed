import signal
import sys
import textwrap

import pytest

PRELUDE = """
import multiprocessing, os, signal, sys, time
import runtab

runtab.init()

def record_run(name):
    with runtab.run(name):
        pass
"""


def run_script(fake_tracker, script):
    return fake_tracker.run_script(PRELUDE + textwrap.dedent(script))


def get_step_names(fake_tracker):
    return sorted(step["name"] for step in fake_tracker.get_ended_steps())


def test_steps_are_delivered_once_across_a_fork(unattached_fake_tracker):
    result = run_script(
        unattached_fake_tracker,
        """
        record_run("sent")
        runtab.flush()
        record_run("queued")
        for name, exit_process in (("exit", sys.exit), ("_exit", os._exit)):
            if not os.fork():
                record_run(name)
                exit_process(0)
            os.wait()
        record_run("parent")
        """,
    )
    assert result.stderr == ""
    assert get_step_names(unattached_fake_tracker) == ["_exit", "exit", "parent", "queued", "sent"]
    assert len({step["id"] for step in unattached_fake_tracker.get_ended_steps()}) == 5


def test_fork_warning_is_kept_when_the_host_has_its_own_threads(unattached_fake_tracker):
    result = run_script(
        unattached_fake_tracker,
        """
        import threading

        threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        if not os.fork():
            os._exit(0)
        os.wait()
        """,
    )
    assert "is multi-threaded" in result.stderr


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_pool_workers_deliver_their_steps_before_termination(unattached_fake_tracker, tmp_path, method):
    main = f"""
        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                pool.map(record_run, "abcd")
    """
    (script := tmp_path / "pool.py").write_text(PRELUDE + textwrap.dedent(main))
    result = unattached_fake_tracker.run_script(
        f"import os, sys; os.execv(sys.executable, [sys.executable, {str(script)!r}])"
    )
    assert result.stderr == ""
    assert get_step_names(unattached_fake_tracker) == list("abcd")


def test_sigterm_delivers_steps_and_terminates(unattached_fake_tracker):
    result = run_script(
        unattached_fake_tracker, "record_run('bot'); os.kill(os.getpid(), signal.SIGTERM); time.sleep(100)"
    )
    assert result.returncode == -signal.SIGTERM
    assert result.stderr == ""
    assert get_step_names(unattached_fake_tracker) == ["bot"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the wait is left as it is")
def test_sigterm_terminates_a_process_waiting_for_a_multiprocessing_lock(unattached_fake_tracker):
    result = run_script(
        unattached_fake_tracker,
        """
        import threading

        record_run("bot")
        signal.alarm(20)
        lock = multiprocessing.get_context("fork").Lock()
        with lock:
            # A signal sent to another thread always misses the wait, as can happen in a pool's worker.
            threading.Timer(0.2, signal.raise_signal, [signal.SIGTERM]).start()
            with lock:
                print("entered twice", flush=True)
        """,
    )
    assert result.returncode == -signal.SIGTERM
    assert result.stdout == ""
    assert result.stderr == ""
    assert get_step_names(unattached_fake_tracker) == ["bot"]


def test_sigterm_just_after_fork_terminates_the_child(unattached_fake_tracker):
    result = run_script(
        unattached_fake_tracker,
        """
        for _ in range(10):
            if not (child := os.fork()):
                time.sleep(5)
                os._exit(0)
            os.kill(child, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGTERM
        """,
    )
    assert result.returncode == 0
    assert result.stderr == ""


def test_host_sigterm_handler_takes_precedence(unattached_fake_tracker):
    result = run_script(
        unattached_fake_tracker,
        """
        def drain_gracefully(number, frame):
            previous_handler(number, frame)
            record_run("draining")

        previous_handler = signal.signal(signal.SIGTERM, drain_gracefully)
        runtab.init(capture_content=False)
        signal.raise_signal(signal.SIGTERM)
        """,
    )
    assert result.returncode == 0
    assert get_step_names(unattached_fake_tracker) == ["draining"]


def test_step_recorded_in_a_later_atexit_hook_is_delivered(unattached_fake_tracker):
    result = unattached_fake_tracker.run_script(
        f"import atexit; atexit.register(lambda: record_run('late'))\n{PRELUDE}"
    )
    assert result.stderr == ""
    assert get_step_names(unattached_fake_tracker) == ["late"]


def test_steps_are_spooled_at_exit_when_the_tracker_hangs(unattached_fake_tracker):
    unattached_fake_tracker.routes["/steps"] = unattached_fake_tracker.hang
    result = run_script(unattached_fake_tracker, "record_run('a'); record_run('b'); print(runtab.flush(0.3))")
    assert result.returncode == 0
    assert result.stdout == "2\n"
    assert "left 2 step(s) unsent" in result.stderr
    unattached_fake_tracker.routes["/steps"] = unattached_fake_tracker.accept
    assert run_script(unattached_fake_tracker, "").stderr == ""
    assert get_step_names(unattached_fake_tracker) == ["a", "b"]


@pytest.mark.parametrize("status", [200, 503])
def test_background_threads_import_no_modules(unattached_fake_tracker, status):
    if status != 200:
        unattached_fake_tracker.routes["/steps"] = lambda request: (status, {})
    result = unattached_fake_tracker.run_script(
        f"""
import sys, threading

def print_background_import(event, arguments):
    if event == "import" and threading.current_thread() is not threading.main_thread():
        print(arguments[0])

sys.addaudithook(print_background_import)
{PRELUDE}
with runtab.run("bot"):
    runtab.tool(lambda rows: rows, name="echo")([[[], "jo@example.com"]] * 200)
    with runtab.model_call("gpt-4o"):
        pass
runtab.flush(0.3)
runtab.flush(0.3)
"""
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout == "", result.stderr
