"""The database work to ingest a long run in small batches is linear in the size of the run."""

from collections import Counter
from itertools import batched
from unittest.mock import Mock

import pytest

from tests.support.otlp import export_spans, make_agent_span, make_chat_span, make_span, make_tool_span
from tracker.db import postgres, sql, sqlite
from tracker.ledger import call_matching
from tracker.ledger.verify import find_mismatches

BATCH_SIZE = 20


def generate_turn_spans(root, count):
    """Yield the spans of `count` turns: a parent, a model call reported twice, and a tool call. All usage is equal."""
    for index in range(count):
        start_ns = root["startTimeUnixNano"] - (count - index) * 2 * 10**9
        turn = make_span("turn", parent=root, startTimeUnixNano=start_ns, endTimeUnixNano=start_ns + 10**9)
        yield from (make_chat_span(turn), make_chat_span(turn, scope="second"), make_tool_span(turn), turn)


def export_in_batches(api, spans):
    for batch in batched(spans, BATCH_SIZE, strict=False):
        export_spans(api, *batch)


def measure_database_work(api, monkeypatch, turn_count, root_first):
    """Ingest a run of `turn_count` turns, and return the index of statements run and of rows read."""
    root = make_agent_span(
        f"bot {turn_count}", None, {"user.id": "acme", "gen_ai.usage.input_tokens": 1000 * turn_count}
    )
    root["startTimeUnixNano"] -= turn_count * 10**11  # so that the two runs' calls are not deduplicated
    spans = (
        [root, *generate_turn_spans(root, turn_count)] if root_first else [*generate_turn_spans(root, turn_count), root]
    )
    counters = Counter()

    def wrap_with_counter(execute):
        def execute_and_count(*arguments, **options):
            rows = execute(*arguments, **options)
            counters.update({"statements": 1, "rows read": len(rows)})
            return rows

        return execute_and_count

    with monkeypatch.context() as patch:
        for module, name in ((sql, "run_query"), (sqlite, "run_query"), (postgres, "run_query"), (sqlite, "_execute")):
            patch.setattr(module, name, wrap_with_counter(getattr(module, name)))
        export_in_batches(api, spans)
    return counters


@pytest.mark.parametrize("root_first", [True, False])
def test_database_work_is_linear_in_step_count(api, monkeypatch, root_first):
    short_run = measure_database_work(api, monkeypatch, 50, root_first)
    long_run = measure_database_work(api, monkeypatch, 500, root_first)
    for counter_name in ("statements", "rows read"):
        assert 5 * short_run[counter_name] < long_run[counter_name] < 11.5 * short_run[counter_name], counter_name
    assert api.get_groups("agent", "model_calls") == {"bot 50": 50, "bot 500": 500}
    assert list(find_mismatches()) == []


def test_concurrent_calls_with_equal_usage_need_one_comparison_per_duplicate(api, monkeypatch):
    compare = Mock(wraps=call_matching.may_be_duplicates)
    monkeypatch.setattr(call_matching, "may_be_duplicates", compare)
    root = make_agent_span()
    spans = [make_chat_span(root, {"gen_ai.response.id": f"r{n}"}, scope=scope) for n in range(200) for scope in "ab"]
    export_in_batches(api, spans)
    assert (api.get_totals()["model_calls"]) == (200)
    assert (compare.call_count) == (200)
