from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("budgets", "0010_wide_budget_counters")]

    operations = [
        migrations.AddField(
            "budget",
            "counter_owner",
            models.ForeignKey("budgets.Budget", models.SET_NULL, null=True, blank=True, related_name="+"),
        ),
        migrations.AlterField(
            "counter", "budget", models.ForeignKey("budgets.Budget", models.CASCADE, related_name="+", db_index=False)
        ),
    ]
