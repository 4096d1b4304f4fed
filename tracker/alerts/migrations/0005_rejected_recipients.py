from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("alerts", "0004_create_first_occurrences")]

    operations = [migrations.AddField("message", "rejected_recipients", models.JSONField(default=list))]
