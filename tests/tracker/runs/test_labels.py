import pytest

from tracker.runs.labels import LabelSetField


def test_labels_are_stored_once_as_sorted_lines():
    encoded = LabelSetField.add_labels(LabelSetField.EMPTY, [("tool", "search"), ("agent", "bot")])
    assert encoded == "\nagent:bot\ntool:search\n"
    assert LabelSetField.add_labels(encoded, [("agent", "bot")]) == encoded


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [("tag", "team:core", True), ("tag", "team", False), ("tag", "Team:core", False), ("tool", "team:core", False)],
)
def test_has_label_matches_the_exact_kind_and_value(kind, value, expected):
    encoded = LabelSetField.add_labels(LabelSetField.EMPTY, [("tag", "team:core")])
    assert LabelSetField.has_label(encoded, kind, value) is expected


def test_newline_in_a_value_does_not_create_another_label():
    encoded = LabelSetField.add_labels(LabelSetField.EMPTY, [("tag", "a\ntool:b")])
    assert LabelSetField.get_values(encoded, "tag") == ["a tool:b"]
    assert LabelSetField.get_values(encoded, "tool") == []


def test_labels_beyond_the_maximum_length_are_dropped():
    tags = [f"{index:095}" for index in range(100)]  # each line has 100 characters
    encoded = LabelSetField.add_labels(LabelSetField.EMPTY, [("tag", tag) for tag in tags])
    assert LabelSetField.get_values(encoded, "tag") == tags[: LabelSetField.MAX_ENCODED_LENGTH // 100]
