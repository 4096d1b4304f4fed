"""Frameworks with their OpenTelemetry instrumentors in the same process, against a real tracker."""

from collections import Counter
from decimal import Decimal

import pytest
from langchain_core.tools import tool
from openinference.instrumentation.langchain import LangChainInstrumentor
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_ai.models.instrumented import InstrumentationSettings

import runtab
from tests.runtab.conftest import detach_tracker
from tests.runtab.integrations.providers.test_tool_messages import OSLO, run_chat_loop
from tests.support.frameworks import create_graph, create_pydantic_agent
from tests.support.tool_script import QUESTION, build_script

STATE = {"messages": [("user", QUESTION)]}
TURNS = ([("divide", {"divisor": 1})], [("divide", {"divisor": 0})])


def divide(divisor: int) -> float:
    """Divide one by a number."""
    return 1 / divisor


@pytest.fixture
def tracer_provider(tracker, monkeypatch):
    monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)
    headers = {"Authorization": f"Bearer {tracker.key}"}
    tracer_provider = TracerProvider()
    tracer_provider.add_span_processor(
        BatchSpanProcessor(OTLPSpanExporter(f"{tracker.url}/v1/traces", headers=headers, timeout=60))
    )
    LangChainInstrumentor().instrument(tracer_provider=tracer_provider)
    yield tracer_provider
    LangChainInstrumentor().uninstrument()
    tracer_provider.shutdown()
    detach_tracker()


def test_each_invocation_is_one_run_with_its_spend_tools_and_agent(tracker, tracer_provider, provider):
    """One test, because starting a tracker is slow."""
    tracker.post("/budgets", {"agent": "blocked", "period": "day", "limit_usd": "0.000001", "action": "stop"})
    runtab.init(tracker.url, tracker.key)
    tracer = tracer_provider.get_tracer("app")
    seen_run_ids = set()

    def get_new_runs():
        assert tracer_provider.force_flush()
        assert runtab.flush(60) == 0
        runs = [run for run in tracker.get("/runs")["results"] if run["id"] not in seen_run_ids]
        seen_run_ids.update(run["id"] for run in runs)
        return runs

    def invoke_graph(name):
        provider.script = build_script(*TURNS)
        create_graph(provider.url, [divide], name).invoke(STATE)

    def assert_one_run(agent, tool_calls=2, tool_failures=1, model_calls=3):
        [run] = get_new_runs()
        assert (run["agent"], run["status"]) == (agent, "ok")
        assert (run["model_calls"], run["tool_calls"], run["tool_failures"]) == (model_calls, tool_calls, tool_failures)
        assert Decimal(run["cost_usd"]) == sum(call.cost_usd for call in provider.calls[-model_calls:])
        steps = tracker.get(f"/runs/{run['id']}")["steps"]
        assert sum(not step["parent_id"] for step in steps) == 1

    invoke_graph("researcher")
    assert_one_run("researcher")

    with runtab.run("support"):
        invoke_graph("researcher")
    assert_one_run("support")

    with tracer.start_as_current_span("GET /ask"):
        invoke_graph("researcher")
    assert_one_run("researcher")

    provider.script = build_script(TURNS[0])
    agent = create_pydantic_agent(provider.url, [divide], "analyst")
    agent.instrument = InstrumentationSettings(tracer_provider=tracer_provider)
    agent.run_sync(QUESTION)
    assert_one_run("analyst", tool_calls=1, tool_failures=0, model_calls=2)

    def call_traced_tool(name, arguments):
        with tracer.start_as_current_span(name, attributes={"gen_ai.tool.name": name}):
            return "Rain"

    provider.script = build_script([OSLO])
    with runtab.run("forecaster"):
        run_chat_loop(provider, call_traced_tool)
    assert_one_run("forecaster", tool_calls=1, tool_failures=0, model_calls=2)

    # Outside any run, a step and its span are in different traces.
    provider.script = build_script([OSLO])
    run_chat_loop(provider, call_traced_tool)
    tool(divide).invoke({"divisor": 1})
    assert Counter(run["tool_calls"] for run in get_new_runs()) == {0: 2, 1: 2}

    for repetition_count in (4, 5):
        provider.script = build_script(*[TURNS[0]] * repetition_count)
        create_graph(provider.url, [divide], "repeater").invoke(STATE)
    assert {run["tool_calls"]: run["looping"] for run in get_new_runs()} == {4: False, 5: True}

    call_count = len(provider.calls)
    with pytest.raises(runtab.BudgetExceeded):
        invoke_graph("blocked")
    with pytest.raises(runtab.BudgetExceeded), runtab.run("support"):
        invoke_graph("blocked")
    assert len(provider.calls) == call_count
    assert [run["status"] for run in get_new_runs()] == ["stopped", "stopped"]
    tracker.verify()
