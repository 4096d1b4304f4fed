"""Fixtures for every test.

The suite runs twice. The first pass uses SQLite, and runs every test that is not marked `postgres`. The second pass,
with TEST_DATABASE=postgres, runs the tests that use Django's database without a browser, and the tests marked
`cluster`. In that pass the `tracker` fixture also has Redis and Celery.
"""

import gc
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from django.conf import settings
from django.db import connection
from hypothesis import settings as hypothesis_settings
from playwright.sync_api import expect

from tests.support.api import Api
from tests.support.database_flush import speed_up_flush
from tests.support.database_templates import copy_sqlite_template, restore_postgres_template
from tests.support.receivers import HttpReceiver
from tests.support.services import MissingProgramError, Postgres, Redis
from tests.support.skips import pytest_addoption, pytest_runtest_makereport  # noqa: F401
from tests.support.templates import fail_on_undefined_template_variables
from tests.support.tracker import Tracker
from tracker.accounts.models import DEFAULT_PROJECT, Project, new_version
from tracker.common.child_process import tune_garbage_collector

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
hypothesis_settings.load_profile("seeded")

expect.set_options(timeout=30_000)

CHROMIUM_PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser")  # the first uses the least CPU time
CHROMIUM_ARGUMENTS = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1"]

collect_ignore = ["heavy"]  # has its own environment


def pytest_collection():
    gc.disable()  # importing the client libraries creates millions of objects, and none is garbage


def pytest_collection_finish():
    tune_garbage_collector()
    gc.enable()


def pytest_collection_modifyitems(config, items):
    if settings.ON_POSTGRES:
        items[:] = filter(_runs_on_postgres, items)
    else:
        items[:] = [item for item in items if not item.get_closest_marker("postgres")]


def _runs_on_postgres(item):
    fixtures = set(item.fixturenames)
    uses_database = fixtures & {"db", "transactional_db"} or item.get_closest_marker("django_db")
    return item.get_closest_marker("cluster") or (uses_database and "chromium" not in fixtures)


def _start_or_skip(service):
    """Start `service` as a context manager, or skip the test if its program is not installed."""
    try:
        return closing(service())
    except MissingProgramError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def postgres():
    with _start_or_skip(Postgres) as server:
        yield server


@pytest.fixture
def redis():
    with _start_or_skip(Redis) as server:
        yield server


@pytest.fixture(scope="session")
def django_db_modify_db_settings(request):
    """Create the test database from a template."""
    database = settings.DATABASES["default"]
    if settings.ON_POSTGRES:
        server = request.getfixturevalue("postgres")
        database_url = server.create_database()
        restore_postgres_template(database_url)
        database["PORT"] = server.port
        database["TEST"]["NAME"] = database_url.rpartition("/")[2]
    else:
        copy_sqlite_template(database["TEST"]["NAME"])
    with speed_up_flush():
        yield


@pytest.fixture(scope="session")
def django_db_keepdb():
    return True  # or Django would replace the copy of the template


@pytest.fixture(autouse=True)
def strict_templates():
    with fail_on_undefined_template_variables():
        yield


@pytest.fixture
def project(db):
    # A new policy version invalidates whatever earlier tests have cached.
    return Project.objects.update_or_create(name=DEFAULT_PROJECT, defaults={"policy_version": new_version()})[0]


@pytest.fixture
def api(project):
    return Api(project)


@pytest.fixture
def start_thread():
    """A function that calls `function(*args)` in a thread with its own database connection, and returns a future."""

    def call_and_disconnect(function, *args):
        try:
            return function(*args)
        finally:
            connection.close()

    with ThreadPoolExecutor(5) as executor:
        yield lambda function, *args: executor.submit(call_and_disconnect, function, *args)


@pytest.fixture
def receiver(settings):
    settings.WEBHOOK_ALLOW_HOSTS = ["127.0.0.1"]
    with HttpReceiver() as http_receiver:
        yield http_receiver


@pytest.fixture
def new_tracker(request, tmp_path):
    """A factory of unstarted trackers: embedded in the first pass, and with PostgreSQL and Celery in the second."""

    def make_tracker(name="tracker", **options):
        if settings.ON_POSTGRES:
            options.setdefault("database_url", request.getfixturevalue("postgres").create_database())
            options.setdefault("redis_url", request.getfixturevalue("redis").url)
        return Tracker(tmp_path / name, **options)

    return make_tracker


@pytest.fixture
def tracker(new_tracker):
    with new_tracker() as running_tracker:
        yield running_tracker


@pytest.fixture
def chromium():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, CHROMIUM_PROGRAMS)), None)
    if not program:
        pytest.skip("Chromium is not installed: apt-get install chromium-headless-shell")
    # Not shared between tests, because no other event loop can run while Playwright's does.
    with sync_playwright() as playwright, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
        with closing(playwright.chromium.launch(executable_path=program, args=CHROMIUM_ARGUMENTS)) as browser:
            yield browser
