import pytest

from tracker.ledger.run_row import RUN_MAPPER
from tracker.ledger.step_row import STEP_MAPPER
from tracker.runs.models import Run, Step
from tracker.runs.totals import TOTALS_COLUMNS


def get_column_names(model):
    return {field.column for field in model._meta.concrete_fields}


def test_step_row_maps_every_column():
    assert set(STEP_MAPPER.columns_with_id) == get_column_names(Step)


def test_run_row_maps_every_column_except_the_overrun_flag():
    assert set(RUN_MAPPER.columns_with_id) == get_column_names(Run) - {"overrun"}


@pytest.mark.parametrize("mapper", [STEP_MAPPER, RUN_MAPPER], ids=["step", "run"])
def test_each_value_maps_to_the_field_with_its_column_name(mapper):
    row = mapper.from_values(mapper.columns_with_id)  # each value is the name of its column
    for column in mapper.columns_with_id:
        assert getattr(row.totals if column in TOTALS_COLUMNS else row, column) == column
    assert mapper.to_values(row) == mapper.columns
