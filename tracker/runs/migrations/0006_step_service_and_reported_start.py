from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("runs", "0005_sub_agent_budgets")]

    operations = [
        # In SQL, because on SQLite `AddField` copies the whole table.
        migrations.RunSQL(
            "ALTER TABLE runs_step ADD COLUMN service text DEFAULT '' NOT NULL",
            "ALTER TABLE runs_step DROP COLUMN service",
            state_operations=[migrations.AddField("step", "service", models.TextField(blank=True, db_default=""))],
        ),
        migrations.RunSQL(
            "ALTER TABLE runs_step ADD COLUMN reported_start_us bigint DEFAULT 0 NOT NULL",
            "ALTER TABLE runs_step DROP COLUMN reported_start_us",
            state_operations=[migrations.AddField("step", "reported_start_us", models.BigIntegerField(db_default=0))],
        ),
        migrations.AddIndex(
            "step",
            models.Index(
                models.F("reported_start_us"),
                name="step_by_reported_start",
                condition=models.Q(reported_start_us__gt=0),
            ),
        ),
    ]
