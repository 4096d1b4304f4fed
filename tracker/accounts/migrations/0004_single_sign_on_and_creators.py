from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0003_key_bindings"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AddField("project", "deleted_at", models.DateTimeField(null=True, blank=True)),
        migrations.AddField("member", "is_managed", models.BooleanField(default=False, db_default=False)),
        migrations.AddField(
            "member",
            "fallback_role",
            models.CharField(
                max_length=10, choices=[("admin", "Admin"), ("viewer", "Viewer")], blank=True, default="", db_default=""
            ),
        ),
        migrations.AddField("apikey", "creator_name", models.TextField(blank=True, default="", db_default="")),
        migrations.AddField(
            "apikey",
            "created_by",
            models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+"),
        ),
        migrations.AddField(
            "logintoken",
            "created_by",
            models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, null=True, related_name="+"),
        ),
        migrations.CreateModel(
            name="Identity",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "user",
                    models.ForeignKey(
                        settings.AUTH_USER_MODEL, models.CASCADE, related_name="identities", db_index=False
                    ),
                ),
                ("issuer", models.TextField()),
                ("subject", models.TextField()),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("issuer", "subject"), name="one_account_per_identity"),
                    models.UniqueConstraint(fields=("user", "issuer"), name="one_identity_per_account"),
                ]
            },
        ),
    ]
