"""Splits the bytes of a stream into frames, independently of chunk boundaries, and decodes each frame's event."""

import re
from abc import ABC, abstractmethod
from base64 import b64decode
from typing import Any

from runtab.core.providers.json_utils import parse_json

_BLANK_LINE = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_MAX_BLANK_LINE_BYTES = 4
# As integers, because `in` finds an integer in bytes many times faster than a substring.
_CARRIAGE_RETURN = ord("\r")
_OPEN_BRACE = ord("{")

_AWS_PRELUDE_BYTES = 12
_AWS_CHECKSUM_BYTES = 4
# The name, the type byte of a string, 2 bytes of length, and the value, which ends at the next header's length byte.
_AWS_TYPE_HEADER = re.compile(rb":(event|exception)-type\x07..(\w+)", re.DOTALL)


class StreamDecoder(ABC):
    """Returns frames byte for byte, so that the caller can forward them."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def split_frames(self, chunk: bytes) -> list[bytes]:
        """Return the frames that `chunk` completes, and buffer the remainder."""
        scanned_bytes = len(self._buffer)
        self._buffer += chunk
        frames = []
        start = 0
        while end := self._find_frame_end(start, scanned_bytes):
            frames.append(bytes(self._buffer[start:end]))
            start = end
        del self._buffer[:start]
        return frames

    @property
    def has_partial_frame(self) -> bool:
        return bool(self._buffer)

    def get_final_frame(self) -> bytes:
        """Return the unterminated frame at the end of the stream if the format allows one, and otherwise b""."""
        return b""

    @abstractmethod
    def decode_event(self, frame: bytes) -> Any:
        """Return the JSON value in `frame`, or None if it has none."""

    @abstractmethod
    def _find_frame_end(self, start: int, scanned_bytes: int) -> int:
        """Return the end offset of the frame at `start`, or 0 if it is incomplete.

        No frame ends within the first `scanned_bytes` of the buffer.
        """


class ServerSentEventDecoder(StreamDecoder):
    """Decodes `text/event-stream`, in which a blank line ends each frame."""

    def split_frames(self, chunk: bytes) -> list[bytes]:
        # The common case: the chunk is exactly one frame.
        if (
            not self._buffer
            and chunk.endswith(b"\n\n")
            and _CARRIAGE_RETURN not in chunk
            and chunk.find(b"\n\n") == len(chunk) - 2
        ):
            return [chunk]
        return super().split_frames(chunk)

    def get_final_frame(self) -> bytes:
        return bytes(self._buffer)  # a server may omit the last blank line

    def decode_event(self, frame: bytes) -> Any:
        lines = frame.splitlines()
        if len(lines) == 2 and frame.startswith(b"data: {") and not lines[1]:  # the common case: one line of data
            return parse_json(frame.removeprefix(b"data: "))
        data = bytearray()
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"data":
                data += value
        return parse_json(data) if _OPEN_BRACE in data else None

    def _find_frame_end(self, start: int, scanned_bytes: int) -> int:
        match = _BLANK_LINE.search(self._buffer, max(start, scanned_bytes - _MAX_BLANK_LINE_BYTES + 1))
        return match.end() if match else 0


class AwsEventStreamDecoder(StreamDecoder):
    """Decodes `application/vnd.amazon.eventstream`.

    A frame is a prelude (4 bytes each of frame length, headers length and checksum), the headers, a JSON payload
    and a checksum.
    """

    def decode_event(self, frame: bytes) -> Any:
        """Return the event in an InvokeModel chunk, or else the payload under its event type or under `error`."""
        payload_offset = _AWS_PRELUDE_BYTES + int.from_bytes(frame[4:8])
        payload = parse_json(frame[payload_offset:-_AWS_CHECKSUM_BYTES]) or {}
        if "bytes" in payload:
            return parse_json(b64decode(payload["bytes"]))
        match = _AWS_TYPE_HEADER.search(frame, _AWS_PRELUDE_BYTES, payload_offset)
        if match and match[1] == b"event":
            return {match[2].decode(): payload}
        return {"error": {"type": match[2].decode() if match else "EventStreamError", **payload}}

    def _find_frame_end(self, start: int, scanned_bytes: int) -> int:
        frame_length = int.from_bytes(self._buffer[start : start + 4])
        end = start + max(frame_length, _AWS_PRELUDE_BYTES + _AWS_CHECKSUM_BYTES)
        return end if end <= len(self._buffer) else 0


class JsonLinesDecoder(StreamDecoder):
    """Decodes a file with one JSON object on each line. A file that starts with anything else has no frames."""

    def __init__(self) -> None:
        super().__init__()
        self._first_byte = b""

    def split_frames(self, chunk: bytes) -> list[bytes]:
        self._first_byte = self._first_byte or chunk[:1]
        return super().split_frames(chunk) if self._first_byte == b"{" else []

    def get_final_frame(self) -> bytes:
        return bytes(self._buffer)

    def decode_event(self, frame: bytes) -> Any:
        return parse_json(frame)

    def _find_frame_end(self, start: int, scanned_bytes: int) -> int:
        return self._buffer.find(b"\n", max(start, scanned_bytes)) + 1


def create_stream_decoder(content_type: str) -> StreamDecoder:
    """Return a decoder for a streamed response with the Content-Type header `content_type`."""
    return AwsEventStreamDecoder() if "amazon" in content_type else ServerSentEventDecoder()
