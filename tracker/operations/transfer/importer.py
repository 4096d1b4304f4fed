"""Imports an export of this or any earlier release.

The rows are loaded into the schema that the export's migrations define, and then the later migrations are applied.
All of it is one transaction, schema changes included, so a bad file leaves the database unchanged.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import TextIO

from django.contrib.auth.models import User
from django.core.management.color import no_style
from django.db import DataError, IntegrityError, connection

from tracker.accounts.models import ApiKey
from tracker.db import bulk, sql
from tracker.db.transactions import write_transaction
from tracker.operations.transfer import schema, sequences
from tracker.operations.transfer.format import (
    FORMAT_VERSION,
    Header,
    ImportRejectedError,
    ModelClass,
    ProgressCallback,
    TableHeader,
    get_exported_models,
    get_fields_by_column,
)
from tracker.operations.transfer.reader import ExportReader
from tracker.runs.models import Run

SQLITE_CACHE_KIB = 32 * 1024
MAX_QUOTED_LENGTH = 100


def import_export_file(file: TextIO, on_progress: ProgressCallback, *, replace: bool = False) -> int:
    """Replace this install's data with the export in `file`, and return the number of rows.

    Raises ImportRejectedError if the file is invalid, or if the install is in use and `replace` is false.
    """
    reader = ExportReader(file)
    header = reader.read_header()
    migrations = _resolve_migrations(header)
    if connection.vendor == "sqlite":
        sql.run_query(f"PRAGMA cache_size = -{SQLITE_CACHE_KIB}")
    try:
        # SQLite's schema editor needs foreign keys to be off, and they cannot be turned off inside a transaction.
        with connection.constraint_checks_disabled(), write_transaction():
            if not replace and _is_install_in_use():
                raise ImportRejectedError("This install is already in use. To overwrite all its data, add --replace.")
            with schema.use_historical_schema(migrations) as registry:
                row_count = _load_tables(reader, get_exported_models(registry), header.rows, on_progress)
            if connection.vendor == "postgresql":
                sql.run_query(f"ANALYZE {', '.join(get_exported_models())}")
    except (DataError, IntegrityError) as error:
        raise ImportRejectedError(f"The database rejected the file's rows: {error}") from error
    return row_count


def _resolve_migrations(header: Header) -> list[schema.MigrationKey]:
    """Return the migrations that `header` lists, or reject the export if only a newer release can read it."""
    known_migrations = schema.get_known_migrations()
    unknown_migrations = [name for name in header.migrations if name not in known_migrations]
    if header.version > FORMAT_VERSION:
        requirement = f"format version {header.version}"
    elif unknown_migrations:
        requirement = f"the migration {unknown_migrations[0][:MAX_QUOTED_LENGTH]!r}"
    else:
        return [known_migrations[name] for name in header.migrations]
    raise ImportRejectedError(
        f"This export is from a newer release, runtab {header.release[:MAX_QUOTED_LENGTH]}. It needs {requirement}, "
        f"which this runtab ({version('runtab')}) does not have. Upgrade runtab, then import it again."
    )


def _is_install_in_use() -> bool:
    """Return whether the install has more than the project and the unused key that its first start creates."""
    return User.objects.exists() or Run.objects.exists() or ApiKey.objects.filter(last_used_us__gt=0).exists()


def _load_tables(
    reader: ExportReader, models_by_table: dict[str, ModelClass], total_count: int, on_progress: ProgressCallback
) -> int:
    """Replace the tables' rows with the rest of the file, which must have each table once. Return the row count."""
    _delete_all_rows(models_by_table.values())
    remaining_models = dict(models_by_table)
    loaded_count = 0
    with _defer_indexes(models_by_table.values()):
        while remaining_models:
            table_header = reader.read_table_header()
            model = _pop_model(remaining_models, table_header)
            fields = get_fields_by_column(model)
            columns = tuple(str(fields[name].column) for name in table_header.columns)
            for rows in reader.read_row_batches(table_header, model):
                bulk.insert_rows(model, columns, rows)
                loaded_count += len(rows)
                on_progress(loaded_count, total_count)
            sequences.advance_sequence(model, table_header.last_id)
        reader.check_end_of_file()
        connection.check_constraints()
    return loaded_count


def _delete_all_rows(models: Collection[ModelClass]) -> None:
    """Empty the tables of `models`, and those of their many-to-many fields, such as a user's groups."""
    tables = {model._meta.db_table for model in models}
    tables |= {field.m2m_db_table() for model in models for field in model._meta.many_to_many}
    # No `allow_cascade`: on SQLite it uses a cached graph of references, which schema changes do not invalidate.
    for statement in connection.ops.sql_flush(no_style(), sorted(tables)):
        sql.run_query(statement)


def _pop_model(remaining_models: dict[str, ModelClass], table_header: TableHeader) -> ModelClass:
    """Remove and return the model that `table_header` names, after checking its columns."""
    model = remaining_models.pop(table_header.table, None)
    if model is None:
        table = table_header.table[:MAX_QUOTED_LENGTH]
        raise ImportRejectedError(f"The table {table!r} is unknown, or is in the file twice.")
    expected_columns = get_fields_by_column(model)
    if sorted(table_header.columns) != sorted(expected_columns):
        raise ImportRejectedError(f"The columns of {table_header.table} must be: {', '.join(expected_columns)}.")
    return model


@contextmanager
def _defer_indexes(models: Collection[ModelClass]) -> Iterator[None]:
    """Drop the models' indexes, and recreate them after the block. One sort is much faster than row-by-row updates."""
    editor = connection.schema_editor()
    indexes = [(model, index) for model in models for index in model._meta.indexes]
    with connection.cursor() as cursor:
        for _, index in indexes:
            cursor.execute(f"DROP INDEX {editor.quote_name(index.name)}")
        yield
        for model, index in indexes:
            cursor.execute(str(index.create_sql(model, editor)))
