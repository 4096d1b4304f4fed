from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = [
        migrations.CreateModel(
            name="Submission",
            fields=[
                ("digest", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("created_us", models.BigIntegerField(db_index=True)),
                ("encrypted_result", models.TextField(blank=True)),
            ],
        )
    ]
