import django.db.models.deletion
from django.apps.registry import Apps
from django.db import migrations, models
from django.db.models import F, Min, OuterRef, Subquery
from django.db.models.functions import Coalesce

LONG_RUN_US = 10 * 60 * 10**6


def date_chunks_by_their_oldest_step(apps: Apps, schema_editor: object) -> None:
    """The chunks of a shorter run keep the end of their newest step, so they expire at most `LONG_RUN_US` late."""
    long_runs = apps.get_model("runs", "Run").objects.filter(duration_us__gt=LONG_RUN_US)
    steps = apps.get_model("runs", "Step").objects.filter(run_id=OuterRef("run_id"), content_key=OuterRef("key"))
    oldest_end = Subquery(steps.values("run_id").annotate(oldest_us=Min("ended_us")).values("oldest_us"))
    chunks = apps.get_model("runs", "Content").objects.filter(run_id__in=long_runs.values("id"))
    chunks.update(ended_us=Coalesce(oldest_end, F("ended_us")))


def clear_deleted_stop_reasons(apps: Apps, schema_editor: object) -> None:
    """Clear each `stopped` alert that quotes a message that has been deleted from its run."""
    alerts = apps.get_model("alerts", "Alert").objects.filter(kind="stopped")
    messages = apps.get_model("runs", "Step").objects.filter(status="stopped").exclude(error_message="")
    for alert_id, dedup_key in list(alerts.exclude(detail__startswith="Costliest: ").values_list("id", "dedup_key")):
        if not messages.filter(run_id=dedup_key.split(":")[1]).exists():
            alerts.filter(id=alert_id).update(detail="")


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0003_key_bindings"),
        ("alerts", "0004_create_first_occurrences"),
        ("operations", "0002_standard_names"),
        ("runs", "0009_run_checkpoints"),
    ]

    operations = [
        migrations.CreateModel(
            name="Erasure",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("user", models.TextField()),
                ("pseudonym", models.TextField()),
                ("actor", models.TextField()),
                ("created_us", models.BigIntegerField()),
                ("stage", models.SmallIntegerField(default=0)),
                ("has_matches", models.BooleanField(default=False)),
                (
                    "project",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="erasures",
                        to="accounts.project",
                    ),
                ),
            ],
            options={"constraints": [models.UniqueConstraint(fields=("project", "user"), name="one_erasure")]},
        ),
        migrations.RunPython(date_chunks_by_their_oldest_step),
        migrations.RunPython(clear_deleted_stop_reasons),
    ]
