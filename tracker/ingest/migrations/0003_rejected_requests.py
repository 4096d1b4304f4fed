from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("ingest", "0002_standard_names")]

    operations = [
        migrations.AlterField(
            "drop",
            "what",
            models.TextField(choices=[(name, name) for name in ("content", "steps", "paid_steps", "requests")]),
        ),
    ]
