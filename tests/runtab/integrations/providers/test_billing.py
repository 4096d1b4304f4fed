"""A provider's response costs its correct amount, and the same through the SDK and through OTLP."""

import json
from decimal import Decimal

import httpx2
import pytest
from google import genai
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runtab.core.money import to_usd
from runtab.testing import Reply
from tests.support import billing
from tests.support.billing import BILLING_CASES, CALLED_AT_US
from tests.support.otlp import export_spans
from tests.support.providers import call_chat, create_mocked_client, create_openai_client
from tracker.ledger.verify import find_mismatches
from tracker.runs.cost_breakdown import get_missing_items
from tracker.runs.models import Step

pytestmark = pytest.mark.slow

EVENT_STREAM = {"content-type": "text/event-stream"}


def record_exchange(fake_tracker, exchange, **response_options):
    """Send the request of `exchange` through the SDK, and return its steps, moved to `CALLED_AT_US`."""
    earlier_step_count = len(fake_tracker.get_ended_steps())
    response_options = response_options or {"json": exchange.body}
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, **response_options))
    with httpx2.Client(transport=transport, trust_env=False) as client:
        client.post(exchange.url, json=exchange.request_body)
    # An hour after the span, so that the two reports are not merged as duplicates.
    start_us = CALLED_AT_US + 3600 * 10**6
    return [step | {"start_us": start_us, "end_us": start_us} for step in fake_tracker.get_steps()[earlier_step_count:]]


def get_charge(reports, trace_id_field):
    """Return the stored cost of the traces of `reports`, and what it lacks."""
    steps = Step.objects.filter(run__trace_id__in={report[trace_id_field] for report in reports}).order_by("id")
    missing = [item for step in steps for item in get_missing_items(step)]
    return to_usd(sum(step.cost_nanos for step in steps)), sorted(missing)


@pytest.mark.parametrize(
    "arrange", [list, lambda reports: reports[::-1], lambda reports: reports * 2], ids=["sent", "reversed", "twice"]
)
def test_response_has_its_correct_cost_through_sdk_and_otlp(api, fake_tracker, arrange):
    steps_by_name = {name: record_exchange(fake_tracker, case.exchange) for name, case in BILLING_CASES.items()}
    spans_by_name = {name: case.exchange.make_span() for name, case in BILLING_CASES.items()}
    api.send(*arrange([step for steps in steps_by_name.values() for step in steps]))
    for span in arrange(list(spans_by_name.values())):
        export_spans(api, span)

    expected = {name: (case.cost_usd, sorted(case.missing)) for name, case in BILLING_CASES.items()}
    assert {name: get_charge(steps, "trace_id") for name, steps in steps_by_name.items()} == expected
    assert {name: get_charge([span], "traceId") for name, span in spans_by_name.items()} == expected
    assert list(find_mismatches()) == []


COUNTS = st.integers(0, 1000) | st.integers(0, 150_000)
FEE_COUNTS = st.integers(0, 3)
SERVICE_TIERS = st.sampled_from([None, "default", "flex", "priority", "scale"])


@st.composite
def draw_exchange(draw):
    cached, written, audio, reasoning = (draw(COUNTS) for _ in range(4))
    uncached, output = 1 + draw(COUNTS), reasoning + draw(COUNTS)
    searches = draw(FEE_COUNTS)
    extra_fields = draw(st.sampled_from([{}, {}, {"drafts": 5}]))
    match draw(st.sampled_from(["chat", "responses", "messages", "gemini"])):
        case "chat":
            usage = billing.make_chat_tokens(
                uncached + cached + audio,
                output,
                prompt_tokens_details={"cached_tokens": cached, "audio_tokens": audio},
                completion_tokens_details={"reasoning_tokens": reasoning},
                **extra_fields | draw(st.sampled_from([{}, {}, {"cost": 0.25}])),
            )
            model = draw(st.sampled_from(["gpt-5", "gpt-audio", "deepseek-v4-pro", "unknown-model"]))
            return billing.make_chat_exchange(model, usage, service_tier=draw(SERVICE_TIERS))
        case "responses":
            details = {"cached_tokens": cached, "cache_write_tokens": written}
            usage = billing.make_tokens(uncached + cached + written, output, input_tokens_details=details)
            return billing.make_responses_exchange(
                draw(st.sampled_from(["gpt-5", "gpt-6.2-sol"])),
                usage | extra_fields,
                host=draw(st.sampled_from(["api.openai.com", "eu.api.openai.com"])),
                service_tier=draw(SERVICE_TIERS),
                output=[{"type": "web_search_call"}] * searches + [{"type": "file_search_call"}] * draw(FEE_COUNTS),
            )
        case "messages":
            iteration_types = draw(st.lists(st.sampled_from(["compaction", "advisor_message"]), max_size=2))
            usage = billing.make_tokens(
                uncached,
                output,
                cache_read_input_tokens=cached,
                cache_creation_input_tokens=written,
                cache_creation={"ephemeral_1h_input_tokens": draw(st.integers(0, written))},
                server_tool_use={"web_search_requests": searches},
                inference_geo=draw(st.sampled_from(["global", "us"])),
                speed=draw(st.sampled_from(["standard", "fast"])),
                iterations=[
                    billing.make_tokens(900, 90, type=name, model="claude-fable-5") for name in iteration_types
                ],
            )
            model = draw(st.sampled_from(["claude-sonnet-4-5", "claude-opus-4-8"]))
            return billing.make_messages_exchange(model, usage | extra_fields)
    usage = billing.make_gemini_tokens(
        uncached + cached + audio,
        output,
        thoughtsTokenCount=reasoning,
        cachedContentTokenCount=cached,
        promptTokensDetails=[{"modality": "AUDIO", "tokenCount": audio}],
        serviceTier=draw(SERVICE_TIERS),
    )
    return billing.make_gemini_exchange(
        draw(st.sampled_from(["gemini-2.5-pro", "gemini-3.1-flash-lite"])),
        usage | extra_fields,
        region=draw(st.sampled_from([None, "global", "us-east5"])),
        groundingMetadata={"webSearchQueries": list(map(str, range(searches)))},
    )


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(exchange=draw_exchange())
def test_any_response_costs_the_same_through_sdk_and_otlp(api, fake_tracker, exchange):
    steps = record_exchange(fake_tracker, exchange)
    span = exchange.make_span()
    api.send(*steps)
    export_spans(api, span)
    assert get_charge(steps, "trace_id") == get_charge([span], "traceId")


def encode_events(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


def test_groq_stream_usage_is_read_from_the_last_chunk(fake_tracker):
    head = {"id": "c1", "model": "llama-3.3-70b-versatile"}
    last_choice = {"index": 0, "delta": {}, "finish_reason": "stop"}
    content = encode_events(
        head | {"choices": [{"index": 0, "delta": {"content": "Hello."}}]},
        head | {"choices": [last_choice], "x_groq": {"usage": billing.make_chat_tokens(1000, 500)}},
    )
    list(call_chat(create_mocked_client(create_openai_client, content=iter([content]), headers=EVENT_STREAM), True))
    call = fake_tracker.get_step()["call"]
    assert call["usage"] == {"input_tokens": 1000, "output_tokens": 500}
    assert "estimated" not in call


@pytest.mark.parametrize("name", ["fallback-after-output", "fallback-after-free-refusal", "free-refusal"])
def test_streamed_refusal_costs_the_same_as_its_body(api, fake_tracker, name):
    exchange, cost_usd, _ = BILLING_CASES[name]
    body = exchange.body
    delta = {"stop_reason": body["stop_reason"], "stop_details": body.get("stop_details")}
    content = encode_events(
        {"type": "message_start", "message": {"model": exchange.model, "usage": billing.make_tokens(100_000, 0)}},
        *({"type": "content_block_start", "index": 0, "content_block": block} for block in body.get("content", ())),
        {"type": "message_delta", "delta": delta, "usage": body["usage"]},
        {"type": "message_stop"},
    )
    stream_exchange = exchange._replace(parameters={"stream": True})
    steps = record_exchange(fake_tracker, stream_exchange, content=iter([content]), headers=EVENT_STREAM)
    api.send(*steps)
    assert get_charge(steps, "trace_id") == (cost_usd, [])


def test_declined_attempt_reported_by_sdk_and_otlp_counts_once(api, fake_tracker):
    exchange, cost_usd, _ = BILLING_CASES["fallback-after-output"]
    times = {"start_us": CALLED_AT_US, "end_us": CALLED_AT_US + 10**6}
    api.send(*(step | times for step in record_exchange(fake_tracker, exchange)))
    export_spans(api, exchange.make_span())
    assert to_usd(sum(Step.objects.values_list("cost_nanos", flat=True))) == cost_usd


def test_audio_embedding_is_priced_at_the_audio_rate(api, fake_tracker):
    usage = {"promptTokenCount": 1000, "promptTokenDetails": [{"modality": "AUDIO", "tokenCount": 1000}]}
    exchange = billing.Exchange(
        "/v1beta/models/{model}:embedContent",
        "gemini-embedding-2",
        {"embedding": {"values": [0.5]}, "usageMetadata": usage},
        parameters={"content": {"parts": [{"inlineData": {"mimeType": "audio/wav", "data": "AAAA"}}]}},
    )
    steps = record_exchange(fake_tracker, exchange)
    api.send(*steps)
    assert get_charge(steps, "trace_id") == ("0.0065", [])


def test_vertex_client_is_priced_at_vertex_rates(fake_tracker, provider, sum_cost_usd):
    provider.script = lambda request: Reply("Hi", input_tokens=300_000, output_tokens=10_000)
    http_options = {"base_url": provider.url, "httpx_client": httpx2.Client(verify=False, trust_env=False)}
    client = genai.Client(vertexai=True, api_key="k", http_options=http_options)
    client.models.generate_content(model="gemini-2.5-pro", contents="Hi")
    assert sum_cost_usd(fake_tracker.get_step() | {"start_us": CALLED_AT_US}) == Decimal("0.9")
