"""Creates the current schema in an empty database, which is many times faster than running every migration."""

from django.apps import apps
from django.core.management.sql import emit_post_migrate_signal
from django.db import connection
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

# What the migrations do that no model describes. tests/stored compares the two schemas.
POSTGRES_STATEMENTS = ["ALTER TABLE runs_step ALTER run_id SET (n_distinct = -0.05)"]


def is_database_empty() -> bool:
    return not MigrationRecorder(connection).has_table()


def create_schema() -> None:
    """Create the table of every model, and record every migration as applied, in one transaction."""
    with connection.schema_editor() as editor:
        editor.create_model(MigrationRecorder.Migration)
        for model in apps.get_models():
            editor.create_model(model)
        for statement in POSTGRES_STATEMENTS if connection.vendor == "postgresql" else []:
            editor.execute(statement)
        MigrationRecorder.Migration.objects.bulk_create(
            MigrationRecorder.Migration(app=app_label, name=name)
            for app_label, name in MigrationLoader(None).disk_migrations
        )
    emit_post_migrate_signal(verbosity=0, interactive=False, db=connection.alias)
