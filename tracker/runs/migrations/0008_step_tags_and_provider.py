"""Gives each stored step its provider, and the tags of its run."""

from typing import Any

import orjson
from django.db import migrations, models

from runtab.core.tags import encode_tags, parse_tags
from tracker.db import bulk
from tracker.runs.providers import get_call_provider

RUN_BATCH_SIZE = 1000


def fill_tags_and_providers(apps: Any, schema_editor: Any) -> None:
    run_model = apps.get_model("runs", "Run")
    step_model = apps.get_model("runs", "Step")
    runs = run_model.objects.order_by("id").values_list("id", "labels")
    last_id = 0
    while labels_by_run_id := dict(runs.filter(id__gt=last_id)[:RUN_BATCH_SIZE]):
        steps = step_model.objects.filter(run_id__gt=last_id, run_id__lte=max(labels_by_run_id))
        last_id = max(labels_by_run_id)
        tags_by_run_id = {
            run_id: encode_tags(parse_tags(line[4:] for line in labels.split("\n") if line.startswith("tag:")))
            for run_id, labels in labels_by_run_id.items()
        }
        step_rows = []
        for step_id, run_id, kind, call_json in steps.values_list("id", "run_id", "kind", "call_json").iterator():
            provider = get_call_provider(orjson.loads(call_json)) if call_json and kind != "tool" else ""
            if provider or tags_by_run_id[run_id]:
                step_rows.append((provider, tags_by_run_id[run_id], step_id))
            if provider and f"\nprovider:{provider}\n" not in labels_by_run_id[run_id]:
                labels_by_run_id[run_id] += f"provider:{provider}\n"
        bulk.update_rows(step_model, ("provider", "tags"), step_rows)
        bulk.update_rows(run_model, ("labels",), [(labels, run_id) for run_id, labels in labels_by_run_id.items()])


class Migration(migrations.Migration):
    dependencies = [("runs", "0007_run_state_and_conversations")]

    operations = [
        # In SQL, because on SQLite `AddField` copies the whole table.
        *(
            migrations.RunSQL(
                f"ALTER TABLE runs_step ADD COLUMN {column} text DEFAULT '' NOT NULL",
                f"ALTER TABLE runs_step DROP COLUMN {column}",
                state_operations=[migrations.AddField("step", column, models.TextField(blank=True, db_default=""))],
            )
            for column in ("provider", "tags", "own_tags")
        ),
        migrations.RunPython(fill_tags_and_providers, migrations.RunPython.noop),
    ]
