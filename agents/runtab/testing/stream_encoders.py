"""Encodes the events of a streamed response as wire frames."""

import json
import struct
from base64 import b64encode
from collections.abc import Iterable
from typing import NamedTuple
from zlib import crc32

from runtab.testing.script import JsonObject

_AWS_HEADERS = {b":content-type": b"application/json", b":message-type": b"event"}
_AWS_STRING_HEADER_TYPE = 7
_AWS_FRAME_OVERHEAD_BYTES = 16  # two lengths and two checksums


class EncodedStream(NamedTuple):
    content_type: str
    frames: list[bytes]


def encode_sse(events: Iterable[JsonObject], *, send_done: bool = False) -> EncodedStream:
    """Encode `events` as server-sent events. `send_done` appends the `[DONE]` sentinel."""
    frames = []
    for event in events:
        name_line = f"event: {event['type']}\n" if "type" in event else ""
        frames.append(f"{name_line}data: {json.dumps(event)}\n\n".encode())
    if send_done:
        frames.append(b"data: [DONE]\n\n")
    return EncodedStream("text/event-stream", frames)


def encode_aws_event_stream(events: Iterable[JsonObject]) -> EncodedStream:
    """Encode the `events` of a vendor's format as the chunks of a Bedrock InvokeModel stream."""
    return encode_aws_events(("chunk", {"bytes": b64encode(json.dumps(event).encode()).decode()}) for event in events)


def encode_aws_events(events: Iterable[tuple[str, JsonObject]]) -> EncodedStream:
    """Encode `events`, each a type and a payload, in the binary event stream format that Bedrock uses."""
    frames = []
    for event_type, event in events:
        headers = b"".join(
            struct.pack(f">B{len(name)}sBH", len(name), name, _AWS_STRING_HEADER_TYPE, len(value)) + value
            for name, value in (_AWS_HEADERS | {b":event-type": event_type.encode()}).items()
        )
        payload = json.dumps(event).encode()
        prelude = struct.pack(">II", len(headers) + len(payload) + _AWS_FRAME_OVERHEAD_BYTES, len(headers))
        frames.append(_append_crc32(_append_crc32(prelude) + headers + payload))
    return EncodedStream("application/vnd.amazon.eventstream", frames)


def _append_crc32(data: bytes) -> bytes:
    return data + struct.pack(">I", crc32(data))
