"""Tells PostgreSQL to expect 20 steps in a run.

After many runs of one step it would take any index that begins with the run, and read a long run whole for each step.
"""

from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor


def set_estimate(apps: object, editor: BaseDatabaseSchemaEditor) -> None:
    if editor.connection.vendor == "postgresql":
        editor.execute("ALTER TABLE runs_step ALTER run_id SET (n_distinct = -0.05)")


class Migration(migrations.Migration):
    dependencies = [("runs", "0001_initial")]
    operations = [migrations.RunPython(set_estimate, migrations.RunPython.noop)]
