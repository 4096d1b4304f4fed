"""The tracker's settings with a test database: a SQLite file, or PostgreSQL."""

import atexit
import os
import shutil
import tempfile

for name in [name for name in os.environ if name.startswith(("RUNTAB_", "OTEL_"))]:
    del os.environ[name]
os.environ["RUNTAB_DATA_DIR"] = tempfile.mkdtemp(prefix="runtab-test-")
atexit.register(shutil.rmtree, os.environ["RUNTAB_DATA_DIR"], ignore_errors=True)

from tracker.settings import *  # noqa: E402, F403
from tracker.settings import DATA_DIR, DATABASES  # noqa: E402

ON_POSTGRES = os.environ.get("TEST_DATABASE") == "postgres"
if ON_POSTGRES:  # conftest.py starts the server, and fills in its port
    DATABASES["default"] = {
        "ENGINE": "tracker.db.postgres_backend",
        "NAME": "postgres",
        "USER": "runtab",
        "HOST": "127.0.0.1",
        "CONN_MAX_AGE": None,
    }
else:
    DATABASES["default"]["TEST"] = {"NAME": DATA_DIR / "test.sqlite3"}

PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
WHITENOISE_AUTOREFRESH = True  # or every test client would scan the static files
