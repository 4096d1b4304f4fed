"""No cached column or result is stale, of another query or project, or modifiable."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from tests.support.segments import build_segments
from tests.support.steps import make_model_step, make_step_with_cost
from tracker.accounts.project_lock import get_project_state
from tracker.columnar import cache
from tracker.columnar.models import Segment
from tracker.columnar.segments import list_built_segments
from tracker.common.timestamps import DAY_US, HOUR_US, to_us
from tracker.db.transactions import read_snapshot
from tracker.ledger import reprice
from tracker.server import cache_warmer
from tracker.statements import lines
from tracker.usage import queries
from tracker.usage.frames import NameSearch

FIRST_US = to_us(datetime(2025, 2, 1, tzinfo=UTC))
BOUNDARIES_US = (FIRST_US, FIRST_US + DAY_US, FIRST_US + 2 * DAY_US)


@pytest.fixture
def query_costs(api, project, monkeypatch):
    """Store a call in each of two segments, and return a function that gives the cost in dollars by agent and `by`."""
    monkeypatch.setattr(cache, "_cache", cache.ColumnCache())
    api.send(make_step_with_cost(1, user="ann", tags=["team:core"], start_us=FIRST_US + 23 * HOUR_US))
    api.send(make_step_with_cost(2, user="bob", tags=["team:web"], start_us=FIRST_US + 25 * HOUR_US))
    build_segments(project, *BOUNDARIES_US)

    def query(by="user", **options):
        frame = queries.query_frame(get_project_state(project), None, None, ["agent", by], ["cost_nanos"], **options)
        return {key: cost_nanos // 10**9 for _, key, cost_nanos in frame.iterate_rows()}

    return query


def test_result_is_cached_separately_for_each_time_zone_and_search(query_costs):
    assert query_costs("day") == {FIRST_US: 1, FIRST_US + DAY_US: 2}
    assert query_costs("day", zone=ZoneInfo("Asia/Tokyo")) == {FIRST_US + 15 * HOUR_US: 3}
    assert query_costs() == {"ann": 1, "bob": 2}
    assert query_costs(search=NameSearch("BOB")) == {"bob": 2}
    assert query_costs("tag:team", search=NameSearch("team:w")) == {}
    assert query_costs("tag:team", search=NameSearch("team:w", includes_tag_keys=True)) == {"web": 2}


def test_cached_result_is_read_only(query_costs, project):
    frame = queries.query_frame(get_project_state(project), None, None, ["user"], ["cost_nanos"])
    for array in (*frame.keys.values(), *frame.amounts.values()):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


@pytest.mark.parametrize("are_segments_open", [False, True])
def test_segment_that_is_deleted_during_a_query_is_read_from_rollups(query_costs, monkeypatch, are_segments_open):
    """A write transaction on PostgreSQL sees the deletions that other transactions commit."""
    coverage = queries.find_coverage(Segment.objects.first().project_id, 0, queries.MAX_TIMESTAMP_US)
    if are_segments_open:
        cache.get_cache().open_segments(coverage.segments)
    Segment.objects.filter(start_us=FIRST_US).delete()
    monkeypatch.setattr(queries, "find_coverage", lambda *_: coverage)
    assert query_costs() == {"ann": 1, "bob": 2}


def test_coverage_is_not_reused_after_its_snapshot(query_costs, api):
    with read_snapshot():
        assert query_costs() == query_costs() == {"ann": 1, "bob": 2}
    api.send(make_step_with_cost(4, user="ann", start_us=FIRST_US))
    with read_snapshot():
        assert query_costs() == {"ann": 5, "bob": 2}


def test_warmer_loads_the_latest_segments_up_to_its_limit_and_evicts_deleted_ones(query_costs, monkeypatch):
    column_cache = cache.get_cache()
    with monkeypatch.context() as patches:
        patches.setattr(cache_warmer, "MAX_PRELOADED_BYTES", 1)
        cache_warmer.warm_caches()
    latest, earliest = column_cache.open_segments(list_built_segments())
    assert latest.arrays.keys() == latest.stored_keys
    assert not earliest.arrays

    cache_warmer.warm_caches()
    assert earliest.arrays.keys() == earliest.stored_keys
    assert query_costs() == {"ann": 1, "bob": 2}

    byte_count = column_cache.estimate_bytes()
    Segment.objects.filter(id=earliest.id).delete()
    cache_warmer.warm_caches()
    assert column_cache.estimate_bytes() == byte_count - earliest.byte_count


def test_statement_that_the_warmer_loaded_is_not_decoded_again(query_costs, api, monkeypatch):
    statement = api.post("/statements", {"month": "2025-02", "group_by": "user"})
    monkeypatch.setattr(cache, "_cache", cache.ColumnCache())
    cache_warmer.warm_caches()
    monkeypatch.delattr(lines, "decode_frame")
    assert api.get(f"/statements/{statement['id']}")["lines"] == statement["lines"]


def test_price_change_and_erasure_replace_cached_results(query_costs, api, project):
    api.send(make_model_step(None, 10**6, 0, "custom-model", user="ann", start_us=FIRST_US))
    build_segments(project, *BOUNDARIES_US)
    assert query_costs() == {"ann": 1, "bob": 2}

    api.post("/prices", {"model": "custom-model", "input_usd_per_million": "4", "output_usd_per_million": "4"})
    while reprice.advance_repricings():
        pass
    build_segments(project, *BOUNDARIES_US)
    assert query_costs() == {"ann": 5, "bob": 2}

    api.post("/erasures", {"user": "ann"})
    build_segments(project, *BOUNDARIES_US)
    assert "ann" not in query_costs()
    assert sorted(query_costs().values()) == [2, 5]
    assert query_costs(search=NameSearch("ann")) == {}
