"""Evaluates the tracker's settings under other environment variables."""

import runpy

from tracker import settings


def load_settings(monkeypatch, **env):
    for name, value in env.items():
        monkeypatch.setenv(name, str(value))
    return runpy.run_path(settings.__file__)
