"""The lookup keys through which the ledger finds other reports of a call."""

import pytest

from tests.support.otlp import export_spans, make_chat_span
from tracker.common.timestamps import HOUR_US, now_us


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("earlier_end_ms", [5000, -10])
def test_duplicates_that_start_in_adjacent_hours_count_once(api, earlier_end_ms, is_reversed):
    hour_start_ns = (now_us() // HOUR_US - 1) * HOUR_US * 1000

    def make_span(scope, start_ms, end_ms):
        return make_chat_span(
            scope=scope,
            startTimeUnixNano=hour_start_ns + start_ms * 10**6,
            endTimeUnixNano=hour_start_ns + end_ms * 10**6,
        )

    spans = [make_span("a", start_ms=-30_000, end_ms=earlier_end_ms), make_span("b", start_ms=5, end_ms=6)]
    for span in reversed(spans) if is_reversed else spans:
        export_spans(api, span)
    assert api.get_totals()["model_calls"] == 1
