"""Gives each run its checkpoint, its attempts and what replay saved."""

from django.db import migrations, models

_COLUMNS = (
    ("checkpoint", "text DEFAULT ''", models.TextField(blank=True, db_default="")),
    ("attempt_count", "integer DEFAULT 1", models.IntegerField(db_default=1)),
    ("resumed_us", "bigint DEFAULT 0", models.BigIntegerField(db_default=0)),
    ("replayed_calls", "bigint DEFAULT 0", models.BigIntegerField(db_default=0)),
    ("replay_saved_nanos", "bigint DEFAULT 0", models.BigIntegerField(db_default=0)),
)


class Migration(migrations.Migration):
    dependencies = [("runs", "0008_step_tags_and_provider")]

    # In SQL, because on SQLite `AddField` copies the whole table.
    operations = [
        migrations.RunSQL(
            f"ALTER TABLE runs_run ADD COLUMN {column} {definition} NOT NULL",
            f"ALTER TABLE runs_run DROP COLUMN {column}",
            state_operations=[migrations.AddField("run", column, field)],
        )
        for column, definition, field in _COLUMNS
    ]
