"""The database, the export and the spool of every release must open without loss. make.py describes the files."""

import gzip
import hashlib
import json
import shutil
import subprocess
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.accounts import PASSWORD
from tests.support.database_templates import SQLITE_FILE, copy_sqlite_template, restore_postgres_template
from tests.support.install import SPECIAL_CHARACTER_TEXT
from tests.support.tracker import Tracker

STORED_DIRECTORY = Path(__file__).parent
RELEASES = sorted({version("runtab"), *(file.stem for file in STORED_DIRECTORY.glob("*.json"))})

pytestmark = pytest.mark.parametrize("release", RELEASES)


def select_stored_fields(actual, stored):
    """Return `actual` without the fields that later releases have added to `stored`."""
    if isinstance(stored, dict):
        return {key: select_stored_fields(actual[key], value) for key, value in stored.items()}
    if isinstance(stored, list):
        return [select_stored_fields(*pair) for pair in zip(actual, stored, strict=True)]
    return actual


def select_source_tables(row_counts):
    """Omit the tables that a migration rebuilds from the steps. `verify` and the reports check their content."""
    return {table: count for table, count in row_counts.items() if table not in ("usage_rollup", "usage_usagedelta")}


def run_script(install, name, argument=None):
    """Run a script of this directory with the settings of `install`, and return the JSON that it prints."""
    result = subprocess.run(
        [sys.executable, "-m", f"tests.stored.{name}"],
        input=json.dumps(argument),
        env={**install.env, "DJANGO_SETTINGS_MODULE": "tracker.settings"},
        cwd=STORED_DIRECTORY.parents[1],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_install_matches_release(install, release, new_schema):
    expected = json.loads((STORED_DIRECTORY / f"{release}.json").read_text())
    with gzip.open(STORED_DIRECTORY / f"{release}.export.jsonl.gz") as export:
        migrations = json.loads(export.readline())["migrations"]
    install.verify()  # this migrates the database first

    actual = run_script(install, "read_install", {**expected, "password": PASSWORD, "migrations": migrations})
    assert actual["schema"] == new_schema
    assert select_stored_fields(actual["reports"], expected["reports"]) == expected["reports"]
    assert select_source_tables(actual["rows"]) == select_source_tables(expected["rows"])
    assert [step["input"] for step in actual["steps"]].count(SPECIAL_CHARACTER_TEXT) == 2
    assert actual["login_status"] == 302


def get_spool_subdirectory_name(url, api_key):
    """Return the name under which every release finds the spool of a tracker and key."""
    return hashlib.sha256(ascii((url, api_key)).encode()).hexdigest()[:32]


def test_stored_database_is_migrated_without_loss(release, tmp_path):
    install = Tracker(tmp_path)
    copy_sqlite_template(tmp_path / "data" / SQLITE_FILE)
    new_schema = run_script(install, "describe_schema")
    database = gzip.decompress((STORED_DIRECTORY / f"{release}.sqlite3.gz").read_bytes())
    (tmp_path / "data" / SQLITE_FILE).write_bytes(database)
    assert_install_matches_release(install, release, new_schema)


@pytest.mark.parametrize("vendor", ["sqlite", "postgresql"])
def test_stored_export_is_imported_without_loss(release, vendor, request, tmp_path):
    database_url = request.getfixturevalue("postgres").create_database() if vendor == "postgresql" else ""
    install = Tracker(tmp_path, database_url)
    if database_url:
        restore_postgres_template(database_url)
    else:
        copy_sqlite_template(tmp_path / "data" / SQLITE_FILE)
    new_schema = run_script(install, "describe_schema")
    install.run_command("import", STORED_DIRECTORY / f"{release}.export.jsonl.gz")
    assert_install_matches_release(install, release, new_schema)


def test_stored_spool_is_delivered_without_loss(release, tracker, tmp_path):
    shutil.unpack_archive(STORED_DIRECTORY / f"{release}.spool.zip", tmp_path / "stored")
    connection = json.loads((tmp_path / "stored/connection.json").read_text())
    spool = Path(tracker.agent_env["RUNTAB_SPOOL_DIR"], get_spool_subdirectory_name(tracker.url, tracker.key))
    shutil.copytree(tmp_path / "stored" / get_spool_subdirectory_name(**connection), spool)
    lines = [json.loads(line) for file in sorted(spool.glob("*.jsonl")) for line in file.read_bytes().splitlines()]
    expected_steps = {step["id"]: step for step in lines}  # a finished step replaces its running version
    [drop_report] = [json.loads(file.read_bytes())["drops"] for file in spool.glob("*.drops")]

    program = "import runtab; runtab.init(); assert runtab.flush(60) == 0"
    subprocess.run([sys.executable, "-c", program], env=tracker.agent_env, check=True)

    assert Counter(step["status"] for step in expected_steps.values()) == {"ok": 4, "running": 1}
    assert sum("input" in step for step in expected_steps.values()) == 2
    for step_id, expected_step in expected_steps.items():
        step = tracker.get(f"/runs/{expected_step['trace_id']}/steps/{step_id}")
        names = ("parent_id", "kind", "name", "status", "agent", "input", "output")
        assert {name: step[name] for name in names} == {name: expected_step.get(name) for name in names}
    assert tracker.get("/usage")["totals"]["cost_usd"] == "0.0455"
    drops = [{name: drop[name] for name in ("what", "reason", "count")} for drop in tracker.get("/drops")["results"]]
    assert sorted(drops, key=str) == sorted(drop_report["counts"], key=str) != []
    assert not [*spool.glob("*.jsonl"), *spool.glob("*.drops")]
    tracker.verify()
