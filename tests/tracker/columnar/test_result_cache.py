import numpy as np
import pytest

from tracker.columnar import result_cache


@pytest.mark.parametrize(("limit_name", "limit"), [("MAX_RESULT_BYTES", 25), ("MAX_RESULT_COUNT", 2)])
def test_least_recently_used_result_is_evicted_at_each_limit(monkeypatch, limit_name, limit):
    monkeypatch.setattr(result_cache, limit_name, limit)
    cache = result_cache.ResultCache()
    arrays = [np.zeros(5, np.int8)] * 2
    for key in "aab":
        cache.add_result(key, arrays)
    assert cache.get_result("a") is arrays
    cache.add_result("c", arrays)
    cache.add_result("oversized", [np.zeros(result_cache.MAX_RESULT_BYTES + 1, np.int8)])
    assert [key for key in ("a", "b", "c", "oversized") if cache.get_result(key)] == ["a", "c"]
