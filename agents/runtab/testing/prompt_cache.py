"""The fake provider's prompt cache, which follows the rules of Anthropic's `cache_control`."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from runtab.testing.script import BYTES_PER_TOKEN, JsonObject, Reply, Request, ScriptedExchange, extract_text

LOOKBACK_BLOCKS = 20
_LIFETIMES_S = {"5m": 300, "1h": 3600}


class _Prefix(NamedTuple):
    """A prompt up to the end of one block."""

    key: int
    tokens: int
    ttl: str | None  # set if the block is a breakpoint


class _Entry(NamedTuple):
    used_at_s: float
    lifetime_s: int


class PromptCache:
    """Pass it to `Provider`, to bill each Messages API request for the cache reads and writes that it asks for.

    A prefix of fewer than `min_tokens` is not cached. `get_time_s` is the clock by which entries expire.
    """

    def __init__(self, min_tokens: int = 1024, get_time_s: Callable[[], float] = time.monotonic) -> None:
        self._min_tokens = min_tokens
        self._get_time_s = get_time_s
        self._entries: dict[int, _Entry] = {}
        self._lock = threading.Lock()

    def apply_to_reply(self, request: Request, reply: Reply) -> Reply:
        """Read and write the cache for `request`, and return `reply` with the resulting counts."""
        if request.api != "anthropic":
            return reply
        input_tokens = ScriptedExchange(request, reply).input_tokens
        prefixes = list(_iterate_prefixes(request, input_tokens))
        whole_prompt = prefixes[-1]
        prefixes[-1] = whole_prompt._replace(tokens=input_tokens, ttl=_get_ttl(request.body) or whole_prompt.ttl)
        with self._lock:
            read_tokens = self._read_longest_prefix(prefixes)
            written = [prefix for prefix in prefixes if prefix.tokens >= max(self._min_tokens, read_tokens + 1)]
            write_tokens_by_ttl = {prefix.ttl: prefix.tokens - read_tokens for prefix in written if prefix.ttl}
            for prefix in written:
                if prefix.ttl:
                    self._entries[prefix.key] = _Entry(self._get_time_s(), _LIFETIMES_S[prefix.ttl])
        return replace(
            reply,
            input_tokens=input_tokens,
            cache_read_tokens=read_tokens,
            cache_write_tokens=max(write_tokens_by_ttl.values(), default=0),
            cache_write_1h_tokens=write_tokens_by_ttl.get("1h", 0),
        )

    def _read_longest_prefix(self, prefixes: list[_Prefix]) -> int:
        """Renew the entries at or shortly before each breakpoint, and return the tokens of the longest."""
        now_s = self._get_time_s()
        read_tokens = 0
        for index, prefix in enumerate(prefixes):
            entry = self._entries.get(prefix.key)
            is_near_breakpoint = any(later.ttl for later in prefixes[index : index + LOOKBACK_BLOCKS])
            if entry and now_s - entry.used_at_s <= entry.lifetime_s and is_near_breakpoint:
                self._entries[prefix.key] = entry._replace(used_at_s=now_s)
                read_tokens = prefix.tokens
        return read_tokens


def _iterate_prefixes(request: Request, max_tokens: int) -> Iterator[_Prefix]:
    """Yield the prefix that ends with each block, in the cache's order: tools, system prompt, messages."""
    body = request.body
    blocks = list(body.get("tools") or ())
    tool_count = len(blocks)
    for content in (body.get("system") or [], *(message["content"] for message in body["messages"])):
        blocks += [{"type": "text", "text": content}] if isinstance(content, str) else content
    key = hash(request.model)
    size_bytes = 0
    for index, block in enumerate(blocks):
        block_json = json.dumps({name: value for name, value in block.items() if name != "cache_control"})
        key = hash((key, block_json))
        text = block_json if index < tool_count else block.get("text") or extract_text(block.get("content"))
        size_bytes += len(text.encode(errors="replace"))
        yield _Prefix(key, min(size_bytes // BYTES_PER_TOKEN, max_tokens), _get_ttl(block))


def _get_ttl(fields: JsonObject) -> str | None:
    return fields["cache_control"].get("ttl", "5m") if fields.get("cache_control") else None
