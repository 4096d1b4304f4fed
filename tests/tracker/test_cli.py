import os
import sys
from importlib.metadata import version
from unittest.mock import patch

import pytest

from tests.support.settings import load_settings
from tracker import cli, config
from tracker.server.startup import prepare_server


@pytest.fixture
def run_cli(monkeypatch):
    """Run `runtab` in this process, up to the point at which it would start Django's command."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["runtab", *arguments])
        cli.main()

    with (
        patch.dict(os.environ),
        patch("os.umask"),
        patch("tracker.common.child_process.tune_garbage_collector"),
        patch("django.core.management.execute_from_command_line"),
    ):
        yield run


@pytest.mark.parametrize("command", ["reset-password", "login-link", "backup"])
def test_command_in_a_wrong_data_directory_creates_nothing(run_cli, monkeypatch, tmp_path, command):
    monkeypatch.setenv("RUNTAB_DATA_DIR", str(tmp_path / "typo"))
    with pytest.raises(SystemExit, match=r"no install in .*typo"):
        run_cli(command)
    assert not list(tmp_path.iterdir())


def test_commands_use_the_url_of_the_last_start(run_cli, project, settings, monkeypatch, tmp_path):
    monkeypatch.setenv("RUNTAB_DATA_DIR", str(tmp_path))
    (tmp_path / config.SQLITE_FILE_NAME).touch()
    settings.PUBLIC_URL = "http://127.0.0.1:9000"
    prepare_server()

    run_cli("reset-password")
    assert load_settings(monkeypatch)["PUBLIC_URL"] == "http://127.0.0.1:9000"
    os.environ["RUNTAB_PUBLIC_URL"] = "https://runtab.example.com"
    run_cli("reset-password")
    assert load_settings(monkeypatch)["PUBLIC_URL"] == "https://runtab.example.com"


@pytest.mark.parametrize("command", ["serve", "verify", "migrate"])
def test_version_option_of_any_command_prints_runtabs_version(run_cli, capsys, command):
    run_cli(command, "--version")
    assert capsys.readouterr().out == f"runtab {version('runtab')}\n"
