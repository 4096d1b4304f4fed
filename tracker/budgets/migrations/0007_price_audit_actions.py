from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("budgets", "0006_oldest_waiter"),
    ]

    operations = [
        migrations.AlterField(
            model_name="auditentry",
            name="action",
            field=models.CharField(
                choices=[
                    ("budget_created", "Budget Created"),
                    ("budget_changed", "Budget Changed"),
                    ("budget_deleted", "Budget Deleted"),
                    ("granted", "Granted"),
                    ("denied", "Denied"),
                    ("decision_undone", "Decision Undone"),
                    ("run_stopped", "Run Stopped"),
                    ("agent_suspended", "Agent Suspended"),
                    ("agent_resumed", "Agent Resumed"),
                    ("loop_guard_changed", "Loop Guard Changed"),
                    ("price_set", "Price Set"),
                    ("price_removed", "Price Removed"),
                    ("history_repriced", "History Repriced"),
                ],
                max_length=20,
            ),
        ),
    ]
