"""Adds `Hold.kind` and `StoppedRun.reason`, and derives them for existing rows."""

import json

from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor


def populate_columns(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    alias = schema_editor.connection.alias
    holds = apps.get_model("budgets", "Hold").objects.using(alias)
    for hold_id, step_json in holds.values_list("id", "step_json"):
        holds.filter(id=hold_id).update(kind=json.loads(step_json)["kind"])
    stopped_runs = apps.get_model("budgets", "StoppedRun").objects.using(alias)
    stopped_runs.filter(stopped_by="the loop guard").update(reason="loop")


class Migration(migrations.Migration):
    dependencies = [("budgets", "0002_standard_names")]
    operations = [
        migrations.AddField(
            "Hold",
            "kind",
            models.CharField(max_length=10, choices=[("model", "Model"), ("tool", "Tool")], default="model"),
        ),
        migrations.AddField(
            "StoppedRun",
            "reason",
            models.CharField(max_length=10, choices=[("stopped", "Stopped"), ("loop", "Loop")], default="stopped"),
        ),
        migrations.RunPython(populate_columns, migrations.RunPython.noop),
    ]
