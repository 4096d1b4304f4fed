from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("usage", "0002_standard_names"),
    ]

    operations = [
        migrations.AlterField(
            model_name="rollup",
            name="dimension",
            field=models.TextField(
                choices=[
                    ("model", "Model"),
                    ("tool", "Tool"),
                    ("user", "User"),
                    ("delegated", "Delegated"),
                    ("run", "Run"),
                ]
            ),
        ),
        migrations.AlterField(
            model_name="usagedelta",
            name="dimension",
            field=models.TextField(
                choices=[
                    ("model", "Model"),
                    ("tool", "Tool"),
                    ("user", "User"),
                    ("delegated", "Delegated"),
                    ("run", "Run"),
                ]
            ),
        ),
    ]
