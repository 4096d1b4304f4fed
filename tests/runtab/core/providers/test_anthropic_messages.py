import pytest

from runtab.core.providers import anthropic_messages

MARKER = {"cache_control": {"type": "ephemeral"}}
TEXT_BLOCK = {"type": "text", "text": "Hello"}


def parse_request(content="Hello", **fields):
    body = {"model": "claude-sonnet-4-5", "messages": [{"role": "user", "content": content}], **fields}
    return anthropic_messages.parse_request(body)


@pytest.mark.parametrize(
    "fields",
    [
        MARKER,
        {"system": [TEXT_BLOCK | MARKER]},
        {"tools": [{"name": "add", "input_schema": {}} | MARKER]},
        {"content": [TEXT_BLOCK | MARKER]},
        {"content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT_BLOCK | MARKER]}]},
        {"content": [{"type": "document", "source": {"type": "content", "content": [TEXT_BLOCK | MARKER]}}]},
        {"content": [{"type": "text", "text": "lone surrogate \ud83d"} | MARKER]},
    ],
    ids=["body", "system", "tool", "block", "tool_result", "document", "surrogate"],
)
def test_cache_marker_at_any_position_allows_cache_writes(fields):
    assert parse_request(**fields).cache_write_keys == ("cache_write_tokens",)


def test_tool_parameter_named_cache_control_is_not_a_marker():
    tool = {"name": "fetch", "input_schema": {"properties": {"cache_control": {"type": "string"}}}}
    assert parse_request(tools=[tool]).cache_write_keys == ()
