from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("usage", "0001_initial")]
    operations = [
        migrations.RenameModel("Pending", "UsageDelta"),
        migrations.RenameIndex("UsageDelta", old_name="pending_in_order", new_name="usage_delta_by_project"),
    ]
