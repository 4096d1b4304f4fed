"""A span's cost is either correct, or marked with what it lacks."""

import json
from pathlib import Path

import pytest
from google.genai.types import GenerateContentResponse

from runtab.core.money import to_usd
from tests.support.billing import CALLED_AT_US
from tests.support.otlp import add_key_prefix, export_spans, make_chat_span, make_span, post_traces
from tracker.ledger.verify import find_mismatches
from tracker.runs.cost_breakdown import get_missing_items
from tracker.runs.models import Step

pytestmark = pytest.mark.slow

CASES_DIRECTORY = Path(__file__).parent / "cases"
TIMES = {"startTimeUnixNano": CALLED_AT_US * 1000, "endTimeUnixNano": CALLED_AT_US * 1000}
FAILED = {"code": 2, "message": "Timed out"}


def make_model_attributes(provider, model, **counts):
    return {"gen_ai.provider.name": provider, "gen_ai.request.model": model} | add_key_prefix("gen_ai.usage.", **counts)


@pytest.mark.parametrize("step", [1, -1], ids=["sent", "reversed"])
@pytest.mark.parametrize("send_count", [1, 2])
@pytest.mark.parametrize("name", sorted(directory.name for directory in CASES_DIRECTORY.iterdir()))
def test_case_gives_expected_totals(api, name, send_count, step):
    request = json.loads((CASES_DIRECTORY / name / "request.json").read_text())
    [scope] = request["resourceSpans"][0]["scopeSpans"]
    for span in scope["spans"][::step] * send_count:
        scope["spans"] = [span]
        assert post_traces(api, json.dumps(request)).error_message == ""

    [check] = json.loads((CASES_DIRECTORY / name / "expected.json").read_text())["checks"]
    expected = check["totals"] | {"estimated_calls": 0}
    totals = api.get_totals(since="2026-01-01", until="2027-01-01")
    assert {key: totals[key] for key in expected} == expected
    assert list(find_mismatches()) == []


CLAUDE = make_model_attributes("anthropic", "claude-sonnet-4-6")
VERTEX_CLAUDE = make_model_attributes("gcp.vertex_ai", "claude-sonnet-4-6")
IMAGE_MODEL = make_model_attributes("gcp.gemini", "gemini-3-pro-image-preview")
GOOGLE_GENAI_IMAGE_RESPONSE = {
    "openinference.span.kind": "LLM",
    "output.value": GenerateContentResponse(
        usage_metadata={
            "prompt_token_count": 1000,
            "candidates_token_count": 100,
            "candidates_tokens_details": [{"modality": "IMAGE", "token_count": 100}],
        }
    ).model_dump_json(),
}
PYDANTIC_DETAILS = "gen_ai.usage.details."


@pytest.mark.parametrize(
    ("scope", "attributes", "cost_usd", "missing"),
    [
        ("app", {"gen_ai.request.model": "gpt-5", "gen_ai.response.service_tier": "flex"}, "0.001125", []),
        ("app", {"gen_ai.response.service_tier": "scale"}, "0.0035", ["rate:service_tier=scale"]),
        ("app", IMAGE_MODEL | {"gen_ai.usage.image.output_tokens": 100}, "0.014", []),
        ("app", IMAGE_MODEL | {"gen_ai.usage.text.output_tokens": 100}, "0.0032", []),
        ("openinference.instrumentation.google_genai", IMAGE_MODEL | GOOGLE_GENAI_IMAGE_RESPONSE, "0.014", []),
        ("app", {"gen_ai.usage.audio.output_tokens": 100}, "0.0035", ["rate:output_audio_tokens"]),
        ("app", {"gen_ai.usage.tool_fees": 2}, "0.0035", ["rate:unknown.gen_ai.usage.tool_fees"]),
        ("app", {"gen_ai.usage.tool_fees": 0}, "0.0035", []),
        ("app", {"gen_ai.usage.tool_fees": "2"}, "0.0035", ["rate:unknown.gen_ai.usage.tool_fees"]),
        ("app", {"gen_ai.usage.tool_fees": "0", "gen_ai.usage.source": "api"}, "0.0035", []),
        ("app", {"gen_ai.request.model": "gpt-5.4", "server.address": "EU.api.openai.com"}, "0.0044", []),
        ("app", {"gen_ai.request.model": "gpt-5.4", "server.address": "eu.api.openai.com."}, "0.0044", []),
        ("app", VERTEX_CLAUDE, "0.0045", ["rate:region"]),
        ("app", VERTEX_CLAUDE | {"server.address": "aiplatform.googleapis.com"}, "0.0045", []),
        ("app", VERTEX_CLAUDE | {"server.address": "US-EAST5-aiplatform.googleapis.com"}, "0.00495", []),
        ("app", make_model_attributes("gcp.vertex_ai", "gemini-2.5-flash"), "0.00055", []),
        ("pydantic-ai", IMAGE_MODEL | {f"{PYDANTIC_DETAILS}image_candidates_tokens": 100}, "0.014", []),
        ("pydantic-ai", CLAUDE | {f"{PYDANTIC_DETAILS}web_search_requests": 2}, "0.0245", []),
        (
            "pydantic-ai",
            CLAUDE | add_key_prefix(PYDANTIC_DETAILS, cache_creation_input_tokens=1000, ephemeral_1h_input_tokens=1000),
            "0.0075",
            [],
        ),
        (
            "pydantic-ai",
            CLAUDE | {f"{PYDANTIC_DETAILS}advisor_input_tokens": 900},
            "0.0045",
            [f"rate:unknown.{PYDANTIC_DETAILS}advisor_input_tokens"],
        ),
        ("opentelemetry.instrumentation.openai_v2", {}, "0.0035", ["count:cache_read_tokens"]),
        ("opentelemetry.instrumentation.openai_v2", {"gen_ai.request.model": "gpt-4"}, "0.036", []),
        ("opentelemetry.instrumentation.langchain", CLAUDE, "0.0045", ["count:cache_write_tokens"]),
        (
            "gcp.vertex.agent",
            {"gen_ai.request.model": "openai/gpt-4o", "gen_ai.usage.reasoning.output_tokens": 50},
            "0.0035",
            ["count:output_tokens"],
        ),
        (
            "com.anthropic.sdk.python",
            CLAUDE | {"anthropic.message.stop_reason": "refusal", "gen_ai.usage.output_tokens": 0},
            "0",
            [],
        ),
        (
            "com.anthropic.sdk.python",
            CLAUDE
            | {"anthropic.beta": ["server-side-fallback-2026-07-01"], "gen_ai.response.model": "claude-opus-4-8"},
            "0.0075",
            ["count:declined_attempts"],
        ),
        (
            "com.anthropic.sdk.python",
            CLAUDE | {"anthropic.beta": ["fast-mode-2026-02-01"]},
            "0.0045",
            ["count:fast_mode_tokens"],
        ),
    ],
)
def test_span_cost_is_correct_or_names_what_it_lacks(api, scope, attributes, cost_usd, missing):
    export_spans(api, make_chat_span(None, attributes, scope=scope, **TIMES))
    step = Step.objects.get()
    assert to_usd(step.cost_nanos) == cost_usd
    assert get_missing_items(step) == missing
    assert step.estimated_calls == bool(missing)


@pytest.mark.parametrize(
    ("name", "attributes", "fields"),
    [
        ("POST /api/chat", {}, {"status": FAILED}),
        ("load prompt", {"gen_ai.usage.input_tokens": 0}, {}),
        ("evaluate answer", {"gen_ai.response.id": "resp_1"}, {}),
        ("anthropic.messages.count_tokens", {}, {"status": FAILED}),
        ("models.count_tokens", {"gen_ai.usage.input_tokens": 900}, {}),
        ("fetch", {"gen_ai.operation.name": "fetch_response", "gen_ai.usage.input_tokens": 900}, {}),
    ],
)
def test_span_that_only_names_a_model_is_not_a_model_call(api, name, attributes, fields):
    export_spans(api, make_span(name, {"gen_ai.request.model": "gpt-4o"} | attributes, **fields))
    assert api.get_totals()["model_calls"] == 0
    assert Step.objects.get().kind == "other"


@pytest.mark.parametrize("name", ["chat gpt-4o", "call_llm", "anthropic.messages.create", "openai.chat"])
def test_failed_span_that_is_named_as_a_call_is_unpriced(api, name):
    export_spans(api, make_span(name, {"gen_ai.request.model": "gpt-4o"}, status=FAILED))
    assert api.get_totals()["unpriced_calls"] == 1


@pytest.mark.parametrize(
    ("model", "counts", "missing"),
    [
        ("gpt-5", {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 6100}, ["count:output_tokens"]),
        ("gpt-5", {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}, []),
        ("gpt-5", {"input_tokens": 1000, "total_tokens": 1000}, []),
        ("gpt-5", {"output_tokens": 100, "total_tokens": 1100}, ["count:input_tokens"]),
        ("gpt-5", {"input_tokens": 1000}, ["count:output_tokens"]),
        ("gpt-5", {"output_tokens": 100}, ["count:input_tokens"]),
        ("gpt-5", {"input_tokens": 1000, "output_tokens": 0}, []),
        ("text-embedding-3-small", {"input_tokens": 1000}, []),
    ],
)
def test_span_with_an_absent_or_too_low_count_is_an_estimate(api, model, counts, missing):
    attributes = {"gen_ai.operation.name": "chat"} | make_model_attributes("openai", model, **counts)
    export_spans(api, make_span("chat", attributes))
    assert get_missing_items(Step.objects.get()) == missing
