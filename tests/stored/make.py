"""Stores this release's data formats, for later releases to test against: `python -m tests.stored.make`.

Run it once for each release, when the schema is final. The files of earlier releases never change.

    VERSION.sqlite3.gz       a small database
    VERSION.json             that database's API key, usage reports and row counts
    VERSION.export.jsonl.gz  an export of that database
    VERSION.spool.zip        a spool, with the URL and key for which the SDK wrote it
    VERSION.docs.md          the Python blocks of the README and the docs
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.docs import collect_python_blocks
from tests.support.receivers import HttpReceiver
from tests.support.services import find_free_port
from tracker.server.process_entrypoints import call_with_django

STEM = Path(__file__).with_name(version("runtab"))
REPORT_PATHS = [f"/api/v1/usage?group_by={by}" for by in ("agent", "model", "tool", "user", "day")]


def store_database_and_export(directory):
    # These modules need Django to be set up.
    from tests.support.install import get_all_rows, populate_project
    from tracker.accounts.models import Project
    from tracker.operations.backup import create_backup, write_export
    from tracker.server.startup import migrate_database

    migrate_database()
    with HttpReceiver() as receiver:
        api = populate_project(Project.objects.get(), receiver.url)
    expected = {
        "key": api.key,
        "reports": {path: api.client.get(path).json() for path in REPORT_PATHS},
        "rows": {table: len(rows) for table, rows in get_all_rows().items() if rows},
    }
    database = create_backup(directory, lambda *_: None).read_bytes()
    Path(f"{STEM}.sqlite3.gz").write_bytes(gzip.compress(database, mtime=0))
    Path(f"{STEM}.json").write_text(f"{json.dumps(expected, indent=1)}\n")
    write_export(Path(f"{STEM}.export.jsonl.gz"), lambda *_: None)


def store_spool(directory):
    connection = {"url": f"http://127.0.0.1:{find_free_port()}", "api_key": "rt_stored"}
    env = os.environ | {
        "RUNTAB_URL": connection["url"],
        "RUNTAB_API_KEY": connection["api_key"],
        "RUNTAB_SPOOL_DIR": str(directory),
        "RUNTAB_ON_OUTAGE": "continue",
    }
    for mode in ("drops", "steps"):  # in this order, because a full spool strips the content of its files
        subprocess.run([sys.executable, STEM.with_name("record_spool.py"), mode], env=env, check=True)
    (directory / "connection.json").write_text(json.dumps(connection))
    shutil.make_archive(f"{STEM}.spool", "zip", directory)


def main():
    if Path(f"{STEM}.json").exists():
        sys.exit(f"The files of release {STEM.name} already exist, and must not change.")
    for name in [name for name in os.environ if name.startswith("RUNTAB_")]:
        del os.environ[name]
    with TemporaryDirectory() as directory:
        os.environ["RUNTAB_DATA_DIR"] = directory
        call_with_django(f"{__name__}:store_database_and_export", directory=Path(directory))
        store_spool(Path(directory, "spool"))
    Path(f"{STEM}.docs.md").write_text(collect_python_blocks())


if __name__ == "__main__":
    main()
