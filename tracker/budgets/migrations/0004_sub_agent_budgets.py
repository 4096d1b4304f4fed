import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0002_standard_names"),
        ("budgets", "0003_hold_kind_and_stop_reason"),
    ]

    operations = [
        migrations.AddField(
            model_name="budget",
            name="matches_prefix",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="budget",
            name="sub_agents",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="hold",
            name="enclosing_agents",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="hold",
            name="limit_ids",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.CreateModel(
            name="PublishedContext",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("trace_id", models.CharField(max_length=32)),
                ("span_id", models.CharField(max_length=16)),
                ("context_json", models.TextField()),
                (
                    "project",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        to="accounts.project",
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("project", "trace_id", "span_id"), name="one_context")],
            },
        ),
        migrations.CreateModel(
            name="SharedLimitCounter",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("trace_id", models.CharField(max_length=32)),
                ("limit_id", models.CharField(max_length=16)),
                ("cost_nanos", models.BigIntegerField()),
                ("tokens", models.BigIntegerField()),
                ("steps", models.BigIntegerField()),
                (
                    "project",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        to="accounts.project",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("project", "trace_id", "limit_id"), name="one_limit_counter")
                ],
            },
        ),
    ]
