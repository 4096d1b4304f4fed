"""A usage object gives the same call whether the SDK parses it or an OTLP span forwards it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtab.core.providers.endpoints import find_endpoint
from tests.support.otlp import export_spans, make_span
from tracker.ingest.otlp.traces.dialects.provider_usage import add_response_fields, add_usage_fields
from tracker.runs.models import Step

CHAT = "/v1/chat/completions"
GENERATE_CONTENT = "/v1beta/models/gemini-2.5-flash:generateContent"
CHAT_TOTALS = {"prompt_tokens": 1000, "completion_tokens": 10}
TOTALS = {"input_tokens": 1000, "output_tokens": 10}
USAGE_CASES = {
    "cached_tokens": (CHAT, CHAT_TOTALS | {"cached_tokens": 900}),
    "cost": (CHAT, CHAT_TOTALS | {"cost": 0.02}),
    "byok": (CHAT, CHAT_TOTALS | {"cost": 0.001, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.02}}),
    "reasoning": (CHAT, CHAT_TOTALS | {"total_tokens": 1040, "completion_tokens_details": {"reasoning_tokens": 30}}),
    "litellm": (CHAT, CHAT_TOTALS | {"cache_read_input_tokens": 900, "cache_creation_input_tokens": 50}),
    "responses": ("/v1/responses", TOTALS | {"input_tokens_details": {"cached_tokens": 900}}),
    "thinking": ("/v1/messages", TOTALS | {"output_tokens_details": {"thinking_tokens": 6}}),
    "anthropic": (
        "/v1/messages",
        TOTALS
        | {
            "cache_read_input_tokens": 900,
            "cache_creation_input_tokens": 50,
            "cache_creation": {"ephemeral_5m_input_tokens": 20, "ephemeral_1h_input_tokens": 30},
            "server_tool_use": {"web_search_requests": 2},
            "iterations": [{"type": "compaction", "input_tokens": 100, "output_tokens": 10}],
            "speed": "fast",
        },
    ),
    "gemini": (
        GENERATE_CONTENT,
        {
            "promptTokenCount": 1000,
            "cachedContentTokenCount": 500,
            "candidatesTokenCount": 10,
            "thoughtsTokenCount": 300,
            "promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 600}, {"modality": "IMAGE", "tokenCount": 258}],
            "cacheTokensDetails": [{"modality": "AUDIO", "tokenCount": 500}],
            "trafficType": "ON_DEMAND_FLEX",
        },
    ),
    "interactions": (
        "/v1beta/interactions",
        {"total_input_tokens": 1000, "total_output_tokens": 10, "total_thought_tokens": 300},
    ),
}


@pytest.mark.parametrize(("path", "usage"), USAGE_CASES.values(), ids=USAGE_CASES)
def test_otlp_call_equals_sdk_response_for_the_same_usage_object(api, path, usage):
    parser = find_endpoint("POST", path).wire_format.parser_class()
    parser.parse_body({"usageMetadata" if path == GENERATE_CONTENT else "usage": usage})
    export_spans(api, make_span("call", {"gen_ai.request.model": "gpt-4o", "gen_ai.usage.raw": json.dumps(usage)}))
    call = Step.objects.get().call
    assert parser.response.has_final_usage
    assert call["usage"] == parser.response.usage
    assert call.get("cost_usd") == parser.response.cost_usd
    assert call.get("context", {}) == parser.response.context


def test_gemini_usage_in_snake_case_is_parsed_with_its_details():
    fields = {}
    details = [{"modality": "AUDIO", "token_count": 600}]
    add_usage_fields({"prompt_token_count": 1000, "prompt_tokens_details": details, "traffic_type": None}, fields)
    assert fields == {"input_tokens": 1000, "input_audio_tokens": 600, "has_zero_output": True}


def test_larger_count_and_stated_charge_of_the_span_are_kept():
    fields = {"input_tokens": 7, "output_tokens": 25, "cost_usd": 0}
    add_usage_fields(CHAT_TOTALS | {"cost": 0.02}, fields)
    assert fields == {"input_tokens": 1000, "output_tokens": 25, "cost_usd": 0}


@pytest.mark.parametrize(
    ("usage", "expected_fields"),
    [
        (CHAT_TOTALS | {"cost": 0.02}, {"cost_usd": "0.02"}),
        (TOTALS | {"server_tool_use": {"web_search_requests": 2}}, {"web_searches": 2}),
        (
            CHAT_TOTALS | {"prompt_tokens_details": {"cache_creation_token_details": {"ephemeral_1h_input_tokens": 9}}},
            {"cache_write_1h_tokens": 9},
        ),
    ],
)
def test_response_adds_its_counts_and_charges(usage, expected_fields):
    fields = {}
    add_response_fields({"usage": usage}, fields)
    assert fields == TOTALS | expected_fields


def test_cost_in_an_object_of_no_known_format_is_not_a_stated_charge():
    fields = {}
    add_response_fields({"cost": 25, "usage": {"cost": 25}}, fields)
    assert fields == {}


USAGE_KEYS = st.sampled_from(sorted({key for _, usage in USAGE_CASES.values() for key in usage} | {"modality", "type"}))
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["AUDIO", "compaction"]),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(USAGE_KEYS, values, max_size=3),
    max_leaves=5,
)


@given(case=st.sampled_from(list(USAGE_CASES)), overrides=st.dictionaries(USAGE_KEYS, JSON_VALUES, max_size=4))
def test_usage_object_with_values_of_any_type_yields_only_valid_counts(case, overrides):
    _, usage = USAGE_CASES[case]
    fields = {}
    add_usage_fields(usage | overrides, fields)
    other_counts = fields.pop("other_usage", {})
    counts = [value for name, value in (fields | other_counts).items() if name not in ("cost_usd", "context")]
    assert all(type(count) is int and count >= 0 for count in counts)
