"""Export and import, in process. test_database_transfer.py covers moving an install to the other database."""

import gzip
import json
import signal
from pathlib import Path

import pytest
from django.apps import apps
from django.core.management import CommandError, call_command
from django.db import connection, migrations, models
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

from tests.support.install import get_all_rows, populate_project
from tests.support.steps import make_model_step
from tracker.accounts.models import Member
from tracker.ledger.verify import find_mismatches
from tracker.operations.transfer import format
from tracker.operations.transfer.exporter import generate_export

OLDEST_EXPORT = Path(__file__).parents[2] / "stored" / "0.1.0.export.jsonl.gz"

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.slow]


@pytest.fixture(autouse=True)
def _restore_signal_handler():
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def api(project, receiver):
    return populate_project(project, receiver.url)


def export_to_bytes():
    return b"".join(generate_export(lambda *_: None))


def get_constraints():
    with connection.cursor() as cursor:
        return {
            table: connection.introspection.get_constraints(cursor, table) for table in format.get_exported_models()
        }


def test_export_excludes_only_internal_and_session_tables():
    excluded_models = set(apps.get_models()) - set(format.get_exported_models().values())
    assert {model._meta.label for model in excluded_models if model._meta.app_label != "axes"} == {
        "auth.Group",
        "auth.Permission",
        "contenttypes.ContentType",
        "sessions.Session",
        "submissions.Submission",  # like a session, it belongs to a browser
    }


def test_import_restores_every_row_from_reformatted_files(api, tmp_path):
    rows = get_all_rows()
    constraints = get_constraints()
    original = export_to_bytes()
    call_command("export", tmp_path / "written.jsonl.gz")
    reformatted = "".join(f"{json.dumps(json.loads(line), sort_keys=True)}\n" for line in original.splitlines())
    for name, data in {
        "windows.jsonl": b"\xef\xbb\xbf" + original.replace(b"\n", b"\r\n"),
        "blank lines.jsonl": b"\n" + original.replace(b"\n", b"\n \n"),
        "no last newline.jsonl": original.rstrip(),
        "reformatted.jsonl": reformatted.encode(),
    }.items():
        (tmp_path / name).write_bytes(data)

    for file in sorted(tmp_path.iterdir()):
        api.send(make_model_step())
        assert call_command("import", file, "--replace") == f"Imported {sum(map(len, rows.values()))} rows."
        assert get_all_rows() == rows, file.name
    assert get_constraints() == constraints
    assert list(find_mismatches()) == []


def test_invalid_file_is_rejected_with_its_reason_and_changes_nothing(api, tmp_path):
    original = export_to_bytes()
    lines = original.splitlines(keepends=True)
    steps_index = next(index for index, line in enumerate(lines) if b'"table":"runs_step"' in line)
    member_index = next(index for index, line in enumerate(lines) if b'"table":"accounts_member"' in line) + 1
    api.send(make_model_step())
    rows = get_all_rows()
    constraints = get_constraints()

    def replace_line(index, line):
        return b"".join([*lines[:index], line, *lines[index + 1 :]])

    for name, data, reason in [
        ("empty", b"", "not a runtab export"),
        ("foreign", b'{"trace_id": "abc"}\n', "not a runtab export"),
        ("utf-16", original.decode().encode("utf-16"), "not UTF-8"),
        ("misnamed", gzip.compress(original), "must end in .gz, or .* gunzip"),
        ("backup.sqlite3", b"SQLite format 3\0\x10\xff", "put it in an empty data directory"),
        ("newer", original.replace(b'"version":1', b'"version":2', 1), "newer release"),
        ("newer schema", original.replace(b'"migrations":[', b'"migrations":["runs.9999_x",', 1), "newer.*runs.9999_x"),
        ("cut at a line", b"".join(lines[:-1]), "truncated: it ends after line"),
        ("cut at a table", b"".join(lines[:steps_index]), "truncated: it ends after line"),
        ("cut in a line", original[:-9], "truncated, in the middle of line"),
        ("cut.gz", gzip.compress(original)[:-6], "truncated or corrupt"),
        ("twice", original + original, f"Line {len(lines) + 1} comes after the end"),
        ("lost row", replace_line(steps_index + 1, b""), "should be a row of runs_step"),
        ("repeated row", replace_line(steps_index + 2, lines[steps_index + 1]), "database rejected"),
        (
            "wrong type",
            replace_line(member_index, b'[1,"x",1,"admin",false,"",false]\n'),
            f"Line {member_index + 1} .* project_id: .* integer",
        ),
        (
            "huge integer",
            replace_line(member_index, b'[1,1,%d,"admin",false,"",false]\n' % 10**30),
            "user_id: .* less than",
        ),
        ("dangling id", replace_line(member_index, b'[1,999999,999999,"admin",false,"",false]\n'), "database rejected"),
        ("other table", original.replace(b'"runs_step"', b'"runs_stop"'), "'runs_stop' is unknown"),
        ("other column", original.replace(b'"span_id"', b'"span"'), "The columns of"),
    ]:
        (tmp_path / name).write_bytes(data)
        with pytest.raises(CommandError, match=f"(?s){reason}.*Nothing was imported"):
            call_command("import", tmp_path / name, "--replace")
    assert get_all_rows() == rows
    assert get_constraints() == constraints


def test_invalid_export_of_an_earlier_release_leaves_the_schema_unchanged(api, tmp_path):
    rows = get_all_rows()
    constraints = get_constraints()
    applied_migrations = MigrationRecorder(connection).applied_migrations().keys()
    (tmp_path / "truncated").write_bytes(gzip.decompress(OLDEST_EXPORT.read_bytes())[:-9])

    with pytest.raises(CommandError, match=r"truncated.*Nothing was imported"):
        call_command("import", tmp_path / "truncated", "--replace")
    assert get_all_rows() == rows
    assert get_constraints() == constraints
    assert MigrationRecorder(connection).applied_migrations().keys() == applied_migrations


def test_import_of_an_earlier_release_runs_later_data_migrations(api, monkeypatch):
    def add_member_project(historical_apps, editor):
        """Leave a deferred foreign key check pending on the table that the next migration alters."""
        project = historical_apps.get_model("accounts", "Project").objects.create(name="from a migration")
        project.members.create(user=historical_apps.get_model("auth", "User").objects.get(username="viewer"))

    index = models.Index(fields=["role"], name="temporary_index")
    later_operations = {
        "9998_data": [migrations.RunPython(add_member_project)],  # irreversible
        "9999_schema": [migrations.AddIndex("member", index), migrations.RemoveIndex("member", index.name)],
    }
    previous_key = MigrationLoader(None).graph.leaf_nodes("accounts")[0]
    later_migrations = {}
    for name, operations in later_operations.items():
        migration = migrations.Migration(name, "accounts")
        migration.dependencies = [previous_key]
        migration.operations = operations
        previous_key = ("accounts", name)
        later_migrations[previous_key] = migration
    load_disk = MigrationLoader.load_disk

    def load_with_later_migrations(loader):
        load_disk(loader)
        loader.disk_migrations |= later_migrations

    monkeypatch.setattr(MigrationLoader, "load_disk", load_with_later_migrations)
    try:
        call_command("import", OLDEST_EXPORT, "--replace")
    finally:
        MigrationRecorder(connection).migration_qs.filter(name__in=later_operations).delete()
    assert Member.objects.get(project__name="from a migration").user.username == "viewer"


def test_commands_do_not_overwrite_files_or_an_install_in_use(api, tmp_path):
    file = tmp_path / "all.jsonl"
    call_command("export", file)
    assert file.stat().st_mode & 0o077 == 0
    for command, path, reason in [
        ("import", file, "already in use"),
        ("import", tmp_path / "missing", "No such file"),
        ("export", file, "already exists"),
        ("backup", file, "already exists"),
        ("backup", tmp_path / "missing" / "copy", "no directory"),
        ("backup", f"{tmp_path}/missing/", "no directory"),
    ]:
        with pytest.raises(CommandError, match=reason):
            call_command(command, path)
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("command", ["backup", "export", "verify"])
def test_commands_exit_if_the_database_was_never_set_up(command, tmp_path, monkeypatch):
    """This happens under cron, whose environment does not have RUNTAB_DATA_DIR."""
    monkeypatch.setattr(MigrationRecorder, "has_table", lambda _: False)
    arguments = [] if command == "verify" else [tmp_path / "copy"]
    with pytest.raises(SystemExit, match=r"no install in .* RUNTAB_DATA_DIR"):
        call_command(command, *arguments)
    assert not list(tmp_path.iterdir())
