"""Real exporters and provider clients, against a real tracker."""

import json
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from runtab.testing import Provider, Reply

CAPTURES_DIRECTORY = Path(__file__).parent / "captures"


def get_usage_by_agent(tracker):
    groups = tracker.get("/usage", group_by="agent")["groups"]
    return {group["key"]: {"calls": group["model_calls"], "usd": Decimal(group["cost_usd"])} for group in groups}


def test_opentelemetry_exporter_is_accepted_with_every_compression(tracker):
    endpoint = f"{tracker.url}/v1/traces"
    headers = {"Authorization": f"Bearer {tracker.key}"}
    usage = {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}
    for compression in (Compression.NoCompression, Compression.Gzip, Compression.Deflate):
        provider = TracerProvider(resource=Resource({"service.name": "shop"}))
        exporter = OTLPSpanExporter(endpoint, headers=headers, compression=compression, timeout=60)
        provider.add_span_processor(BatchSpanProcessor(exporter))
        tracer = provider.get_tracer("app")
        agent_attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": compression.value}
        with tracer.start_as_current_span("invoke_agent", attributes=agent_attributes):
            call = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o"}
            tracer.start_span("chat", attributes=call | usage).end()
        provider.shutdown()

    expected_usage = {"calls": 1, "usd": Decimal("0.0035")}
    assert get_usage_by_agent(tracker) == dict.fromkeys(("none", "gzip", "deflate"), expected_usage)
    tracker.verify()


def test_chunked_request_body_is_accepted(tracker):
    capture = CAPTURES_DIRECTORY / "vercel-ai7-anthropic"
    body = (capture / "001.json").read_bytes()
    chunks = iter([body[:100], body[100:]])
    response = tracker.api.post(
        f"{tracker.url}/v1/traces", content=chunks, headers={"Content-Type": "application/json"}
    )
    assert (response.request.headers["Transfer-Encoding"]) == ("chunked")
    assert (response.json()) == ({})

    expected_usd = Decimal(json.loads((capture / "expected.json").read_text())["cost_usd"])
    assert get_usage_by_agent(tracker) == {"support_agent": {"calls": 2, "usd": expected_usd}}
    tracker.verify()


DOUBLY_INSTRUMENTED_PROGRAM = """
import anthropic, openai, runtab
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(timeout=60)))
trace.set_tracer_provider(provider)
OpenAIInstrumentor().instrument()
runtab.init()

messages = [{"role": "user", "content": "Hi"}]
with runtab.run("bot"):
    for stream in (False, True):
        list(openai.OpenAI().chat.completions.create(model="gpt-4o", messages=messages, stream=stream))
        list(openai.OpenAI().responses.create(model="gpt-5", input="Hi", stream=stream))
        claude = anthropic.Anthropic().messages
        list(claude.create(model="claude-sonnet-4-5", messages=messages, max_tokens=500, stream=stream))
    try:
        openai.OpenAI().chat.completions.create(model="rejected", messages=messages)
    except openai.BadRequestError:
        pass
assert runtab.flush(60) == 0
"""


def test_call_reported_by_sdk_and_instrumentor_is_counted_once(tracker):
    def build_reply(request):
        if request.model == "rejected":
            return Reply("No such model", status=400)
        return Reply("Hello", input_tokens=1000, output_tokens=100, cache_read_tokens=400)

    with Provider(build_reply) as provider:
        env = {name: value for name, value in tracker.agent_env.items() if not name.startswith("OTEL_")}
        env |= provider.env | {
            "ANTHROPIC_OPEN_TELEMETRY": "true",
            "OTEL_EXPORTER_OTLP_ENDPOINT": tracker.url,
            "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization=Bearer%20{tracker.key}",
        }
        subprocess.run([sys.executable, "-c", DOUBLY_INSTRUMENTED_PROGRAM], env=env, check=True, timeout=180)

    assert get_usage_by_agent(tracker) == {"bot": {"calls": 7, "usd": provider.bill_usd}}
    assert [run["agent"] for run in tracker.get("/runs")["results"]] == ["bot"]
    count_duplicates = "from tracker.runs.models import Step; print(Step.objects.filter(repeats='copy').count())"
    assert tracker.run_command("shell", "--verbosity", 0, "--command", count_duplicates).stdout.strip() == "7"
    tracker.verify()
