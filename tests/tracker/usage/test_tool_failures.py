from string import ascii_uppercase
from unittest.mock import Mock

import pytest

from tests.support.pages import get_page_url, sign_in_as
from tests.support.segments import build_segments
from tests.support.steps import make_agent_step, make_tool_step
from tracker.common.timestamps import DAY_US, MINUTE_US, now_us
from tracker.usage.insights import tool_failures
from tracker.usage.insights.message_templates import find_templates

CITIES = ["New York", "São Paulo", "San Luis Obispo", "St. John's", *(f"{letter}ville" for letter in ascii_uppercase)]


def make_failure(error_type, message, **fields):
    return make_tool_step(status="error", error_type=error_type, error_message=message, **fields)


@pytest.mark.parametrize(
    ("messages", "expected_templates"),
    [
        ([f"No forecast for {city} within 30 s" for city in CITIES], {"No forecast for * within * s"}),
        ([f"{city} not found" for city in CITIES], {"* not found"}),
        ([f"Unknown city: '{city}'" for city in CITIES[:3]], {"Unknown city: *"}),
        ([f"no order {number}" for number in (404, 123, 81723)], {"no order *"}),
        (["connection refused", "connection reset"], {"connection refused", "connection reset"}),
        (
            [f"HTTP {code} for https://example.com/{city[:3]}" for code in (429, 503) for city in CITIES[:3]],
            {"HTTP 429 for *", "HTTP 503 for *"},
        ),
        (
            [message for city in CITIES for message in (f"{city} has no station", f"Quota for {city} is used up")],
            {"* has no station", "Quota for * is used up"},
        ),
        (["", "?"], {"", "?"}),
    ],
)
def test_messages_are_grouped_by_their_constant_words(messages, expected_templates):
    assert set(find_templates(messages).values()) == expected_templates


def test_every_class_is_counted_even_if_only_latest_failures_are_read(api, project, monkeypatch):
    api.send(*(make_failure("Timeout", f"{city} did not answer") for city in CITIES))
    api.send(*(make_failure("KeyError", f"no city {city}", start_us=now_us() - MINUTE_US) for city in CITIES[:9]))
    api.send(make_failure("Rare", "once", start_us=now_us() - MINUTE_US))
    monkeypatch.setattr(tool_failures, "SAMPLE_SIZE", 20)
    monkeypatch.setattr(tool_failures, "MAX_CLASSES", 2)
    tool = api.get("/insights/tool", name="search")
    assert tool["failure_classes"] == [
        {"error_type": "Timeout", "count": 30, "ungrouped_count": 10},
        {"error_type": "KeyError", "count": 9, "ungrouped_count": 0},
    ]
    assert {group["template"]: group["count"] for group in tool["failure_groups"]} == {
        "* did not answer": 20,
        "no city *": 9,
    }
    text = sign_in_as(project).get(get_page_url("tools", project, name="search")).text
    assert "The 2 most frequent of 3 error types" in text
    assert "Rarer or older messages" in text


def test_failure_counts_are_exact_whether_or_not_segments_have_every_failure(api, project, monkeypatch):
    def get_time_us(days_ago):
        return (now_us() // DAY_US - days_ago) * DAY_US

    def get_counts():
        classes = api.get("/insights/tool", name="search", period="7d")["failure_classes"]
        return {entry["error_type"]: entry["count"] for entry in classes}

    monkeypatch.setattr(tool_failures, "SAMPLE_SIZE", 1)
    count_rows = Mock(wraps=tool_failures._count_rows)
    monkeypatch.setattr(tool_failures, "_count_rows", count_rows)
    boundaries_us = [get_time_us(days_ago) for days_ago in (8, 5, 3, 1)]
    api.send(*(make_failure("Timeout", "late", start_us=get_time_us(days_ago)) for days_ago in (7, 4, 4, 2)))
    api.send(make_failure("Recent", "in no segment"))
    api.send(make_tool_step(None, "other", status="error", error_type="Timeout", start_us=get_time_us(4)))
    run = make_agent_step(start_us=get_time_us(2))
    api.send(run, make_tool_step(run, status="error", error_type="Recent", start_us=now_us()))
    build_segments(project, *boundaries_us)
    assert get_counts() == {"Timeout": 3, "Recent": 2}
    assert [call.args[0].count() for call in count_rows.call_args_list] == [2]

    old_run = make_agent_step(start_us=get_time_us(20))
    api.send(old_run, make_tool_step(old_run, status="error", error_type="OldRun", start_us=get_time_us(4)))
    build_segments(project, *boundaries_us)
    assert get_counts() == {"Timeout": 3, "Recent": 2, "OldRun": 1}
