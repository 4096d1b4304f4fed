from django.db import migrations, models


class Migration(migrations.Migration):
    """Adopts the table that the budgets app created."""

    dependencies = [("accounts", "0001_initial"), ("budgets", "0009_move_audit_log")]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.CreateModel(
                    name="AuditEntry",
                    fields=[
                        (
                            "id",
                            models.BigAutoField(
                                auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                            ),
                        ),
                        ("at_us", models.BigIntegerField()),
                        ("actor", models.TextField()),
                        ("action", models.CharField(max_length=20)),
                        ("summary", models.TextField()),
                        ("budget_id", models.BigIntegerField(null=True)),
                        ("agent", models.TextField(blank=True)),
                        ("trace_id", models.CharField(blank=True, max_length=32)),
                        (
                            "project",
                            models.ForeignKey(
                                on_delete=models.CASCADE, related_name="audit_entries", to="accounts.project"
                            ),
                        ),
                    ],
                    options={"ordering": ["-id"]},
                )
            ]
        ),
        migrations.AlterField("auditentry", "action", models.TextField()),
    ]
