"""An index whose columns depend on the database."""

from collections.abc import Sequence
from typing import Any

from django.db import models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.backends.ddl_references import Statement


class SqliteCoveringIndex(models.Index):
    """An index on `fields`. On SQLite it also has `covered_fields`, so that a scan of them does not read the table.

    PostgreSQL limits the size of an index entry, and reads the table for recently changed rows in any case.
    """

    def __init__(self, *, fields: Sequence[str], covered_fields: Sequence[str], name: str) -> None:
        super().__init__(fields=list(fields), name=name)
        self.covered_fields = list(covered_fields)

    def create_sql(
        self, model: type[models.Model], schema_editor: BaseDatabaseSchemaEditor, using: str = "", **kwargs: Any
    ) -> Statement:
        covered_fields = self.covered_fields if schema_editor.connection.vendor == "sqlite" else []
        index = models.Index(fields=[*self.fields, *covered_fields], name=self.name)
        return index.create_sql(model, schema_editor, using, **kwargs)

    def deconstruct(self) -> tuple[str, Sequence[Any], dict[str, Any]]:
        path, args, kwargs = super().deconstruct()
        return path, args, {**kwargs, "covered_fields": self.covered_fields}
