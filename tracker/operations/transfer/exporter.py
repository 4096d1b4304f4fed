"""Generates an export from a snapshot of the database, in constant memory and without blocking writers."""

from base64 import b64encode
from collections.abc import Iterator
from importlib.metadata import version
from itertools import batched
from typing import Any

import orjson
from django.utils import timezone

from tracker.db.transactions import read_snapshot
from tracker.operations.transfer import schema, sequences
from tracker.operations.transfer.format import (
    FORMAT_VERSION,
    Header,
    ModelClass,
    ProgressCallback,
    TableHeader,
    get_exported_models,
    get_fields_by_column,
    has_binary_column,
)

BATCH_SIZE = 2000
BINARY_BATCH_SIZE = 50  # for tables with a binary column, whose rows can be large


def generate_export(on_progress: ProgressCallback) -> Iterator[bytes]:
    """Yield the export in chunks of whole lines."""
    with read_snapshot():
        row_counts = {model: model._base_manager.count() for model in get_exported_models().values()}
        header = Header(
            format="runtab-export",
            version=FORMAT_VERSION,
            release=version("runtab"),
            exported_at=timezone.now(),
            migrations=schema.get_applied_migrations(),
            rows=sum(row_counts.values()),
        )
        yield _encode_line(header.model_dump())
        exported_count = 0
        for model, row_count in row_counts.items():
            table_header = TableHeader(
                table=model._meta.db_table,
                columns=list(get_fields_by_column(model)),
                rows=row_count,
                last_id=sequences.get_last_id(model),
            )
            yield _encode_line(table_header.model_dump())
            for rows in _read_row_batches(model):
                yield b"".join(map(_encode_line, rows))
                exported_count += len(rows)
                on_progress(exported_count, header.rows)


def _read_row_batches(model: ModelClass) -> Iterator[tuple[tuple[Any, ...], ...]]:
    fields = get_fields_by_column(model)
    batch_size = BINARY_BATCH_SIZE if has_binary_column(model) else BATCH_SIZE
    rows = model._base_manager.order_by("pk").values_list(*fields).iterator(batch_size)
    return batched(rows, batch_size, strict=False)


def _encode_line(value: object) -> bytes:
    return orjson.dumps(value, default=_encode_base64, option=orjson.OPT_APPEND_NEWLINE)


def _encode_base64(data: bytes) -> str:
    return b64encode(data).decode()
