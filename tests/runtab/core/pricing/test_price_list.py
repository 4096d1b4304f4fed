from datetime import UTC, datetime

import pytest

from runtab.core.money import to_usd
from runtab.core.pricing.price_list import UNPRICED, Price, PriceList, Rule
from runtab.core.pricing.usage import normalize_usage_totals

MILLION_INPUT_TOKENS = {"input_tokens": 10**6}
SONNET = "anthropic.claude-sonnet-4-5-20250929-v1:0"
GPT_4O_RULES = [Rule("gpt-4o", rates={"input_mtok": "1", "output_mtok": "1"})]


def calculate_price(model, usage=MILLION_INPUT_TOKENS, date="2026-06-01", rules=(), **call_fields):
    at_us = int(datetime.fromisoformat(date).replace(tzinfo=UTC).timestamp() * 10**6)
    call = {"model": model, "usage": normalize_usage_totals(usage), **call_fields}
    return PriceList(rules).calculate_price(call, at_us)


def calculate_usd(*args, **kwargs):
    return to_usd(calculate_price(*args, **kwargs).nanos)


@pytest.mark.parametrize(
    ("provider", "model", "priced_as"),
    [
        ("aws.bedrock", f"us.{SONNET}", f"aws/regional.{SONNET}"),
        ("anthropic", f"global.{SONNET}", f"aws/global.{SONNET}"),
        ("", f"arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.{SONNET}", f"aws/regional.{SONNET}"),
        ("litellm", f"bedrock/us.{SONNET}", f"aws/regional.{SONNET}"),
        ("aws.bedrock", "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abc123", ""),
        ("", "claude-3-haiku@20240307", "anthropic/claude-3-haiku"),
        ("gcp.gen_ai", "models/gemini-2.5-pro", "google/gemini-2.5-pro"),
        ("", "projects/p/locations/l/publishers/google/models/gemini-2.5-pro", "google/gemini-2.5-pro"),
        ("azure.ai.inference", "gpt-4o", "azure/gpt-4o"),
        ("x_ai", "grok-3", "x-ai/grok-3"),
        ("openai", "deepseek-chat", "deepseek/deepseek-chat"),
        ("openai", "anthropic/claude-sonnet-4.5", "openrouter/anthropic/claude-sonnet-4.5"),
        ("openrouter", "anthropic/claude-sonnet-4.5", "openrouter/anthropic/claude-sonnet-4.5"),
        ("", "openai/gpt-4o", "openai/gpt-4o"),
        ("strands-agents", "GPT-4o-2024-08-06", "openai/gpt-4o"),
        ("openai.responses", "openai:gpt-4o", "openai/gpt-4o"),
        ("ollama", "deepseek-r1", ""),
        ("openai", "deepseek-r1:8b", ""),
        ("", "deepseek-r1:latest", ""),
        ("litellm", "ollama/mistral-large", ""),
        ("github-copilot", "gpt-4o", ""),  # listed, but with no rates
        ("openai", "made-up", ""),
    ],
)
def test_model_spelling_resolves_to_its_catalog_entry(provider, model, priced_as):
    assert calculate_price(model, provider=provider).priced_as == priced_as


def test_response_model_takes_precedence_over_alias_of_deployment_name():
    rules = [Rule("team-chat", alias_of="gpt-4o-mini")]
    assert calculate_usd("gpt-4o", request_model="team-chat", rules=rules) == "2.5"
    assert calculate_usd("team-chat", rules=rules) == "0.15"


def test_unknown_response_model_is_priced_as_request_model():
    assert calculate_usd("ft-1234", request_model="gpt-4o") == "2.5"


def test_override_of_request_model_does_not_apply_to_fallback_model():
    rules = [Rule(model, rates={"input_mtok": "1"}) for model in ("gpt-4o", "team-chat")]
    assert calculate_usd("gpt-4o-mini-2024-07-18", request_model="gpt-4o", rules=rules) == "0.15"
    assert calculate_usd("gpt-4o-mini-2024-07-18", request_model="team-chat", rules=rules) == "1"


def test_one_hour_cache_writes_cost_more():
    usage = {"input_tokens": 100_000, "cache_write_tokens": 100_000}
    assert calculate_usd("claude-sonnet-4-5", usage) == "0.375"
    assert calculate_usd("claude-sonnet-4-5", usage | {"cache_write_1h_tokens": 100_000}) == "0.6"


def test_total_input_selects_the_tier_for_every_count():
    other_counts = {"cache_read_tokens": 190_000, "output_tokens": 1000}
    assert calculate_usd("claude-sonnet-4-5", {"input_tokens": 200_000, **other_counts}) == "0.102"
    assert calculate_usd("claude-sonnet-4-5", {"input_tokens": 200_001, **other_counts}) == "0.196506"


@pytest.mark.parametrize(
    ("tier", "expected_usd"), [("default", "1.25"), ("flex", "0.625"), ("Priority", "2.5"), ("batch", "0.625")]
)
def test_service_tier_selects_its_rates(tier, expected_usd):
    assert calculate_usd("gpt-5", date="2026-12-01", context={"service_tier": tier}) == expected_usd


def test_call_is_priced_at_the_rates_of_its_date():
    usage = {"input_tokens": 100_000, "output_tokens": 10_000}
    assert calculate_usd("o3", usage, date="2025-05-01") == "1.4"
    assert calculate_usd("o3", usage, date="2025-07-01") == "0.28"


def test_vertex_keeps_its_price_for_a_model_that_the_gemini_api_reroutes():
    original_usd = calculate_usd("gemini-2.5-pro", date="2026-11-01")
    assert calculate_usd("gemini-2.5-pro", date="2026-12-15", provider="gcp.vertex_ai") == original_usd
    assert calculate_usd("gemini-2.5-pro", date="2026-12-15", provider="gcp.gemini") != original_usd


def test_web_searches_are_charged():
    assert calculate_usd("claude-sonnet-4-5", {"input_tokens": 0, "web_searches": 3}) == "0.03"


def test_stated_charge_takes_precedence_over_override():
    assert calculate_price("gpt-4o", rules=GPT_4O_RULES, cost_usd="0") == Price(nanos=0, source="stated")


def test_override_takes_precedence_over_catalog():
    expected_price = Price(nanos=10**9, source="override", priced_as="gpt-4o")
    assert calculate_price("gpt-4o-2024-08-06", rules=GPT_4O_RULES) == expected_price


def test_reported_cost_applies_only_to_a_model_without_rates():
    assert calculate_price("gpt-4o", reported_cost_usd="9").source == "catalogue"
    expected_price = Price(nanos=9 * 10**9, source="reported", missing=("rate:model",))
    assert calculate_price("made-up", reported_cost_usd="9") == expected_price


def test_reported_cost_of_zero_is_unpriced():
    assert calculate_price("made-up", reported_cost_usd="0") == UNPRICED


def test_call_without_usage_is_unpriced():
    assert calculate_price("gpt-4o", {}) == UNPRICED


def test_nonzero_counts_without_a_rate_are_unpriced():
    assert calculate_price("gpt-4o", {"prompt_tokens": 10**6}) == UNPRICED._replace(missing=("rate:prompt_tokens",))
    assert calculate_price("whisper-1") == UNPRICED._replace(missing=("rate:input_tokens",))
    assert calculate_price("gpt-4o", {"input_tokens": 0}).source == "catalogue"


@pytest.mark.parametrize(("output_rate", "usage"), [("0", {"prompt_tokens": 5}), ("1", MILLION_INPUT_TOKENS)])
def test_zero_rate_override_is_free_and_not_unpriced(output_rate, usage):
    rules = [Rule("custom", rates={"input_mtok": "0", "output_mtok": output_rate})]
    assert calculate_price("custom", usage, rules=rules) == Price(nanos=0, source="override", priced_as="custom")


@pytest.mark.parametrize(
    ("rates", "expected_usd"),
    [({"input_mtok": "1"}, "1.03"), ({"input_mtok": "1", "web_searches_kcount": "0"}, "1"), ({"input_mtok": "0"}, "0")],
)
def test_token_rate_override_keeps_search_fee_unless_model_is_free(rates, expected_usd):
    usage = MILLION_INPUT_TOKENS | {"web_searches": 3}
    assert calculate_usd("claude-sonnet-4-5", usage, rules=[Rule("claude-sonnet-4-5", rates=rates)]) == expected_usd


@pytest.mark.filterwarnings("error")
def test_call_with_overlapping_or_unknown_counts_is_still_priced():
    cached_audio = {"input_tokens": 1000, "cache_read_tokens": 500, "input_audio_tokens": 100}
    assert calculate_usd("gemini-2.5-flash", cached_audio) == "0.000235"
    assert calculate_usd("gemini-2.5-flash", MILLION_INPUT_TOKENS | {"input_audio_tokens": 10**7}) == "0.3"
    assert calculate_usd("gpt-4o", MILLION_INPUT_TOKENS | {"total_tokens": 5}) == "2.5"


@pytest.mark.parametrize(
    ("model", "usage", "call_fields", "expected_missing"),
    [
        ("gpt-4o", {"code_executions": 1}, {}, ("rate:code_executions",)),
        ("gpt-4o", {"code_executions": 0, "total_tokens": 5, "input_image_tokens": 5}, {}, ()),
        ("gpt-4o", {"cache_write_tokens": 5}, {}, ()),
        ("gpt-4o", {"cache_write_1h_tokens": 5}, {}, ("rate:cache_write_1h_tokens",)),
        ("gpt-4", {"cache_read_tokens": 5}, {}, ("rate:cache_read_tokens",)),
        ("gpt-4o-audio-preview", {"input_audio_tokens": 5}, {}, ("rate:input_audio_tokens",)),
        ("gemini-2.5-pro", {"input_audio_tokens": 5}, {}, ()),
        ("gemini-2.5-flash", {"input_audio_tokens": 10**7}, {}, ("count:input_audio_tokens",)),
        ("gpt-4o", {}, {"context": {"service_tier": "Default", "region": "global"}}, ()),
        ("gpt-4o", {}, {"context": {"latency": "optimized"}}, ("rate:latency=optimized",)),
        ("gpt-5", {}, {"provider": "azure", "context": {"service_tier": "flex"}}, ("rate:service_tier=flex",)),
        ("gpt-4o", {}, {"rules": GPT_4O_RULES, "context": {"region": "eu", "speed": "fast"}}, ("rate:speed=fast",)),
        ("gpt-4o", {}, {"unreported": ["cache_read_tokens", "cache_write_tokens"]}, ("count:cache_read_tokens",)),
        ("gpt-4o", {"code_executions": 1}, {"cost_usd": "1"}, ()),
        ("sonar-pro", {}, {}, ("rate:requests",)),
        ("qwen3-32b", {}, {}, ("rate:provider",)),
    ],
)
def test_price_lists_what_had_no_rate(model, usage, call_fields, expected_missing):
    assert calculate_price(model, MILLION_INPUT_TOKENS | usage, **call_fields).missing == expected_missing


@pytest.mark.parametrize(("seconds", "billed_seconds"), [(3, 10), (36, 36)])
@pytest.mark.parametrize("key", ["audio_seconds", "input_audio_seconds"])
def test_groq_bills_at_least_ten_seconds_of_audio(key, seconds, billed_seconds):
    price = calculate_price("whisper-large-v3", {key: seconds}, provider="groq")
    assert price == Price(round(0.111e9 * billed_seconds / 3600), "catalogue", "groq/whisper-large-v3")


@pytest.mark.parametrize(
    ("model", "priced_as", "expected_missing"),
    [
        ("chatgpt-4o-latest", "openai/chatgpt-4o-latest", ()),
        ("sonar-deep-research", "perplexity/sonar-deep-research", ()),
        ("embed-v4.0", "cohere/embed-v4.0", ()),
        ("llama-3.3-70b-versatile", "groq/llama-3.3-70b-versatile", ()),
        ("global.moonshotai.kimi-k3", "aws/global.moonshotai.kimi-k3", ()),
    ],
)
def test_model_without_provider_is_priced_at_its_seller(model, priced_as, expected_missing):
    price = calculate_price(model, date="2026-12-15")
    assert (price.priced_as, price.missing) == (priced_as, expected_missing)


def test_override_keeps_the_ratio_of_cache_rates_to_the_input_rate():
    usage = {"input_tokens": 100_000, "cache_read_tokens": 90_000, "cache_write_1h_tokens": 5000, "output_tokens": 100}
    rules = [Rule("claude-sonnet-4-5", rates={"input_mtok": "2.55", "output_mtok": "12.75"})]
    list_nanos = calculate_price("claude-sonnet-4-5", usage).nanos
    assert calculate_price("claude-sonnet-4-5", usage, rules=rules).nanos == list_nanos * 85 // 100


def test_override_of_unknown_model_bills_cache_tokens_as_input():
    usage = MILLION_INPUT_TOKENS | {"cache_read_tokens": 5000, "cache_write_1h_tokens": 5000}
    price = calculate_price("custom", usage, rules=[Rule("custom", rates={"input_mtok": "1", "output_mtok": "1"})])
    assert price == Price(10**9, "override", "custom")


OPENAI_DISCOUNT = Rule("", provider="openai", discount_percent="20")


@pytest.mark.parametrize(
    ("rules", "expected_usd"),
    [
        ([OPENAI_DISCOUNT], "2"),
        ([Rule("", provider="azure", discount_percent="20")], "2.5"),
        ([OPENAI_DISCOUNT, Rule("gpt-4o", discount_percent="50")], "1.25"),
        ([OPENAI_DISCOUNT, Rule("gpt-4o", provider="openai", discount_percent="0")], "2"),
        (
            [OPENAI_DISCOUNT, Rule("gpt-4o", discount_percent="50"), Rule("gpt-4o", 60 * 10**6, discount_percent="0")],
            "2",
        ),
        ([Rule("gpt-4o", discount_percent="50"), Rule("gpt-4o", 60 * 10**6, discount_percent="0")], "2.5"),
        ([Rule("gpt-4o", discount_percent="100")], "0"),
        ([OPENAI_DISCOUNT, *GPT_4O_RULES], "1"),
        ([*GPT_4O_RULES, Rule("gpt-4o", since_us=60 * 10**6, discount_percent="100")], "1"),
        ([Rule("", provider="openai", since_us=2**60, discount_percent="20")], "2.5"),
    ],
)
def test_most_specific_discount_applies_to_catalog_rates(rules, expected_usd):
    assert calculate_usd("gpt-4o-2024-08-06", rules=rules) == expected_usd


def test_discount_applies_to_tiers_fees_and_aliases():
    usage = {"input_tokens": 300_000, "cache_read_tokens": 100_000, "web_searches": 2}
    call_fields = {"context": {"service_tier": "batch"}}
    rules = [Rule("", provider="anthropic", discount_percent="15"), Rule("team-chat", alias_of="claude-sonnet-4-5")]
    list_nanos = calculate_price("claude-sonnet-4-5", usage, **call_fields).nanos
    assert calculate_price("team-chat", usage, rules=rules, **call_fields).nanos == list_nanos * 85 // 100


@pytest.mark.parametrize(("model", "fee_key"), [("gpt-4o-search-preview", "web_searches"), ("sonar", "requests")])
def test_token_rate_override_does_not_make_an_unknown_fee_exact(model, fee_key):
    price_list = PriceList([Rule(model, rates={"input_mtok": "2", "output_mtok": "8"})])
    price = price_list.calculate_price({"model": model, "usage": {"input_tokens": 1000}}, 1_790_000_000 * 10**6)
    assert (price.source, price.missing) == ("override", (f"rate:{fee_key}",))
