import pytest

from runtab.core.names import MAX_NAME_LENGTH, normalize_name


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (None, ""),
        ("  bot \n", "bot"),
        ("café 🙂", "café 🙂"),
        ("a\0b", "a\ufffdb"),
        ("a\ud800b", "a?b"),
        ("x" * 500, "x" * MAX_NAME_LENGTH),
    ],
    ids=["none", "whitespace", "unicode", "nul", "surrogate", "long"],
)
def test_name_is_normalized_to_storable_text(text, expected):
    assert normalize_name(text) == expected
    assert normalize_name(expected) == expected
