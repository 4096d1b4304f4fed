"""Recreates the exported tables in the schema of an export, and migrates them to the current schema.

Migrations run only forward, so they need not be reversible. They must be able to run inside a transaction.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from django.apps import apps
from django.apps.registry import Apps
from django.core.management.sql import emit_post_migrate_signal
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

from tracker.operations.transfer.format import get_exported_app_labels

type MigrationKey = tuple[str, str]  # app label and migration name


def get_applied_migrations() -> list[str]:
    """Return the migrations of the exported apps that this database has applied, as `app_label.name`."""
    return sorted(_index_by_name(MigrationRecorder(connection).applied_migrations()))


def get_known_migrations() -> dict[str, MigrationKey]:
    """Return the migrations of the exported apps that this release contains, by `app_label.name`."""
    return _index_by_name(MigrationLoader(None).graph.nodes)


@contextmanager
def use_historical_schema(migrations: Collection[MigrationKey]) -> Iterator[Apps]:
    """Yield the models of the schema that `migrations` define, and apply the later migrations after the block.

    Unless that schema is the current one, this drops the existing data. Call it inside a transaction.
    """
    if sorted(_index_by_name(migrations)) == get_applied_migrations():
        yield apps
        return
    yield _recreate_tables(migrations)
    _apply_remaining_migrations()


def _recreate_tables(migrations: Collection[MigrationKey]) -> Apps:
    """Drop the tables of the exported apps, apply `migrations` from scratch, and return the historical models."""
    app_labels = get_exported_app_labels()
    with connection.schema_editor() as editor:
        for model in apps.get_models():
            if model._meta.app_label in app_labels:
                editor.delete_model(model)
    MigrationRecorder(connection).migration_qs.filter(app__in=app_labels).delete()

    executor = _create_executor()
    graph = executor.loader.graph
    required_keys = {key for target in migrations for key in graph.forwards_plan(target)}
    # The plan is explicit because, given several targets in one app, Django can plan to unapply migrations.
    plan = [
        (migration, is_backward)
        for migration, is_backward in executor.migration_plan(graph.leaf_nodes())
        if (migration.app_label, migration.name) in required_keys
    ]
    return executor.migrate(targets=None, plan=plan).apps


def _apply_remaining_migrations() -> None:
    executor = _create_executor()
    executor.migrate(executor.loader.graph.leaf_nodes())
    emit_post_migrate_signal(verbosity=0, interactive=False, db=connection.alias)


def _create_executor() -> MigrationExecutor:
    def check_deferred_constraints(action: str, *_: object) -> None:
        # All migrations share one transaction, and PostgreSQL cannot alter a table that has pending constraint checks.
        if action == "apply_success" and connection.vendor == "postgresql":
            connection.check_constraints()

    return MigrationExecutor(connection, progress_callback=check_deferred_constraints)


def _index_by_name(migrations: Iterable[MigrationKey]) -> dict[str, MigrationKey]:
    app_labels = get_exported_app_labels()
    return {f"{label}.{name}": (label, name) for label, name in migrations if label in app_labels}
