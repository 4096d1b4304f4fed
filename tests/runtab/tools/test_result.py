from datetime import date
from decimal import Decimal

import pytest
from mcp.types import CallToolResult, ImageContent, TextContent

from runtab.tools import collect_tools, tool

cycle = []
cycle.append(cycle)


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (None, "null"),
        (
            {"on": date(2027, 1, 2), "usd": Decimal("1.10"), "é": float("nan")},
            '{"on": "2027-01-02", "usd": "1.10", "é": "NaN"}',
        ),
        (b"caf\xc3\xa9\xff", "café\ufffd"),
        ("half \ud800", "half ?"),
        (cycle, "[[...]]"),
        (
            CallToolResult(content=[TextContent(text="A chart:"), ImageContent(data="AAAA", mime_type="image/png")]),
            "A chart:\n[image left out]",
        ),
    ],
    ids=range(6),
)
def test_result_is_converted_to_text(result, text):
    outcome = collect_tools(tool(lambda: result, name="get")).call("get")
    assert outcome.text == text
    assert outcome.failed is False


def test_exception_message_is_masked_and_truncated():
    def fetch():
        raise OSError("401 from /v1?api_key=abcdef123456 " + "x " * 10_000)

    text = collect_tools(fetch).call("fetch").text
    assert "abcdef123456" not in text
    assert len(text) < 2200


def test_result_that_raises_on_inspection_is_still_sent_to_model():
    class Unread:
        @property
        def content(self):
            raise RuntimeError("The response has not been read.")

        def __str__(self):
            return "a response"

    class Detached:
        def __repr__(self):
            raise RuntimeError("The session has closed.")

    results = [Unread(), {"row": Detached()}]
    tools = collect_tools(tool(lambda: results.pop(0), name="fetch"))
    outcomes = [tools.call("fetch", {}) for _ in range(2)]
    assert [outcome.value for outcome in outcomes] == ["a response", {"row": "<Detached>"}]
    assert not any(outcome.failed for outcome in outcomes)
