from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("prices", "0001_initial")]

    operations = [
        migrations.RemoveConstraint("pricerule", "one_price_rule"),
        migrations.AlterField("pricerule", "model", models.CharField(blank=True, max_length=200)),
        migrations.AddField("pricerule", "provider", models.CharField(blank=True, default="", max_length=200)),
        migrations.AddField("pricerule", "discount_percent", models.CharField(blank=True, default="", max_length=20)),
        migrations.AddField("pricerule", "time_zone", models.CharField(default="UTC", max_length=64)),
        migrations.AddConstraint(
            "pricerule",
            models.UniqueConstraint(fields=("project", "provider", "model", "since_us"), name="one_price_rule"),
        ),
        migrations.RunSQL(
            "UPDATE prices_pricerule SET time_zone = "
            "(SELECT time_zone FROM accounts_project WHERE accounts_project.id = prices_pricerule.project_id)",
            migrations.RunSQL.noop,
        ),
    ]
