"""Adds the provider, the end user and the tags to usage, and replaces the rollups with deltas that have them.

The workers then merge those into every cuboid. Run counts and histograms are taken from the rollups, and all else from
the steps.
"""

import time
from collections import Counter
from typing import Any

import orjson
from django.db import migrations, models

from tracker.db import bulk
from tracker.db.indexes import SqliteCoveringIndex

SLOT_US = 15 * 60 * 1_000_000
DAY_S = 24 * 60 * 60
TOTALS = [
    *("model_calls", "input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens", "tool_calls"),
    *("tool_failures", "unpriced_calls", "estimated_calls", "unenforced_calls"),
    *("cost_nanos", "cache_saved_nanos", "definition_nanos"),
]
DIMENSIONS = [("model", "Model"), ("tool", "Tool"), ("step", "Step"), ("delegated", "Delegated"), ("run", "Run")]

TOTALS_SQL = ", ".join(TOTALS)
SUMS_SQL = ", ".join(f"CAST(SUM({column}) AS BIGINT)" for column in TOTALS)
SLOT_SQL = f"billed_us / {SLOT_US} * {SLOT_US}"
HAS_USAGE_SQL = "(model_calls > 0 OR tool_calls > 0 OR cost_nanos > 0)"
OLD_COLUMNS_SQL = f"project_id, dimension, start_us, agent, name, runs, histogram, {TOTALS_SQL}"

CONVERT_ROLLUPS_TO_DELTAS: list[Any] = [
    f"INSERT INTO usage_usagedelta ({OLD_COLUMNS_SQL}) SELECT {OLD_COLUMNS_SQL} FROM usage_rollup "
    "WHERE grain = 1 AND dimension IN ('tool', 'run') ORDER BY start_us",
    "DELETE FROM usage_rollup",
    "DELETE FROM usage_usagedelta WHERE dimension NOT IN ('tool', 'run')",
    f"UPDATE usage_usagedelta SET {', '.join(f'{column} = 0' for column in TOTALS)} WHERE dimension = 'tool'",
]
INSERT_STEP_DELTAS = (
    'INSERT INTO usage_usagedelta (project_id, start_us, dimension, agent, name, provider, "user", tags, runs, '
    f"histogram, {TOTALS_SQL}) SELECT project_id, {SLOT_SQL}, CASE kind WHEN 'tool' THEN 'tool' ELSE 'model' END, "
    f"agent, CASE kind WHEN 'tool' THEN name ELSE model END, provider, \"user\", tags, 0, '', {SUMS_SQL} "
    f"FROM runs_step WHERE {HAS_USAGE_SQL} GROUP BY 1, 2, 3, 4, 5, 6, 7, 8 ORDER BY 1, 2"
)


def insert_delegated_deltas(apps: Any, schema_editor: Any) -> None:
    with schema_editor.connection.cursor() as cursor:
        cursor.execute(
            f'SELECT enclosing_agents, project_id, {SLOT_SQL}, "user", tags, {SUMS_SQL} FROM runs_step '
            f"WHERE enclosing_agents <> '' AND {HAS_USAGE_SQL} GROUP BY 1, 2, 3, 4, 5"
        )
        rows = [
            ("delegated", "", 0, "", agent, *values)
            for enclosing_agents, *values in cursor.fetchall()
            for agent in orjson.loads(enclosing_agents)
        ]
    columns = ("dimension", "name", "runs", "histogram", "agent", "project_id", "start_us", "user", "tags", *TOTALS)
    bulk.insert_rows(apps.get_model("usage", "UsageDelta"), columns, rows)


def register_stored_tags(apps: Any, schema_editor: Any) -> None:
    tag_sets = apps.get_model("usage", "UsageDelta").objects.exclude(tags="").values_list("project_id", "tags")
    values = {
        (project_id, *line.split(":", 1))
        for project_id, encoded in tag_sets.distinct().iterator()
        for line in encoded.split("\n")
        if line
    }
    yesterday = int(time.time()) // DAY_S - 1  # so that stored keys do not use up today's limit
    value_counts = Counter((project_id, key) for project_id, key, _ in values)
    keys = [(project_id, key, yesterday, count) for (project_id, key), count in value_counts.items()]
    bulk.insert_rows(apps.get_model("usage", "TagValue"), ("project_id", "key", "value"), sorted(values))
    bulk.insert_rows(apps.get_model("usage", "TagKey"), ("project_id", "key", "day", "value_count"), keys)


def add_column(model: str, column: str, definition: str, field: Any) -> migrations.RunSQL:
    """Add a column in SQL, because on SQLite each `AddField` copies the whole table."""
    return migrations.RunSQL(
        f'ALTER TABLE usage_{model} ADD COLUMN "{column}" {definition} NOT NULL',
        f'ALTER TABLE usage_{model} DROP COLUMN "{column}"',
        state_operations=[migrations.AddField(model, column, field)],
    )


def build_id_field() -> tuple[str, Any]:
    return "id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")


class Migration(migrations.Migration):
    dependencies = [("usage", "0003_sub_agent_budgets"), ("runs", "0008_step_tags_and_provider")]

    operations = [
        migrations.RemoveIndex("rollup", "rollup_by_key"),
        migrations.RunSQL(CONVERT_ROLLUPS_TO_DELTAS, migrations.RunSQL.noop),
        *(
            add_column(model, column, "text DEFAULT ''", models.TextField(blank=True, db_default=""))
            for model in ("rollup", "usagedelta")
            for column in ("provider", "user", "tags")
        ),
        add_column("rollup", "cuboid", "smallint DEFAULT 0", models.SmallIntegerField(db_default=0)),
        add_column("rollup", "key_hash", "integer DEFAULT 0", models.IntegerField(db_default=0)),
        migrations.AlterField("rollup", "dimension", models.TextField(choices=DIMENSIONS)),
        migrations.AlterField("usagedelta", "dimension", models.TextField(choices=DIMENSIONS)),
        migrations.AddIndex(
            "rollup",
            SqliteCoveringIndex(
                fields=["project", "cuboid", "grain", "dimension", "start_us", "agent", "key_hash"],
                covered_fields=["name", "provider", "user", "tags", "cost_nanos", "model_calls", "tool_calls"],
                name="rollup_by_key",
            ),
        ),
        migrations.CreateModel(
            "TagKey",
            [
                build_id_field(),
                ("project", models.ForeignKey("accounts.project", models.CASCADE, db_index=False)),
                ("key", models.TextField(blank=True)),
                ("day", models.IntegerField()),
                ("value_count", models.IntegerField()),
            ],
            options={"constraints": [models.UniqueConstraint(fields=("project", "key"), name="one_tag_key")]},
        ),
        migrations.CreateModel(
            "TagValue",
            [
                build_id_field(),
                (
                    "project",
                    models.ForeignKey("accounts.project", models.DO_NOTHING, db_constraint=False, db_index=False),
                ),
                ("key", models.TextField(blank=True)),
                ("value", models.TextField()),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("project", "key", "value"), name="one_tag_value")]
            },
        ),
        migrations.RunSQL(INSERT_STEP_DELTAS, migrations.RunSQL.noop),
        migrations.RunPython(insert_delegated_deltas, migrations.RunPython.noop),
        migrations.RunPython(register_stored_tags, migrations.RunPython.noop),
    ]
