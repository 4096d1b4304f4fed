from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("runs", "0003_standard_names")]

    operations = [
        # In SQL, because on SQLite `AddField` copies the whole table.
        migrations.RunSQL(
            "ALTER TABLE runs_step ADD COLUMN missing_json text DEFAULT '' NOT NULL",
            "ALTER TABLE runs_step DROP COLUMN missing_json",
            state_operations=[migrations.AddField("step", "missing_json", models.TextField(blank=True, db_default=""))],
        ),
    ]
