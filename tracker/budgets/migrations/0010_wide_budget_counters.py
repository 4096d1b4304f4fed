from django.db import migrations, models
from django.db.models import F, Q


class Migration(migrations.Migration):
    dependencies = [("budgets", "0009_move_audit_log")]

    operations = [
        migrations.AddField("budget", "counters_since_us", models.BigIntegerField(db_default=0, default=0)),
        *(
            migrations.AddIndex(
                "counter",
                models.Index("budget", F("start_us").desc(), spent.desc(), "id", name=name, condition=Q(user__gt="")),
            )
            for name, spent in (
                ("counter_by_cost", F("cost_nanos")),
                ("counter_by_tokens", F("input_tokens") + F("output_tokens")),
            )
        ),
    ]
