from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("ingest", "0001_initial")]
    operations = [
        migrations.RenameModel("Name", "KnownName"),
        migrations.AlterField(
            "Drop",
            "what",
            models.TextField(choices=[("content", "content"), ("steps", "steps"), ("paid_steps", "paid_steps")]),
        ),
    ]
