"""Encodes the set of agents that a step runs inside of, other than its own, as the text that steps and holds store."""

from collections.abc import Iterable
from functools import lru_cache

import orjson

from runtab.core.protocol_limits import MAX_ENCLOSING_AGENTS


def encode_agents(names: Iterable[str], own_agent: str) -> str:
    """Return `names` without `own_agent` as a sorted JSON array, or "" if none remains."""
    other_names = sorted(set(names) - {own_agent, ""})
    return orjson.dumps(other_names[:MAX_ENCLOSING_AGENTS]).decode() if other_names else ""


@lru_cache(maxsize=1024)
def decode_agents(encoded: str) -> tuple[str, ...]:
    return tuple(orjson.loads(encoded)) if encoded else ()


@lru_cache(maxsize=1024)
def merge_agents(first: str, second: str, added_agent: str, own_agent: str) -> str:
    """Return the union of two encoded sets and `added_agent`, without `own_agent`."""
    return encode_agents((*decode_agents(first), *decode_agents(second), added_agent), own_agent)


def encode_search_text(agent: str) -> str:
    """Return the text that every encoded set with `agent` contains."""
    return orjson.dumps(agent).decode()
