"""The entry points of the tracker's processes.

A module that uses models can be imported only after `django.setup()`, so each entry point names its main function by
a dotted path. The supervisor imports this module, and never loads Django.
"""

import os
import pkgutil
import sys
from multiprocessing.connection import Connection
from typing import Any

from tracker.common.child_process import exit_with_parent, tune_garbage_collector

SETTINGS_MODULE = "tracker.settings"
GIL_SWITCH_INTERVAL_S = 0.0005


def call_with_django(function_path: str, **kwargs: Any) -> Any:
    """Set up Django, then import the function at `function_path` and call it with `kwargs`."""
    _set_up_django()
    return pkgutil.resolve_name(function_path)(**kwargs)


def load_web_worker() -> Any:
    """Set up a Granian worker process, and return its RSGI application."""
    exit_with_parent()
    application = call_with_django("tracker.server.web.create_rsgi_application")
    # By default, the thread that holds the write lock would wait 5 ms for the GIL after every statement.
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_S)
    tune_garbage_collector()
    return application


def set_up_job_process() -> None:
    """Prepare a process to run jobs, in the embedded worker or under Celery."""
    _set_up_django()
    tune_garbage_collector()


def run_preparation(prepare_path: str, supervisor: Connection, is_embedded_worker: bool) -> None:
    """Call the function at `prepare_path`, and notify `supervisor`. The worker then need not load Django again."""
    call_with_django(prepare_path)
    with supervisor:
        supervisor.send(None)
    if is_embedded_worker:
        run_embedded_worker()


def run_embedded_worker() -> None:
    exit_with_parent()
    set_up_job_process()
    pkgutil.resolve_name("tracker.jobs.embedded_worker.run_worker")()


def _set_up_django() -> None:
    tune_garbage_collector()  # importing creates many objects, and little garbage
    import django

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", SETTINGS_MODULE)
    django.setup()
