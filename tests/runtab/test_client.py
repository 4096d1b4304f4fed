import subprocess
import sys
from contextlib import closing

import pytest

import runtab
from runtab.client import get_client
from runtab.config import normalize_url
from runtab.internal_errors import suppress_internal_errors
from tests.support.sdk import KEY, FakeTracker


def record_run(name):
    with runtab.run(name):
        pass


def test_import_and_use_without_init_load_nothing_heavy(unattached_fake_tracker):
    result = unattached_fake_tracker.run_script("""
        import signal, sys, threading
        import runtab
        assert [name for name in sys.modules if name.startswith("runtab")] == ["runtab"]
        assert runtab.agent(runtab.tool(lambda: 7, name="seven"))() == 7 and runtab.flush() == 0
        assert not {"pydantic", "genai_prices", "urllib3", "asyncio"} & set(sys.modules)
        assert threading.active_count() == 1 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    """)
    assert result.returncode == 0
    assert result.stderr == ""
    assert unattached_fake_tracker.requests == []


def test_public_names_are_importable():
    assert [getattr(runtab, name) for name in runtab.__all__]
    assert set(runtab.__all__) <= set(dir(runtab))
    assert not hasattr(runtab, "nothing")


def test_api_key_alone_selects_the_default_url(monkeypatch):
    configs = []
    monkeypatch.setattr(get_client(), "configure", configs.append)
    runtab.init(api_key=' "rt_x"\n')
    runtab.init()
    monkeypatch.undo()
    assert [config.url for config in configs] == ["http://127.0.0.1:8740", ""]
    assert [config.api_key for config in configs] == ["rt_x", ""]


@pytest.mark.parametrize(
    "raw_url", ["Tracker:8740/base/", "HTTP://tracker:8740/base/api/v1", "http://u:p@tracker:8740/base"]
)
def test_url_is_normalized(raw_url):
    assert normalize_url(raw_url) == "http://tracker:8740/base"


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://127.0.0.1:port", "http://", "http://[::1", "a b"])
def test_invalid_url_logs_one_warning_and_attaches_no_tracker(caplog, url):
    runtab.init(url, KEY)
    record_run("bot")
    assert runtab.flush() == 0
    assert get_client().config.url == ""
    [line] = caplog.messages
    assert "cannot use RUNTAB_URL" in line


@pytest.mark.parametrize(
    "options",
    [{"capture_content": "false"}, {"hold_output_tokens": 0}, {"url": 8740}, {"disabled_integrations": ["threads"]}],
)
def test_invalid_init_argument_is_named_in_the_error(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        runtab.init(**options)


def test_steps_go_to_the_tracker_attached_when_they_ended(fake_tracker):
    with closing(FakeTracker(fake_tracker.spool_directory)) as other:
        record_run("early")
        other.init()
        record_run("late")
        assert [step["name"] for step in other.get_steps()] == ["late"]
        assert [step["name"] for step in fake_tracker.get_ended_steps()] == ["early"]


def test_default_agent_is_the_script_or_package_name(tmp_path):
    (tmp_path / "crawler").mkdir()
    for path in ("nightly.py", "crawler/__main__.py"):
        (tmp_path / path).write_text("from runtab.config import get_default_agent; print(get_default_agent())")
    names = [
        subprocess.check_output([sys.executable, *arguments], cwd=tmp_path)
        for arguments in (["nightly.py"], ["-m", "crawler"])
    ]
    assert names == [b"nightly\n", b"crawler\n"]


def test_internal_error_is_logged_once_and_budget_exceeded_propagates(internal_errors):
    for _ in range(3):
        with suppress_internal_errors:
            raise KeyError("ours")
    assert "KeyError: 'ours'" in internal_errors.pop()
    for error in (runtab.BudgetExceeded, KeyboardInterrupt):
        with pytest.raises(error), suppress_internal_errors:
            raise error
