from runtab.testing import PromptCache, Reply
from runtab.testing.formats.anthropic import parse_request


def test_cache_follows_minimum_size_exact_prefix_and_renewed_lifetime():
    now_s = 0
    cache = PromptCache(get_time_s=lambda: now_s)
    for now_s, system, ttl, expected_counts in (  # noqa: B007
        (0, "a" * 4000, "5m", (0, 0, 0)),
        (0, "a" * 8000, "5m", (0, 2000, 0)),
        (299, "a" * 8000, "5m", (2000, 0, 0)),
        (598, "a" * 8000, "5m", (2000, 0, 0)),
        (598, "b" * 8000, "5m", (0, 2000, 0)),
        (899, "a" * 8000, "1h", (0, 2000, 2000)),
        (4000, "a" * 8000, "1h", (2000, 0, 0)),
    ):
        body = {
            "model": "claude-sonnet-4-5",
            "max_tokens": 10,
            "system": [{"type": "text", "text": system, "cache_control": {"type": "ephemeral", "ttl": ttl}}],
            "messages": [{"role": "user", "content": "Why?"}],
        }
        reply = cache.apply_to_reply(parse_request("/v1/messages", body), Reply("Because."))
        assert (reply.cache_read_tokens, reply.cache_write_tokens, reply.cache_write_1h_tokens) == expected_counts
        assert reply.input_tokens == len(system) // 4 + 1
