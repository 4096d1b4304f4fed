from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("alerts", "0001_initial")]
    operations = [
        migrations.RemoveConstraint("Alert", "one_alert"),
        migrations.RemoveConstraint("Mute", "one_mute"),
        migrations.RemoveConstraint("Delivery", "one_delivery"),
        migrations.RenameModel("Rules", "RuleSettings"),
        migrations.RenameModel("Bookmark", "EvaluationCursor"),
        migrations.RenameField("EvaluationCursor", "turn", "version"),
        migrations.RenameField("EvaluationCursor", "run_budgets", "run_budgets_digest"),
        migrations.RenameField("EvaluationCursor", "rejudge_from", "reevaluate_from_run_id"),
        migrations.RenameField("Alert", "cause", "dedup_key"),
        migrations.RenameField("Alert", "stage", "dedup_stage"),
        migrations.RenameField("Channel", "quiet_until_us", "batch_until_us"),
        migrations.RenameField("Message", "size", "alert_count"),
        migrations.RenameField("Message", "reached", "completed_recipient_indexes"),
        # The rule registry defines the kinds, so that a new rule needs no migration.
        migrations.AlterField("Alert", "kind", models.TextField()),
        migrations.AlterField("Mute", "kind", models.TextField()),
        migrations.AddConstraint(
            "Alert",
            models.UniqueConstraint(fields=("project", "dedup_key", "dedup_stage"), name="alert_unique_dedup_key"),
        ),
        migrations.AddConstraint(
            "Mute", models.UniqueConstraint(fields=("project", "kind", "agent"), name="mute_unique_kind_agent")
        ),
        migrations.AddConstraint(
            "Delivery", models.UniqueConstraint(fields=("alert", "channel"), name="delivery_unique_alert_channel")
        ),
    ]
