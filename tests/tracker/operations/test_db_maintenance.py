import sqlite3
import subprocess
from contextlib import closing

import pytest
from django.conf import settings
from django.db import connection
from django.db.backends.sqlite3.base import SQLiteCursorWrapper

from tests.support.steps import make_model_step
from tracker.db import sql
from tracker.operations import db_maintenance
from tracker.usage import rollups


@pytest.mark.postgres
def test_vacuum_keeps_the_usage_delta_table_from_growing(transactional_db, api):
    def measure_table_size_after_burst():
        api.send(*(make_model_step(agent=f"bot {n}") for n in range(500)))
        rollups.merge_pending_deltas()
        db_maintenance.vacuum_queue_tables()
        return sql.run_query("SELECT pg_relation_size('usage_usagedelta')")[0][0]

    first_size, *_, last_size = (measure_table_size_after_burst() for _ in range(5))
    assert 0 < last_size < 1.5 * first_size


if not settings.ON_POSTGRES:

    @pytest.mark.parametrize(("version", "excludes_writers"), [((3, 51, 2), True), ((3, 51, 3), False)])
    def test_checkpoint_excludes_writers_only_on_versions_with_the_wal_reset_bug(
        transactional_db, api, monkeypatch, tmp_path, version, excludes_writers
    ):
        path = connection.settings_dict["NAME"]
        execute = SQLiteCursorWrapper.execute
        writer_errors = []

        def write_before_checkpoint(cursor, statement, *params):
            if "wal_checkpoint" in statement:
                with closing(sqlite3.connect(path, timeout=0)) as writer:
                    try:
                        writer.execute("BEGIN IMMEDIATE")
                    except sqlite3.OperationalError as error:
                        writer_errors.append(str(error))
            return execute(cursor, statement, *params)

        api.send(make_model_step(agent=f"bot {version}"))
        monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
        monkeypatch.setattr(SQLiteCursorWrapper, "execute", write_before_checkpoint)
        db_maintenance.checkpoint_sqlite()
        assert writer_errors == ["database is locked"] * excludes_writers
        # Closing the file in this process would drop SQLite's locks on it.
        subprocess.run(["cp", path, tmp_path / "without-wal"], check=True)
        with closing(sqlite3.connect(tmp_path / "without-wal")) as copy:
            assert copy.execute("SELECT agent FROM runs_step").fetchall() == [(f"bot {version}",)]
