from django.db import migrations


class Migration(migrations.Migration):
    """Hands the table of audit entries, with its rows, to the audit app."""

    dependencies = [("budgets", "0008_tags_names_and_overrides")]

    operations = [
        migrations.AlterModelTable("auditentry", "audit_auditentry"),
        migrations.SeparateDatabaseAndState(state_operations=[migrations.DeleteModel("auditentry")]),
    ]
