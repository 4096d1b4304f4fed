from django.db import migrations, models

FIELDS = ("project", "provider", "model", "since_us")


class Migration(migrations.Migration):
    dependencies = [("prices", "0002_discounts")]

    operations = [
        migrations.RemoveConstraint("pricerule", "one_price_rule"),
        migrations.AddConstraint(
            "pricerule",
            models.UniqueConstraint(fields=FIELDS, condition=models.Q(discount_percent=""), name="one_price_rule"),
        ),
        migrations.AddConstraint(
            "pricerule",
            models.UniqueConstraint(fields=FIELDS, condition=~models.Q(discount_percent=""), name="one_discount"),
        ),
    ]
