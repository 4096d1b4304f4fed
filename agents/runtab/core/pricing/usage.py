"""Usage counts, and how they nest inside one another."""

from collections.abc import Iterable

type Usage = dict[str, int]

# Maps each common usage key to the key whose count includes it. Children precede their parents.
PARENT_KEYS: dict[str, str | None] = {
    "cache_write_5m_tokens": "cache_write_tokens",
    "cache_write_1h_tokens": "cache_write_tokens",
    "cache_write_12h_tokens": "cache_write_tokens",
    "cache_write_tokens": "input_tokens",
    "cache_read_tokens": "input_tokens",
    "output_reasoning_tokens": "output_tokens",
    "input_tokens": None,
    "output_tokens": None,
    "web_searches": None,
}
_CHILD_KEYS = {
    parent_key: tuple(key for key in PARENT_KEYS if PARENT_KEYS[key] == parent_key)
    for parent_key in PARENT_KEYS.values()
    if parent_key
}
_TOTAL_KEYS = frozenset(("input_tokens", "output_tokens"))
CACHE_KEYS_BY_INPUT_KEY = {
    f"input_{modality}_tokens": f"cache_{modality}_read_tokens" for modality in ("text", "audio", "image", "video")
}
# A zero count of a cached modality shows that its overlap with the cache is known.
_KEYS_KEPT_IF_ZERO = _TOTAL_KEYS.union(CACHE_KEYS_BY_INPUT_KEY.values())


def sum_usage(usages: Iterable[Usage]) -> Usage:
    totals: Usage = {}
    for usage in usages:
        for key, count in usage.items():
            totals[key] = totals.get(key, 0) + count
    return totals


def normalize_usage_totals(usage: Usage) -> Usage:
    """Return `usage` with every total including its child counts, and without zero child counts.

    A total that is smaller than the sum of its children was reported without them, so they are added to it.
    """
    if usage.keys() <= _TOTAL_KEYS:
        return usage
    normalized = {key: count for key, count in usage.items() if count or key in _KEYS_KEPT_IF_ZERO}
    for parent_key, child_keys in _CHILD_KEYS.items():
        child_sum = sum(normalized.get(key, 0) for key in child_keys)
        if child_sum > normalized.get(parent_key, 0):
            normalized[parent_key] = normalized.get(parent_key, 0) + child_sum
    return normalized


def estimate_cached_modality_counts(usage: Usage) -> tuple[Usage, list[str]]:
    """Return a cache-read count for each input modality that lacks one, and the keys of those that are uncertain.

    Providers count cached tokens and audio tokens, but seldom those that are both. The minimum overlap is assumed.
    """
    cached_tokens = usage.get("cache_read_tokens", 0)
    if not cached_tokens:
        return {}, []
    unassigned_tokens = cached_tokens - sum(usage.get(key, 0) for key in CACHE_KEYS_BY_INPUT_KEY.values())
    overlaps = {}
    uncertain_keys = []
    for input_key, cache_key in CACHE_KEYS_BY_INPUT_KEY.items():
        if input_key in usage and cache_key not in usage:
            overlaps[cache_key] = max(0, cached_tokens + usage[input_key] - usage.get("input_tokens", 0))
            if overlaps[cache_key] < min(unassigned_tokens, usage[input_key]):
                uncertain_keys.append(cache_key)
    return overlaps, uncertain_keys
