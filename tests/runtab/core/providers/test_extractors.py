"""The usage parsers agree with genai-prices' extractors, which take too long to import for the SDK to call."""

import pytest
from genai_prices.data_snapshot import get_snapshot

from runtab.core.providers import anthropic_usage, openai_chat, openai_responses

TOTAL_COUNTS = {"prompt_tokens": 9000, "input_tokens": 9000, "completion_tokens": 900, "output_tokens": 900}
PARSERS_BY_EXTRACTOR = {
    ("anthropic", "default"): anthropic_usage,
    ("anthropic", "chat"): openai_chat,
    ("openai", "chat"): openai_chat,
    ("openai", "responses"): openai_responses,
    ("azure", "chat"): openai_chat,
    ("deepseek", "chat"): openai_chat,
    ("groq", "default"): openai_chat,
    ("mistral", "default"): openai_chat,
    ("openrouter", "chat"): openai_chat,
    ("perplexity", "default"): openai_chat,
    ("perplexity", "responses"): openai_responses,
}


def build_usage(extractor):
    """Return a usage object with a count at every path that `extractor` reads."""
    usage = {}
    for index, mapping in enumerate(extractor.mappings):
        *parent_fields, field = [mapping.path] if isinstance(mapping.path, str) else mapping.path
        parent = usage
        for parent_field in parent_fields:
            parent = parent.setdefault(parent_field, {})
        parent[field] = TOTAL_COUNTS.get(field, 10 + index)
    return usage


@pytest.mark.parametrize(("provider_id", "api_flavor"), PARSERS_BY_EXTRACTOR)
def test_parser_reads_every_count_of_the_extractor(provider_id, api_flavor):
    [provider] = [provider for provider in get_snapshot().providers if provider.id == provider_id]
    [extractor] = [extractor for extractor in provider.extractors if extractor.api_flavor == api_flavor]
    usage = build_usage(extractor)
    _, expected = extractor.extract({"usage": usage})
    assert PARSERS_BY_EXTRACTOR[provider_id, api_flavor].parse_usage(usage).counts == vars(expected)
