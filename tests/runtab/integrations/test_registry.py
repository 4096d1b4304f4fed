from concurrent.futures import ThreadPoolExecutor

import runtab
from runtab.client import get_client
from runtab.config import INTEGRATION_PATHS


def test_init_enables_every_integration_under_its_own_name(fake_tracker):
    names = {key: integration.name for key, integration in get_client().integrations.items()}
    assert names == {name: name for name in INTEGRATION_PATHS}


def test_disabled_integrations_patch_nothing(unattached_fake_tracker):
    result = unattached_fake_tracker.run_script("""
        import atexit, gc, os, signal, sys, threading, weakref
        from concurrent.futures import ThreadPoolExecutor
        import runtab
        from runtab.config import INTEGRATION_PATHS

        def get_patch_targets():
            functions = [os._exit, threading.Thread.start, ThreadPoolExecutor.submit, signal.getsignal(signal.SIGTERM)]
            return [*functions, *sys.meta_path, *gc.callbacks]

        original_targets = get_patch_targets()
        runtab.init(disabled_integrations=list(INTEGRATION_PATHS))
        with runtab.run("bot", flush=True):
            pass
        assert get_patch_targets() == original_targets
        assert not [name for name in sys.modules if name.startswith("runtab.integrations")]
    """)
    assert result.stderr == ""
    assert [step["name"] for step in unattached_fake_tracker.get_ended_steps()] == ["bot"]


def test_later_init_disables_and_enables_an_installed_integration():
    def is_run_propagated():
        with ThreadPoolExecutor(1) as pool, runtab.run("bot"):
            return pool.submit(runtab.current_run).result() is not None

    assert is_run_propagated()
    runtab.init(disabled_integrations=["threading"])
    assert not is_run_propagated()
    runtab.init()
    assert is_run_propagated()
