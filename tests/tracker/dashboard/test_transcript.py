import pytest

from tracker.dashboard.transcript import Message, ToolCall, parse_messages

MESSAGE = {
    "role": "assistant",
    "content": [{"type": "text", "text": "Hi"}, 7],
    "tool_calls": [{"function": {"name": "search", "arguments": "{}"}}],
    "extra": 1,
}


def test_parsed_message_keeps_every_field():
    assert parse_messages(MESSAGE) == [
        Message(
            role="assistant",
            text="Hi\n\n7",
            tool_calls=[ToolCall(name="search", arguments="{}")],
            extra_json='{\n  "extra": 1\n}',
        )
    ]


@pytest.mark.parametrize("content", [[MESSAGE, "text"], {"role": 1}, None])
def test_content_that_is_not_a_conversation_has_no_messages(content):
    assert parse_messages(content) == []
