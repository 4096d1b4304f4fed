from typing import Any

import django.db.models.deletion
from django.db import migrations, models

TOTALS_COLUMNS = (
    "model_calls",
    "input_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "output_tokens",
    "tool_calls",
    "tool_failures",
    "unpriced_calls",
    "estimated_calls",
    "unenforced_calls",
    "cost_nanos",
    "cache_saved_nanos",
    "definition_nanos",
)

FILL_OUTCOMES = "UPDATE runs_run SET outcome = CASE status WHEN 'abandoned' THEN 'running' ELSE status END"
FILL_OPEN_STEP_COUNTS = """
    UPDATE runs_run SET open_step_count = open_steps.step_count
    FROM (SELECT run_id, COUNT(*) AS step_count FROM runs_step WHERE status = 'running' GROUP BY run_id) AS open_steps
    WHERE runs_run.id = open_steps.run_id
"""
FILL_RUN_USERS = """
    INSERT INTO runs_runuser (project_id, "user", run_id)
    SELECT DISTINCT step.project_id, step."user", step.run_id
    FROM runs_step AS step JOIN runs_run AS run ON run.id = step.run_id
    WHERE step."user" <> '' AND step."user" <> run."user"
"""
FILL_CONVERSATIONS = f"""
    INSERT INTO runs_conversation (project_id, name, agent, "user", active_us, run_count, {", ".join(TOTALS_COLUMNS)})
    SELECT project_id, conversation, MAX(latest_agent), MAX(latest_user), MAX(started_us + duration_us), COUNT(*),
        {", ".join(f"SUM({column})" for column in TOTALS_COLUMNS)}
    FROM (
        SELECT *, FIRST_VALUE(agent) OVER latest AS latest_agent, FIRST_VALUE("user") OVER latest AS latest_user
        FROM runs_run WHERE conversation <> '' AND visible_step_count > 0
        WINDOW latest AS (PARTITION BY project_id, conversation ORDER BY started_us + duration_us DESC)
    ) AS runs
    GROUP BY project_id, conversation
"""


def add_run_column(name: str, definition: str, field: Any) -> migrations.RunSQL:
    """Add the column in SQL, because on SQLite `AddField` copies the whole table."""
    return migrations.RunSQL(
        f"ALTER TABLE runs_run ADD COLUMN {name} {definition} NOT NULL",
        f"ALTER TABLE runs_run DROP COLUMN {name}",
        state_operations=[migrations.AddField("run", name, field)],
    )


def build_id_field() -> Any:
    return models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")


def build_foreign_key(model: str) -> Any:
    return models.ForeignKey(model, django.db.models.deletion.DO_NOTHING, db_constraint=False, db_index=False)


class Migration(migrations.Migration):
    dependencies = [("runs", "0006_step_service_and_reported_start")]

    operations = [
        add_run_column("outcome", "text DEFAULT 'running'", models.TextField(db_default="running")),
        add_run_column("open_step_count", "integer DEFAULT 0", models.IntegerField(db_default=0)),
        add_run_column("activity_rank", "bigint DEFAULT 0", models.BigIntegerField(db_default=0)),
        migrations.RemoveIndex("run", "run_by_conversation"),
        migrations.AddIndex(
            "run",
            models.Index(
                models.F("project"),
                models.F("conversation"),
                models.F("started_us"),
                name="run_by_conversation",
                condition=~models.Q(conversation=""),
            ),
        ),
        migrations.CreateModel(
            "RunUser",
            fields=[
                ("id", build_id_field()),
                ("project", build_foreign_key("accounts.project")),
                ("user", models.TextField()),
                ("run", build_foreign_key("runs.run")),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("project", "user", "run"), name="one_run_user")],
            },
        ),
        migrations.CreateModel(
            "Conversation",
            fields=[
                ("id", build_id_field()),
                *((column, models.BigIntegerField(default=0)) for column in TOTALS_COLUMNS),
                ("project", build_foreign_key("accounts.project")),
                ("name", models.TextField()),
                ("agent", models.TextField()),
                ("user", models.TextField(blank=True)),
                ("active_us", models.BigIntegerField()),
                ("run_count", models.IntegerField()),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("name", "project"), name="one_conversation")],
                "indexes": [
                    models.Index(
                        models.F("project"), models.F("active_us"), models.F("id"), name="conversation_by_time"
                    ),
                    models.Index(
                        models.F("project"), models.F("cost_nanos"), models.F("id"), name="conversation_by_cost"
                    ),
                ],
            },
        ),
        migrations.RunSQL(
            [FILL_OUTCOMES, FILL_OPEN_STEP_COUNTS, FILL_RUN_USERS, FILL_CONVERSATIONS], migrations.RunSQL.noop
        ),
    ]
