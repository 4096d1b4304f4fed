from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("runs", "0004_step_missing_json"),
    ]

    operations = [
        migrations.AddField(
            model_name="step",
            name="enclosing_agents",
            field=models.TextField(blank=True, db_default=""),
        ),
    ]
