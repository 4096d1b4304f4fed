"""Generates seeded agent traffic for OTLP or the native protocol: runs of 20 spans, of about 1 KB each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import orjson
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tracker.common.timestamps import DAY_US, MINUTE_US, now_us

STEPS_PER_RUN = 20
BATCH_SIZE = 500
TOOL_FAILURE_RATE = 0.05
TEAM_COUNT = 30
CUSTOMER_COUNT = 500
ENVIRONMENTS = ["prod"] * 8 + ["staging", "dev"]
AGENTS = [f"agent-{index:02}" for index in range(20)]
MODELS = [("openai", "gpt-4o"), ("openai", "gpt-5-mini"), ("anthropic", "claude-sonnet-4-5")]
TOOLS = ["search_web", "run_sql", "read_file", "send_mail", "fetch_page", "run_tests"]
USERS = [f"customer-{index:03}" for index in range(200)]

_GENAI_OPERATIONS = {"model": "chat", "tool": "execute_tool", "agent": "invoke_agent"}
_OPENINFERENCE_KINDS = {"model": "LLM", "tool": "TOOL", "agent": "AGENT"}

type Step = dict[str, Any]


class Population(NamedTuple):
    """Each run has a uniformly random agent and end user, which is the worst case for rollups."""

    agent_count: int
    user_count: int
    has_tags: bool  # the agent's team, a random environment and the end user's customer


SMALL_COMPANY = Population(agent_count=len(AGENTS), user_count=len(USERS), has_tags=False)
LARGE_COMPANY = Population(agent_count=3000, user_count=100_000, has_tags=True)


def generate_batches(
    seed: int, step_count: int, batch_size: int = BATCH_SIZE, days: float = 1, population: Population = SMALL_COMPANY
) -> Iterator[list[Step]]:
    """Yield full batches of steps, from runs that are spread evenly over the last `days`, oldest first."""
    rng = Random(seed)
    words = ["".join(rng.choices("etaoinshrdlucmfwypvbgk", k=rng.randint(2, 9))) for _ in range(4000)]
    corpus = " ".join(rng.choices(words, k=400_000))
    run_count = step_count // STEPS_PER_RUN
    range_us = int(days * DAY_US)
    first_start_us = now_us() - MINUTE_US - range_us
    pending_steps = []
    for index in range(run_count):
        pending_steps += _generate_run(rng, corpus, first_start_us + range_us * index // run_count, population)
        while len(pending_steps) >= batch_size:
            yield pending_steps[:batch_size]
            del pending_steps[:batch_size]


def _generate_run(rng: Random, corpus: str, start_us: int, population: Population) -> list[Step]:
    """Return alternating model and tool steps, followed by their root agent step."""

    def sample_text(mean_length: int) -> str:
        offset = rng.randrange(len(corpus) - 2 * mean_length)
        return corpus[offset : offset + rng.randint(mean_length // 2, mean_length * 3 // 2)]

    agent_index = rng.randrange(population.agent_count)
    user_index = rng.randrange(population.user_count)
    environment = rng.choice(ENVIRONMENTS)
    agent = f"agent-{agent_index:02}"
    provider, model = rng.choice(MODELS)
    root_id = rng.randbytes(8).hex()
    run_fields: Step = {
        "trace_id": rng.randbytes(16).hex(),
        "agent": agent,
        "user": f"customer-{user_index:03}",
        "status": "ok",
    }
    if population.has_tags:
        team = f"team-{agent_index % TEAM_COUNT}"
        run_fields["tags"] = [f"team:{team}", f"env:{environment}", f"customer:company-{user_index % CUSTOMER_COUNT}"]
    clock_us = start_us
    steps = []
    for index in range(STEPS_PER_RUN - 1):
        step: Step = {**run_fields, "id": rng.randbytes(8).hex(), "parent_id": root_id, "start_us": clock_us}
        clock_us += int(rng.lognormvariate(13, 0.8))
        step["end_us"] = clock_us
        if index % 2:
            step.update(kind="tool", name=rng.choice(TOOLS), input=sample_text(70), output=sample_text(170))
            if rng.random() < TOOL_FAILURE_RATE:
                step.update(status="error", error_type="TimeoutError", error_message="no response within 10 s")
        else:
            usage = {"input_tokens": rng.randint(400, 1600) + 120 * index, "output_tokens": rng.randint(20, 700)}
            call = {"provider": provider, "model": model, "response_id": rng.randbytes(12).hex(), "usage": usage}
            step.update(kind="model", name=f"chat {model}", call=call, input=sample_text(800), output=sample_text(400))
        steps.append(step)
    root = {"id": root_id, "kind": "agent", "name": agent, "start_us": start_us, "end_us": clock_us}
    return [*steps, {**run_fields, **root, "input": sample_text(130), "output": sample_text(260)}]


def _encode_native(steps: list[Step]) -> bytes:
    return orjson.dumps({"steps": steps})


def _encode_otlp(steps: list[Step]) -> bytes:
    request = ExportTraceServiceRequest()
    resource_spans = request.resource_spans.add()
    resource_spans.resource.attributes.add(key="service.name").value.string_value = "benchmark"
    spans = resource_spans.scope_spans.add().spans
    for step in steps:
        span = spans.add(
            trace_id=bytes.fromhex(step["trace_id"]),
            span_id=bytes.fromhex(step["id"]),
            parent_span_id=bytes.fromhex(step.get("parent_id", "")),
            name=step["name"],
            start_time_unix_nano=step["start_us"] * 1000,
            end_time_unix_nano=step["end_us"] * 1000,
        )
        span.status.code = Status.STATUS_CODE_OK if step["status"] == "ok" else Status.STATUS_CODE_ERROR
        span.status.message = step.get("error_message", "")
        for key, value in _build_attributes(step).items():
            if isinstance(value, int):
                span.attributes.add(key=key).value.int_value = value
            else:
                span.attributes.add(key=key).value.string_value = value
    return request.SerializeToString()


def _build_attributes(step: Step) -> dict[str, Any]:
    """Describe a step in both the GenAI and the OpenInference conventions, so that every peer can read it."""
    attributes = {
        "gen_ai.operation.name": _GENAI_OPERATIONS[step["kind"]],
        "openinference.span.kind": _OPENINFERENCE_KINDS[step["kind"]],
        "gen_ai.agent.name": step["agent"],
        "user.id": step["user"],
        "input.value": step["input"],
        "output.value": step["output"],
    }
    if "tags" in step:
        attributes["tag.tags"] = orjson.dumps(step["tags"]).decode()
    if "error_type" in step:
        attributes["error.type"] = step["error_type"]
    if call := step.get("call"):
        attributes |= {
            "gen_ai.provider.name": call["provider"],
            "llm.provider": call["provider"],
            "gen_ai.request.model": call["model"],
            "llm.model_name": call["model"],
            "gen_ai.response.id": call["response_id"],
            "gen_ai.usage.input_tokens": call["usage"]["input_tokens"],
            "llm.token_count.prompt": call["usage"]["input_tokens"],
            "gen_ai.usage.output_tokens": call["usage"]["output_tokens"],
            "llm.token_count.completion": call["usage"]["output_tokens"],
        }
    elif step["kind"] == "tool":
        attributes |= {"gen_ai.tool.name": step["name"], "tool.name": step["name"]}
    return attributes


@dataclass(frozen=True)
class IngestProtocol:
    path: str
    content_type: str
    encode_batch: Callable[[list[Step]], bytes]


OTLP = IngestProtocol("/v1/traces", "application/x-protobuf", _encode_otlp)
NATIVE = IngestProtocol("/api/v1/steps", "application/json", _encode_native)
