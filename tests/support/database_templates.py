"""New databases that tests copy, because setting one up takes seconds.

Each template is built once by the real commands, and is shared by every test process until the schema changes.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

ROOT = Path(__file__).parents[2]
BIN = Path(os.environ.get("SERVER_VENV", sys.prefix)).absolute() / "bin"
SQLITE_FILE = "runtab.sqlite3"
POSTGRES_DUMP = "dump.sql"


def copy_sqlite_template(database_path, *, has_key=False):
    """Create the SQLite database at `database_path`. With `has_key`, return its admin key."""
    template = _get_template("sqlite", has_key)
    database_path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(template / SQLITE_FILE, database_path)
    return (template / "output").read_text().strip()


def restore_postgres_template(database_url, *, has_key=False):
    """Fill the empty database at `database_url`. With `has_key`, return its admin key."""
    template = _get_template("postgres", has_key)
    options = ["--quiet", "--no-psqlrc", "--single-transaction", "--set=ON_ERROR_STOP=1"]
    subprocess.run(["psql", *options, "-f", template / POSTGRES_DUMP, database_url], check=True, stdout=subprocess.PIPE)
    return (template / "output").read_text().strip()


def _get_template(vendor, has_key):
    inputs = [ROOT / "constraints.txt", *sorted(ROOT.glob("tracker/*/migrations/0*.py"))]
    inputs += sorted(ROOT.glob("tracker/*/models.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    template = ROOT / ".pytest_cache/templates" / digest / f"{vendor}-{'key' if has_key else 'empty'}"
    template.mkdir(parents=True, exist_ok=True)
    with open(template / "lock", "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not (template / "output").exists():
            build_template = _build_sqlite_template if vendor == "sqlite" else _build_postgres_template
            (template / "output").write_text(build_template(template, has_key))
    return template


def _build_sqlite_template(template, has_key):
    with tempfile.TemporaryDirectory() as data_directory:
        database_path = Path(data_directory, SQLITE_FILE)
        if has_key:
            copy_sqlite_template(database_path)
        output = _set_up_database(has_key, RUNTAB_DATA_DIR=data_directory)
        shutil.copy(database_path, template)
    return output


def _build_postgres_template(template, has_key):
    from tests.support.services import Postgres

    with tempfile.TemporaryDirectory() as data_directory, closing(Postgres()) as server:
        database_url = server.create_database()
        if has_key:
            restore_postgres_template(database_url)
        output = _set_up_database(has_key, RUNTAB_DATA_DIR=data_directory, RUNTAB_DATABASE_URL=database_url)
        subprocess.run([server.bin / "pg_dump", "-f", template / POSTGRES_DUMP, database_url], check=True)
    return output


def _set_up_database(has_key, **settings):
    """Run the command that completes a template, and return its output."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RUNTAB_", "DJANGO_"))}
    arguments = ["create-key", "--scope", "admin"] if has_key else ["migrate", "--verbosity", "0"]
    return subprocess.check_output([BIN / "runtab", *arguments], env=env | settings, text=True)
