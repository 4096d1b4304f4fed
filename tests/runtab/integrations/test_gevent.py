import re
import signal
import textwrap
from pathlib import Path

import gevent.pool
import pytest

import runtab

INIT = "import runtab; runtab.init()\n"
PATCH = "from gevent import monkey; monkey.patch_all()\n"
HELPERS = """
import os, signal, time, gevent, gevent.pool

def call_model(name):
    with runtab.model_call(name, max_cost_usd=1):
        time.sleep(0.01)
"""


def get_run_id(_):
    gevent.sleep(0)
    run = runtab.current_run()
    return run and run.id


def get_step_names(fake_tracker):
    return sorted(step["name"] for step in fake_tracker.get_ended_steps())


def test_greenlets_belong_to_the_run_that_spawned_them():
    pool = gevent.pool.Pool(2)
    with runtab.run("bot") as run:
        assert pool.map(get_run_id, range(3)) == [run.id] * 3
        late_greenlet = gevent.spawn(get_run_id, None)
    assert late_greenlet.get() == run.id
    assert pool.map(get_run_id, range(3)) == [None] * 3


def test_no_module_binds_sleep_on_import():
    """A later `patch_all` does not replace such a reference, and the original function blocks every greenlet."""
    paths = Path(runtab.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if re.search(r"from time import .*\bsleep\b", path.read_text())] == []


def test_patch_all_after_init_loses_no_step_and_keeps_https_working(unattached_fake_tracker):
    script = f"{INIT}run = runtab.run('open').__enter__()\nwith runtab.run('early'): pass\n{PATCH}{HELPERS}"
    script += textwrap.dedent("""
        import urllib3.util
        urllib3.util.create_urllib3_context()
        gevent.pool.Pool(2).map(call_model, "abc")
        run.__exit__(None, None, None)
        assert runtab.flush(60) == 0
    """)
    result = unattached_fake_tracker.run_script(script)
    assert result.stderr == ""
    assert get_step_names(unattached_fake_tracker) == ["a", "b", "c", "early", "open"]
    assert len({step["trace_id"] for step in unattached_fake_tracker.get_ended_steps()}) == 1


def test_forked_child_does_not_send_the_steps_of_its_patched_parent(unattached_fake_tracker):
    script = f"{PATCH}{INIT}{HELPERS}" + textwrap.dedent("""
        call_model("queued")
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            call_model("child")
            time.sleep(0.5)
    """)
    result = unattached_fake_tracker.run_script(script)
    assert result.stderr == ""
    assert get_step_names(unattached_fake_tracker) == ["child", "queued"]


@pytest.mark.parametrize("prelude", [INIT + PATCH, PATCH + INIT])
def test_sigterm_during_a_cooperative_wait_delivers_steps(unattached_fake_tracker, prelude):
    script = f"{prelude}{HELPERS}" + textwrap.dedent("""
        with runtab.run("bot"):
            gevent.get_hub().loop.run_callback(os.kill, os.getpid(), signal.SIGTERM)
        time.sleep(60)
    """)
    result = unattached_fake_tracker.run_script(script)
    assert result.returncode == -signal.SIGTERM
    assert result.stderr == ""
    assert get_step_names(unattached_fake_tracker) == ["bot"]
