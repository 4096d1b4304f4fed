import pytest

from runtab.core import model_limits
from runtab.core.model_limits import find_model_limits


@pytest.mark.parametrize(
    ("model", "output_tokens"),
    [
        ("gpt-4o", 16_384),
        ("gpt-4o-2024-05-13", 4096),
        ("ft:gpt-4o-mini-2024-07-18:acme::1", 16_384),
        ("openai/GPT-5-mini", 128_000),
        ("gpt-5-pro", 272_000),
        ("gpt-5.2-chat-latest", 16_384),
        ("o3-mini", 100_000),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", 64_000),
        ("claude-opus-5-5", 128_000),
        ("models/gemini-2.5-flash", 65_536),
        ("gemini-2.5-flash-image", 32_768),
        ("gemini-2.5-flash-preview-tts", 16_384),
        ("gemini-2.5-flash-native-audio-preview-12-2025", 8192),
        ("gemini-3.1-flash-live-preview", 65_536),
        ("gpt-4o-mini-transcribe", 2000),
        ("us.amazon.nova-pro-v1:0", 10_000),
    ],
)
def test_model_is_found_under_each_spelling(model, output_tokens):
    assert find_model_limits(model).output_tokens == output_tokens


@pytest.mark.parametrize("model", ["", "house-model", "gpt-4.5-preview", "gpt-7", "gpt-5.9", "o1-mini"])
def test_unlisted_model_does_not_match_a_similar_name(model):
    assert find_model_limits(model) is None


def test_unlisted_model_is_bounded_by_the_largest_listed_output():
    rows = [row for rows in model_limits._LIMITS_BY_SOURCE.values() for row in rows]
    assert model_limits.get_model_limits("house-model").output_tokens == max(row[2] for row in rows)
