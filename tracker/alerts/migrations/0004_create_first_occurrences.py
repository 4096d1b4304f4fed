"""Gives each stored alert its one occurrence, which deduplication and resolution read."""

from itertools import batched
from typing import Any

from django.db import migrations

BATCH_SIZE = 1000


def create_occurrences(apps: Any, schema_editor: Any) -> None:
    occurrence_model = apps.get_model("alerts", "Occurrence")
    alerts = apps.get_model("alerts", "Alert").objects.order_by("id")
    for batch in batched(alerts.iterator(BATCH_SIZE), BATCH_SIZE, strict=False):
        occurrence_model.objects.bulk_create(_build_occurrence(occurrence_model, alert) for alert in batch)


def _build_occurrence(occurrence_model: Any, alert: Any) -> Any:
    dedup_key = alert.dedup_key
    dedup_stage = alert.dedup_stage
    if alert.kind in ("threshold", "forecast"):
        # The start of the period depends on the time zone, so it moves from the key to the stage.
        kind, budget_id, unit_and_period, start_us, scope = dedup_key.split(":", 4)
        dedup_key = f"{kind}:{budget_id}:{unit_and_period}:0:{scope}"
        dedup_stage = f"{start_us} {dedup_stage}".strip()
    return occurrence_model(
        project_id=alert.project_id,
        alert_id=alert.id,
        dedup_key=dedup_key,
        dedup_stage=dedup_stage,
        agent=alert.agent,
        title=alert.title,
        link=alert.link,
        facts=alert.facts,
        created_at=alert.created_at,
    )


class Migration(migrations.Migration):
    dependencies = [("alerts", "0003_occurrences")]

    operations = [migrations.RunPython(create_occurrences, migrations.RunPython.noop)]
