"""The provider-independent form of a message, which steps record and input estimates measure."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from runtab.core.providers.json_utils import JsonObject, dump_json

# An attachment counts as this many bytes of text. A byte is at most one token, and typically a quarter of one.
IMAGE_BYTES = 6_000
MIN_FILE_BYTES = 40_000
MAX_FILE_BYTES = 400_000
_MIN_AUDIO_BYTES = 100
_INLINE_BYTES_PER_TEXT_BYTE = 20
_FRAMING_BYTES = 8


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON, or the free text of a custom tool


class Message:
    """One message of a conversation. `extra_bytes` is the size of everything but its texts and tool calls."""

    __slots__ = (
        "attachments_hash",
        "extra_bytes",
        "has_unknown_size",
        "is_error",
        "role",
        "texts",
        "tool_call_id",
        "tool_calls",
    )

    def __init__(self, role: str, text: str | None = None, tool_call_id: str | None = None) -> None:
        self.role = role
        self.tool_call_id = tool_call_id
        self.texts = [text] if text else []
        self.tool_calls: list[ToolCall] = []
        self.extra_bytes = _FRAMING_BYTES
        self.attachments_hash = 0
        self.has_unknown_size = False  # whether it has a part whose token count its size does not bound
        self.is_error = False  # a tool result that is flagged as a failure

    def add_tool_call(self, call_id: str | None, name: str | None, arguments: Any) -> None:
        if not isinstance(arguments, str):
            arguments = dump_json({} if arguments is None else arguments).decode()
        self.tool_calls.append(ToolCall(call_id or "", name or "", arguments))

    def add_attachment(self, kind: str, source: Any) -> None:
        """Add a placeholder and a size allowance for an attachment. `source` is its data, URL or file id."""
        encoded_source = dump_json(source)
        self.texts.append(f"[{kind}]")
        self.attachments_hash = hash((self.attachments_hash, encoded_source))
        if kind == "image":
            self.extra_bytes += IMAGE_BYTES
        elif kind == "audio" and (b'"data":' in encoded_source or b'"bytes":' in encoded_source):
            # A second of audio is at most 32 tokens, and at least 1,000 bytes of base64.
            self.extra_bytes += _MIN_AUDIO_BYTES + len(encoded_source) // _INLINE_BYTES_PER_TEXT_BYTE
        else:
            self.has_unknown_size = True
            inline_bytes = len(encoded_source) // _INLINE_BYTES_PER_TEXT_BYTE
            self.extra_bytes += min(max(MIN_FILE_BYTES, inline_bytes), MAX_FILE_BYTES)

    def add_hidden_part(self, part: Any) -> None:
        """Count the size of a part that the model reads but a step omits, such as reasoning or search results."""
        self.extra_bytes += len(dump_json(part))

    def get_size_bytes(self) -> int:
        text = "".join(self.texts)
        if self.tool_calls or self.tool_call_id:
            text = "".join((text, *map("".join, self.tool_calls), self.tool_call_id or ""))
        return self.extra_bytes + len(text if text.isascii() else text.encode(errors="replace"))

    def to_dict(self) -> JsonObject:
        """Return the message as a step records it."""
        fields: JsonObject = {"role": self.role, "content": "\n".join(self.texts)}
        if self.tool_calls:
            fields["tool_calls"] = [tool_call._asdict() for tool_call in self.tool_calls]
        if self.tool_call_id:
            fields["tool_call_id"] = self.tool_call_id
        return fields


def hash_prefixes(messages: Iterable[Message], seed: str | None = None) -> list[int]:
    """Return a list whose item at index `n` is the hash of `seed` and the content of the first `n` messages."""
    prefix_hash = hash(seed)
    hashes = [prefix_hash]
    for message in messages:
        prefix_hash = hash((prefix_hash, message.role, message.tool_call_id, message.extra_bytes, tuple(message.texts)))
        if message.tool_calls or message.attachments_hash:
            prefix_hash = hash((prefix_hash, message.attachments_hash, *message.tool_calls))
        hashes.append(prefix_hash)
    return hashes


def sum_size_bytes(messages: Iterable[Message]) -> int:
    return sum([message.get_size_bytes() for message in messages])


def count_attachments(messages: Iterable[Message], kind: str) -> int:
    return sum(message.texts.count(f"[{kind}]") for message in messages if message.attachments_hash)


def merge_assistant_messages(parts: Iterable[Message]) -> list[Message]:
    """Return the texts and tool calls of `parts` as one assistant message, or no message if there are none."""
    message = Message("assistant")
    for part in parts:
        message.texts += part.texts
        message.tool_calls += part.tool_calls
    return [message] if message.texts or message.tool_calls else []
