from itertools import batched

import pytest
from django.db import DataError

from tracker.accounts.project_lock import lock_project
from tracker.db import bulk
from tracker.db.transactions import write_transaction
from tracker.runs.models import Agent, Content

SPECIAL_NAMES = ['"quoted"', "back\\slash", "\\u0000", "\\N", "null", "", "%s ? $1", "tab\tlf\ncr\r", "é 🙂 \u2028"]
AGENT_COLUMNS = ("project_id", "name")
CONTENT_COLUMNS = ("project_id", "run_id", "key", "ended_us", "size", "data")


@pytest.mark.parametrize("batch_size", [1, len(SPECIAL_NAMES)])
def test_special_characters_round_trip_at_any_batch_size(project, batch_size):
    for names in batched(SPECIAL_NAMES, batch_size, strict=True):
        rows = [(project.id, name) for name in names]
        with lock_project(project.id):
            bulk.insert_rows(Agent, AGENT_COLUMNS, rows)
        bulk.insert_missing_rows(Agent, AGENT_COLUMNS, rows)
        assert sorted(bulk.select_by_keys(Agent, AGENT_COLUMNS, AGENT_COLUMNS, rows)) == sorted(rows)
    assert sorted(Agent.objects.values_list("name", flat=True)) == sorted(SPECIAL_NAMES)


@pytest.mark.parametrize("row_count", [1, 700])
def test_bytes_and_64_bit_extremes_round_trip(project, row_count):
    rows = [(project.id, index, 2**63 - 1 - index, -(2**63), 0, bytes(range(256))) for index in range(row_count)]
    bulk.insert_rows(Content, CONTENT_COLUMNS, rows)
    stored_rows = Content.objects.order_by("id").values_list(*CONTENT_COLUMNS)
    assert [(*integers, bytes(data)) for *integers, data in stored_rows] == rows


def test_key_longer_than_its_column_matches_nothing(project):
    Agent.objects.create(project=project, name="x" * 200)
    assert bulk.select_by_keys(Agent, ("id",), ("name",), [("x" * 201,)]) == []


def test_queued_writes_are_atomic(project):
    updated = Agent.objects.create(project=project, name="a")
    deleted = Agent.objects.create(project=project, name="b")

    def write_batch(should_fail):
        with lock_project(project.id):
            bulk.insert_rows(Agent, AGENT_COLUMNS, [(project.id, "new")])
            bulk.update_rows(Agent, ("name", "suspended"), [("renamed", True, updated.id)])
            bulk.delete_rows(Agent, [deleted.id])
            if should_fail:
                raise RuntimeError("roll back")

    with pytest.raises(RuntimeError, match="roll back"):
        write_batch(should_fail=True)
    assert set(Agent.objects.values_list("name", flat=True)) == {"a", "b"}
    write_batch(should_fail=False)
    assert dict(Agent.objects.values_list("name", "suspended")) == {"new": False, "renamed": True}


@pytest.mark.postgres
@pytest.mark.parametrize("row_count", [1, 100])
def test_integer_overflow_raises_instead_of_wrapping(project, row_count):
    with pytest.raises(DataError), write_transaction():
        bulk.insert_rows(Content, CONTENT_COLUMNS, [(project.id, 1, 1, 1, 2**32 + 1, b"")] * row_count)
