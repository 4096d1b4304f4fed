from datetime import UTC, datetime

from genai_prices import Usage
from genai_prices.data_snapshot import get_snapshot
from hypothesis import given, settings
from hypothesis import strategies as st

from runtab.core.money import to_nanos
from runtab.core.pricing.rate_table import build_rate_table
from runtab.core.pricing.rates import convert_model_price
from runtab.core.pricing.usage import normalize_usage_totals


@st.composite
def draw_usage(draw):
    counts = st.integers(0, 300_000)
    usage = {
        "cache_read_tokens": draw(counts),
        "cache_write_5m_tokens": draw(counts),
        "cache_write_1h_tokens": draw(counts),
        "output_reasoning_tokens": draw(counts),
        "web_searches": draw(st.integers(0, 5)),
    }
    usage["cache_write_tokens"] = usage["cache_write_5m_tokens"] + usage["cache_write_1h_tokens"] + draw(counts)
    usage["input_tokens"] = usage["cache_read_tokens"] + usage["cache_write_tokens"] + draw(counts)
    usage["output_tokens"] = usage["output_reasoning_tokens"] + draw(counts)
    return normalize_usage_totals(usage)


@settings(max_examples=3)
@given(draw_usage())
def test_rate_table_cost_equals_genai_prices_cost(usage):
    for provider in get_snapshot().providers:
        sample_interval = 1 if provider.id in ("openai", "anthropic", "google") else 15
        for model in provider.models[::sample_interval]:
            price = model.get_prices(datetime(2026, 6, 1, tzinfo=UTC))
            if rate_table := build_rate_table(convert_model_price(price)):
                expected_nanos = to_nanos(price.calc_price(Usage(**usage))["total_price"])
                assert rate_table.calculate_nanos(usage) == expected_nanos, model.id


def test_rate_table_cost_of_modalities_equals_genai_prices_cost():
    usage = {
        "input_tokens": 90_000,
        "cache_read_tokens": 20_000,
        "output_tokens": 9000,
        **{f"input_{modality}_tokens": 11_000 for modality in ("audio", "image", "video")},
        **{f"cache_{modality}_read_tokens": 3000 for modality in ("audio", "image", "video")},
        **{f"output_{modality}_tokens": 700 for modality in ("audio", "image", "video")},
    }
    models = [
        model
        for provider in get_snapshot().providers
        if provider.id in ("openai", "google")
        for model in provider.models
    ]
    for model in models:
        price = model.get_prices(datetime(2026, 6, 1, tzinfo=UTC))
        if rate_table := build_rate_table(convert_model_price(price)):
            expected_nanos = to_nanos(price.calc_price(Usage(**usage))["total_price"])
            assert rate_table.calculate_nanos(usage) == expected_nanos, model.id
