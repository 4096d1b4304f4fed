from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("budgets", "0001_initial")]
    operations = [
        migrations.RemoveIndex("Counter", "counter_unreviewed"),
        migrations.RenameField("Counter", "unreviewed", "unevaluated_change_count"),
        migrations.AddIndex(
            "Counter",
            models.Index(models.F("id"), name="counter_unevaluated", condition=models.Q(unevaluated_change_count__gt=0)),
        ),
        migrations.RenameModel("Pulse", "ServerHeartbeat"),
        migrations.RenameIndex("Approval", old_name="approval_by_share", new_name="approval_by_partition"),
    ]
