from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("operations", "0003_erasures")]

    operations = [migrations.AddField("erasure", "ambiguous_tags", models.JSONField(default=list))]
