from django.db import migrations, models

import tracker.accounts.models


class Migration(migrations.Migration):
    initial = True

    dependencies = [("accounts", "0001_initial")]

    operations = [
        migrations.CreateModel(
            "Segment",
            [
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "project",
                    models.ForeignKey("accounts.project", models.DO_NOTHING, db_constraint=False, db_index=False),
                ),
                ("start_us", models.BigIntegerField()),
                ("end_us", models.BigIntegerField()),
                ("version", models.TextField(default=tracker.accounts.models.new_version)),
                ("created_us", models.BigIntegerField()),
                ("is_built", models.BooleanField(default=False)),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("project", "start_us", "end_us"), name="one_segment")]
            },
        ),
        migrations.CreateModel(
            "Column",
            [
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "segment",
                    models.ForeignKey("columnar.segment", models.DB_CASCADE, db_index=False, related_name="columns"),
                ),
                ("table", models.TextField()),
                ("name", models.TextField()),
                ("data", models.BinaryField()),
                ("strings_json", models.TextField(blank=True)),
            ],
            options={"constraints": [models.UniqueConstraint(fields=("segment", "table", "name"), name="one_column")]},
        ),
    ]
