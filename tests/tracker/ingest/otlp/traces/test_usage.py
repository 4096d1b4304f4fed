"""Usage and cost of spans in cases that the captures do not cover: other providers, tiers, failures, duplicates."""

import itertools
import json

import pytest

from tests.support.otlp import (
    add_key_prefix,
    export_spans,
    make_agent_span,
    make_chat_span,
    make_span,
)
from tracker.ledger.verify import find_mismatches

pytestmark = pytest.mark.slow

SONNET = "claude-sonnet-4-5"
LLM = {"openinference.span.kind": "LLM"}
GENERATION = {"langfuse.observation.type": "generation", "langfuse.observation.model.name": SONNET}
ANTHROPIC_USAGE = {
    "input_tokens": 50,
    "cache_read_input_tokens": 900,
    "cache_creation_input_tokens": 50,
    "output_tokens": 10,
}


def make_langfuse_attributes(counts):
    return GENERATION | {"langfuse.observation.usage_details": json.dumps(counts)}


def get_token_counts(api):
    """Return the project's non-zero token totals by type."""
    totals = api.get_totals()
    counts = {name: totals[f"{name}_tokens"] for name in ("input", "cache_read", "cache_write", "output")}
    return {name: count for name, count in counts.items() if count}


@pytest.mark.parametrize(
    "attributes",
    [
        {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 10}
        | {"gen_ai.usage.cache_read.input_tokens": 900, "gen_ai.usage.cache_write.input_tokens": 50},
        add_key_prefix("gen_ai.usage.", prompt_tokens="1000", completion_tokens="10")
        | add_key_prefix("gen_ai.usage.", cache_read_input_tokens=900, cache_creation_input_tokens=50),
        add_key_prefix("gen_ai.usage.", **ANTHROPIC_USAGE),
        {"gen_ai.usage.raw": json.dumps(ANTHROPIC_USAGE)},
        add_key_prefix("ai.usage.", promptTokens=1000, completionTokens=10, cachedInputTokens=900)
        | {"ai.usage.inputTokenDetails.cacheWriteTokens": 50},
        {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 10}
        | {"metadata.usage_object": repr(ANTHROPIC_USAGE | {"prompt_tokens": 1000, "speed": None, "hit": False})},
        make_langfuse_attributes(ANTHROPIC_USAGE),
        make_langfuse_attributes(
            {"input": 50, "input_cache_read": 900, "input_cache_creation": 50, "output": 4, "output_reasoning": 6}
        ),
        make_langfuse_attributes(
            {"input": 50, "cache_read_input_tokens": 900, "input_cache_creation_5m": 50, "output": 10}
        ),
        make_langfuse_attributes(
            {"input_tokens": 1000, "output_tokens": 10}
            | {"input_tokens_details": {"cached_tokens": 900, "cache_write_tokens": 50}}
        ),
    ],
)
def test_equivalent_usage_attributes_give_the_same_cost(api, attributes):
    export_spans(api, make_span("call", {"gen_ai.request.model": SONNET} | attributes))
    assert (get_token_counts(api)) == {"input": 1000, "cache_read": 900, "cache_write": 50, "output": 10}
    assert (api.get_totals()["cost_usd"]) == ("0.0007575")


@pytest.mark.parametrize(
    ("output", "reasoning", "total", "billed_output"),
    [(200, 150, 250, 200), (100, 110, 260, 210), (100, 110, 0, 210), (100, 40, 190, 140), (100, 40, 999, 100)],
)
def test_reasoning_tokens_are_added_only_if_output_excludes_them(api, output, reasoning, total, billed_output):
    counts = {"input_tokens": 50, "output_tokens": output, "reasoning_tokens": reasoning, "total_tokens": total}
    export_spans(api, make_chat_span(None, add_key_prefix("gen_ai.usage.", **counts)))
    assert get_token_counts(api) == {"input": 50, "output": billed_output}


def test_gemini_thought_tokens_are_added_to_output(api):
    export_spans(
        api,
        make_span(
            "x",
            make_langfuse_attributes(
                {"prompt_token_count": 5, "candidates_token_count": 320, "thoughts_token_count": 9}
            ),
        ),
    )
    assert get_token_counts(api) == {"input": 5, "output": 329}


ONE_HOUR_CACHE_USAGE = {"cache_creation": {"ephemeral_1h_input_tokens": 100_000}}


@pytest.mark.parametrize(
    "attributes",
    [
        {"anthropic.usage.cache_creation.ephemeral_1h_input_tokens": 100_000},
        LLM | {"output.value": json.dumps({"usage": ONE_HOUR_CACHE_USAGE})},
        {"gen_ai.usage.raw": json.dumps(ONE_HOUR_CACHE_USAGE)},
        {
            "ai.operationId": "ai.generateText.doGenerate",
            "ai.response.providerMetadata": json.dumps({"anthropic": {"usage": ONE_HOUR_CACHE_USAGE}}),
        },
    ],
)
def test_one_hour_cache_writes_are_billed_at_their_own_rate(api, attributes):
    counts = add_key_prefix("gen_ai.usage.", input_tokens=100_000, output_tokens=0, cache_write_input_tokens=100_000)
    export_spans(api, make_chat_span(None, {"gen_ai.request.model": SONNET, **counts, **attributes}))
    assert api.get_totals()["cost_usd"] == "0.6"


@pytest.mark.parametrize(
    ("attributes", "cost"),
    [
        ({}, "0.00225"),
        ({"openai.request.service_tier": "flex"}, "0.001125"),
        ({"openai.request.service_tier": "priority", "openai.response.service_tier": "default"}, "0.00225"),
        ({"gen_ai.openai.response.service_tier": "priority"}, "0.0045"),
        (LLM | {"output.value": '{"object": "response", "service_tier": "flex"}'}, "0.001125"),
        (LLM | {"output.value": '{"id": "model output in JSON", "service_tier": "flex"}'}, "0.00225"),
        (LLM | {"output.value": '{"usage": {}, "tool_usage": {"web_search": {"num_requests": 2}}}'}, "0.02225"),
        (LLM | {"output.value": '{"usage": {"cost": 0.04, "is_byok": false}}'}, "0.04"),
        ({"litellm.call_id": "1", "litellm.cache_hit": True}, "0"),
        ({"operation.cost": 9.0}, "0.00225"),
        ({"gen_ai.request.model": "unknown-model", "operation.cost": 9.0}, "9"),
    ],
)
def test_service_tiers_fees_and_stated_charges_determine_the_cost(api, attributes, cost):
    export_spans(api, make_chat_span(None, {"gen_ai.request.model": "gpt-5", **attributes}))
    assert (api.get_totals()["cost_usd"]) == (cost)
    assert (api.get_totals()["unpriced_calls"]) == (0)


def test_unknown_model_with_reported_zero_cost_is_unpriced(api):
    export_spans(api, make_chat_span(None, {"gen_ai.request.model": "unknown-model", "litellm.cost.total": 0.0}))
    assert api.get_totals()["unpriced_calls"] == 1


@pytest.mark.parametrize(
    ("scope", "provider", "request_model", "response_model", "cost"),
    [
        ("gcp.vertex.agent", "gcp.gemini", "openai/gpt-4o", "gpt-4o-2024-08-06", "0.0035"),
        ("strands.telemetry.tracer", "strands-agents", "gpt-4o", "", "0.0035"),
        ("app", "azure.ai.openai", "team-chat", "gpt-4o", "0.0035"),
        ("app", "aws.bedrock", f"us.anthropic.{SONNET}-20250929-v1:0", f"{SONNET}-20250929", "0.00495"),
        ("app", "aws.bedrock", f"bedrock/global.anthropic.{SONNET}-20250929-v1:0", f"{SONNET}-20250929", "0.0045"),
    ],
)
def test_call_is_priced_at_the_billing_providers_rate(api, scope, provider, request_model, response_model, cost):
    names = {
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": request_model,
        "gen_ai.response.model": response_model,
    }
    export_spans(api, make_chat_span(None, names, scope=scope))
    assert api.get_totals()["cost_usd"] == cost


def test_anthropic_compaction_tokens_are_added_to_usage(api):
    export_spans(
        api, make_chat_span(None, add_key_prefix("anthropic.usage.compaction.", input_tokens=5000, output_tokens=400))
    )
    assert get_token_counts(api) == {"input": 6000, "output": 500}


@pytest.mark.parametrize(
    ("attributes", "message", "unpriced"),
    [
        ({"http.response.status_code": 429}, "", 0),
        ({"error.type": "529"}, "", 0),
        ({}, "RateLimitError: Error code: 429 - {'error': 'slow down'}", 0),
        ({}, "Request timed out after 500 s.", 1),
    ],
)
def test_failed_call_is_free_only_with_an_http_error_status(api, attributes, message, unpriced):
    request = {"gen_ai.operation.name": "acompletion", "gen_ai.request.model": "gpt-4o"}
    export_spans(api, make_span("call", request | attributes, status={"code": 2, "message": message}))
    assert (api.get_totals()["model_calls"]) == (1)
    assert (api.get_totals()["unpriced_calls"]) == (unpriced)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_agent_span_that_aggregates_child_usage_is_not_counted(api, order):
    def make_usage(count):
        return add_key_prefix("gen_ai.usage.", input_tokens=count, output_tokens=0)

    root = make_agent_span("bot", None, make_usage(300))
    spans = [root, make_chat_span(root, make_usage(100)), make_chat_span(root, make_usage(200))]
    for index in order:
        export_spans(api, spans[index])
        if order[0] == index == 0:
            assert api.get_totals()["input_tokens"] == 300
    assert (api.get_groups("agent", "input_tokens")) == ({"bot": 300})
    assert (api.get_totals()["model_calls"]) == (2)


@pytest.mark.parametrize("zero", [0, "0"])
def test_zero_token_counts_are_treated_as_missing_usage(api, zero):
    zeros = add_key_prefix("gen_ai.usage.", input_tokens=zero, output_tokens=zero)
    root = make_agent_span("summed", None, add_key_prefix("gen_ai.usage.", input_tokens=300))
    export_spans(
        api, make_chat_span(None, zeros), root, make_chat_span(root, zeros), make_agent_span("idle", None, zeros)
    )
    assert api.get_groups("agent", "unpriced_calls")["demo-app"] == 1
    assert api.get_groups("agent", "input_tokens") == {"demo-app": 0, "summed": 300}


def test_strands_cumulative_agent_usage_is_ignored(api):
    export_spans(
        api, make_agent_span("bot", None, {"gen_ai.usage.input_tokens": 9000}, scope="strands.telemetry.tracer")
    )
    assert get_token_counts(api) == {}


@pytest.mark.parametrize(
    "synthetic_id", ["chatcmpl-44a3565f-f3b5-476e-9297-7e719fc9acd6", "lc_run--01a2", "__fake_id__"]
)
def test_synthetic_response_id_does_not_prevent_deduplication(api, synthetic_id):
    root = make_agent_span()
    export_spans(
        api,
        root,
        make_chat_span(root, {"gen_ai.response.id": synthetic_id}),
        make_chat_span(root, {"gen_ai.response.id": "m"}, scope="b"),
    )
    assert api.get_totals()["model_calls"] == 1


@pytest.mark.parametrize("direction", [1, -1])
def test_duplicate_with_most_pricing_detail_is_billed(api, direction):
    root = make_agent_span()
    same_id = {"gen_ai.response.id": "msg_1"}
    cached = same_id | {"gen_ai.usage.cache_read.input_tokens": 800}
    duplicates = [
        (same_id | {"gen_ai.usage.reasoning.output_tokens": 40}, "no cache counts"),
        (cached | {"gen_ai.usage.output_tokens": 103}, "sums stream chunks"),
        (cached, "correct"),
    ]
    export_spans(
        api, root, *(make_chat_span(root, attributes, scope=scope) for attributes, scope in duplicates[::direction])
    )
    assert (get_token_counts(api)) == {"input": 1000, "cache_read": 800, "output": 100}
    assert (list(find_mismatches())) == ([])


@pytest.mark.parametrize("scopes", ["ab", "ba"])
@pytest.mark.parametrize(
    ("attributes", "cost"),
    [
        (LLM | {"output.value": '{"usage": {"cost": 0.04, "is_byok": false}}'}, "0.04"),
        ({"litellm.call_id": "1", "litellm.cache_hit": True}, "0"),
        ({"gen_ai.usage.output_tokens": 0}, "0.0035"),
    ],
)
def test_deduplication_preserves_stated_charge_and_output_tokens(api, scopes, attributes, cost):
    root = make_agent_span()
    same_id = {"gen_ai.response.id": "r"}
    export_spans(
        api,
        root,
        make_chat_span(root, same_id, scope=scopes[0]),
        make_chat_span(root, same_id | attributes, scope=scopes[1]),
    )
    assert (api.get_totals()["model_calls"]) == (1)
    assert (api.get_totals()["cost_usd"]) == (cost)


def test_unpriced_duplicate_is_listed_under_the_billed_model_name(api):
    root = make_agent_span()
    same_id = {"gen_ai.response.id": "msg_1"}
    export_spans(api, root, make_chat_span(root, same_id | {"gen_ai.request.model": "anthropic/unknown-model"}))
    export_spans(
        api,
        make_chat_span(
            root, same_id | {"gen_ai.request.model": "unknown-model"}, scope="com.anthropic.sdk", parentSpanId=""
        ),
    )
    assert (api.get_groups("model", "unpriced_calls")) == ({"unknown-model": 1})
    assert (list(find_mismatches())) == ([])
