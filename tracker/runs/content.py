"""The storage format of step content: a zstd-compressed JSON object, keyed by span id, with secrets masked."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from compression import zstd
from typing import Any

import orjson

from runtab.core import redaction
from tracker.db import bulk
from tracker.runs.models import Content, Step

CONTENT_FIELDS = ("input", "output", "attributes")

type ContentBySpanId = dict[str, dict[str, Any]]


class _ThreadLocalCompressor(threading.local):
    """One compressor for each thread, because creating one costs more than compressing a small chunk."""

    def __init__(self) -> None:
        self.compress = zstd.ZstdCompressor(level=1).compress


_compressor = _ThreadLocalCompressor()


def compress_content(members: list[bytes]) -> bytes:
    """Return the value for `Content.data`. Each of `members` is the JSON text `"span id":{...}`."""
    document = b"{%b}" % b",".join(redaction.mask_json_members(members))
    return _compressor.compress(document, zstd.ZstdCompressor.FLUSH_FRAME)


def decompress_content(data: bytes | memoryview) -> ContentBySpanId:
    content_by_span_id: ContentBySpanId = orjson.loads(zstd.decompress(data))
    return content_by_span_id


def load_steps_content(steps: Iterable[Step]) -> dict[int, dict[str, Any]]:
    """Return the stored content of `steps`, which may belong to several runs, by step id."""
    steps_by_chunk: defaultdict[tuple[int, int], list[Step]] = defaultdict(list)
    for step in steps:
        if step.content_key:
            steps_by_chunk[step.run_id, step.content_key].append(step)
    content_by_step_id: dict[int, dict[str, Any]] = {}
    for run_id, key, data in bulk.select_by_keys(Content, ("run_id", "key", "data"), ("run_id", "key"), steps_by_chunk):
        chunk = decompress_content(data)
        content_by_step_id |= {
            step.id: chunk[step.span_id] for step in steps_by_chunk[run_id, key] if step.span_id in chunk
        }
    return content_by_step_id
