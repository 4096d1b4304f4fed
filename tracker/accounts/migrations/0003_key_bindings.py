from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("accounts", "0002_standard_names")]

    operations = [
        migrations.AddField("apikey", "bound_agent", models.TextField(blank=True, db_default="")),
        migrations.AddField("apikey", "bound_user", models.TextField(blank=True, db_default="")),
        migrations.AddField("apikey", "bound_tags", models.TextField(blank=True, db_default="")),
    ]
