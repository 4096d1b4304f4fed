import dataclasses
import json
import tracemalloc
from collections import namedtuple
from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from types import MappingProxyType

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, SecretStr

from runtab.core.redaction import MAX_CONTENT_BYTES, mask_and_truncate, mask_json, serialize_value


def round_trip(value):
    encoded = serialize_value(value)
    assert len(encoded) <= MAX_CONTENT_BYTES
    return json.loads(encoded)


class Unrepresentable:
    def __repr__(self):
        raise RuntimeError

    def __getattr__(self, name):
        raise RuntimeError


class Query(BaseModel):
    text: str
    pin: SecretStr
    rows: Iterable[int] | None = None


@dataclasses.dataclass
class Login:
    user: str
    pin: str = dataclasses.field(repr=False)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (2**70, "1180591620717411303424"),
        ([10**5000], ["<int>"]),
        (float("nan"), None),
        ({"a\ud800": "b\udfff"}, {"a?": "b?"}),
        ({(1, 2): 3, None: 4}, {"(1, 2)": 3, "None": 4}),
        (Unrepresentable(), "<Unrepresentable>"),
        (b"\x89PNG", "<4 bytes>"),
        ({1}, [1]),
        (Decimal("0.10"), "0.10"),
        (date(2027, 1, 2), "2027-01-02"),
        (namedtuple("Point", "x y")(1, 2), {"x": 1, "y": 2}),
        (MappingProxyType({"a": 1}), {"a": 1}),
        (Login("bob", "1234"), {"user": "bob"}),
        (Query(text="q", pin="1234"), {"text": "q", "pin": "SecretStr('**********')"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_non_json_value_serializes_identically_on_fast_and_slow_paths(value, expected):
    assert round_trip(value) == expected
    assert round_trip([value, "\ud800"]) == [expected, "?"]


def test_serialized_value_does_not_retain_oversized_buffer():
    tracemalloc.start()
    results = [serialize_value({"n": number}) for number in range(1000)]
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 500 * len(results)


def test_serialization_does_not_consume_iterators():
    iterator = iter([1, 2])
    query = Query(text="q", pin="", rows=iter([3, 4]))
    round_trip([iterator, query])
    round_trip([iterator, query, "\ud800"])
    assert list(iterator) == [1, 2]
    assert list(query.rows) == [3, 4]


def test_reference_cycle_is_replaced_with_marker():
    cycle = {"name": "a"}
    cycle["self"] = cycle
    assert round_trip(cycle) == {"name": "a", "self": "… [cut: it contains itself]"}


def test_deep_nesting_is_replaced_with_marker():
    nested = []
    for _ in range(5000):
        nested = [nested]
    assert b"[cut: nested too deeply]" in serialize_value(nested)


@pytest.mark.parametrize("character", ["x", "語", "\x01"])
def test_truncated_text_keeps_prefix_and_reports_length(character):
    truncated = round_trip(character * 2_000_000)
    assert truncated.startswith(character * 3000)
    assert truncated.endswith("… [cut: 2,000,000 characters in all]")


def test_truncated_conversation_keeps_every_message():
    messages = [{"role": "tool", "content": f"{number} " + "word " * 50_000} for number in range(30)]
    *truncated, last = round_trip([*messages, {"role": "user", "content": "And now?"}])
    assert [message["role"] for message in truncated] == ["tool"] * 30
    assert [message["content"].split()[0] for message in truncated] == [str(number) for number in range(30)]
    assert last == {"role": "user", "content": "And now?"}


def test_truncated_list_keeps_both_ends():
    truncated = round_trip(list(range(100_000)))
    assert truncated == [*range(500), "… [cut: 99,000 items]", *range(99_500, 100_000)]


@pytest.mark.parametrize("secret", ["sk-" + "Q7" * 24, "postgres://app:" + "Q7" * 20 + "@db"])
@pytest.mark.parametrize("prefix", ["", "ghp_" + "a" * 1030 + " "])
def test_truncation_leaves_no_partial_secret(secret, prefix):
    """Masking an earlier secret shortens the text, which moves later text below the limit."""
    for start in range(120):
        assert "Q" not in mask_and_truncate(f"{prefix}{' ' * start}{secret}{' ' * 2000}", 80)


leaf_values = st.none() | st.integers() | st.floats() | st.text(st.characters()) | st.binary() | st.datetimes()


@given(st.recursive(leaf_values, lambda inner: st.lists(inner) | st.dictionaries(leaf_values, inner), max_leaves=12))
def test_serializing_and_masking_is_idempotent(value):
    masked = json.loads(mask_json(serialize_value(value)))
    assert json.loads(mask_json(serialize_value(masked))) == masked
