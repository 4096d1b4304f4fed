from itertools import batched
from typing import Any

import django.db.models.deletion
import orjson
from django.apps.registry import Apps
from django.db import migrations, models

RUNS_PER_ENTRY = 100
WEIGHT_PER_STEP = 400  # an estimate, since summing the sizes of the content would take long


def enqueue_stored_runs(apps: Apps, schema_editor: object) -> None:
    Run = apps.get_model("runs", "Run")
    SearchQueueEntry = apps.get_model("runs", "SearchQueueEntry")
    for project_id in apps.get_model("accounts", "Project").objects.values_list("id", flat=True):
        runs = Run.objects.filter(project=project_id).order_by("started_us").values_list("id", "step_count")
        SearchQueueEntry.objects.bulk_create(
            SearchQueueEntry(
                project_id=project_id,
                since_us=0,
                weight=WEIGHT_PER_STEP * sum(step_count for _, step_count in batch),
                due_us=0,
                run_ids=orjson.dumps([run_id for run_id, _ in batch]).decode(),
            )
            for batch in batched(runs.iterator(), RUNS_PER_ENTRY, strict=False)
        )


def build_id_field() -> Any:
    return models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")


def build_foreign_key(to: str, **options: Any) -> Any:
    return models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, to=to, **options)


class Migration(migrations.Migration):
    dependencies = [("runs", "0009_run_checkpoints")]

    operations = [
        migrations.CreateModel(
            name="SearchQueueEntry",
            fields=[
                ("id", build_id_field()),
                ("since_us", models.BigIntegerField()),
                ("weight", models.BigIntegerField()),
                ("due_us", models.BigIntegerField()),
                ("run_ids", models.TextField()),
                ("project", build_foreign_key("accounts.project", db_constraint=False)),
            ],
        ),
        migrations.CreateModel(
            name="SearchSegment",
            fields=[
                ("id", build_id_field()),
                ("project", build_foreign_key("accounts.project")),
                ("is_valid", models.BooleanField(default=True)),
                ("min_run_id", models.BigIntegerField()),
                ("max_run_id", models.BigIntegerField()),
                ("content_size", models.BigIntegerField()),
                ("run_ids_by_window", models.TextField()),
            ],
        ),
        migrations.CreateModel(
            name="SearchSlices",
            fields=[
                ("id", build_id_field()),
                ("segment", build_foreign_key("runs.searchsegment", db_constraint=False)),
                ("number", models.SmallIntegerField()),
                ("data", models.BinaryField()),
            ],
            options={"constraints": [models.UniqueConstraint(fields=("segment", "number"), name="one_search_slices")]},
        ),
        migrations.RunPython(enqueue_stored_runs, elidable=True),
    ]
