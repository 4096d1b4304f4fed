"""Conversion between the ledger's row objects and the tuples that `db.bulk` reads and writes."""

from operator import itemgetter
from typing import Any

from django.db.models import Model
from msgspec import Struct
from msgspec.structs import astuple

from tracker.runs.totals import TOTALS_COLUMNS, Totals


class RowMapper[T: Struct]:
    """Maps the fields of `row_class` to the columns of `model` with the same names.

    The field `totals` maps to all of `TOTALS_COLUMNS`. Any other field that has no column is not stored, and is None in
    a loaded row. Accessing some thirty fields by name is slow, so the mapper derives their indexes from the names.
    """

    def __init__(self, row_class: type[T], model: type[Model]) -> None:
        field_names = row_class.__struct_fields__
        model_columns = [field.attname for field in model._meta.concrete_fields if not field.primary_key]
        scalar_columns = [column for column in model_columns if column in field_names]
        self.columns = (*scalar_columns, *TOTALS_COLUMNS)
        self.columns_with_id = (*self.columns, "id")

        self._row_class = row_class
        self._totals_index = field_names.index("totals")
        self._get_scalar_values = itemgetter(*map(field_names.index, scalar_columns))
        self._get_total_values = itemgetter(*map(self.columns.index, TOTALS_COLUMNS))
        # `from_values` appends the totals and a None to the column values, and selects each field's value from those.
        index_by_name = {name: index for index, name in enumerate((*self.columns_with_id, "totals"))}
        none_index = len(index_by_name)
        self._select_arguments = itemgetter(*(index_by_name.get(name, none_index) for name in field_names))

    def to_values(self, row: T) -> tuple[Any, ...]:
        """Return the values of `columns`."""
        field_values = astuple(row)
        values: tuple[Any, ...] = self._get_scalar_values(field_values) + field_values[self._totals_index]
        return values

    def from_values(self, values: tuple[Any, ...]) -> T:
        """Build a row from the values of `columns_with_id`."""
        totals = Totals.from_columns(self._get_total_values(values))
        return self._row_class(*self._select_arguments((*values, totals, None)))
