import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("budgets", "0005_budget_versions"),
    ]

    operations = [
        migrations.CreateModel(
            name="OldestWaiter",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("partition_key", models.TextField()),
                ("span_id", models.CharField(max_length=16)),
                ("since_us", models.BigIntegerField()),
                ("expires_us", models.BigIntegerField()),
                (
                    "budget",
                    models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, to="budgets.budget"),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("budget", "partition_key"), name="one_oldest_waiter")],
            },
        ),
    ]
