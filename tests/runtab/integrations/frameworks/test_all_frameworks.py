"""What holds for every framework, through each of its ways to run an agent."""

from decimal import Decimal
from functools import partial

import pytest
from pydantic_ai import ModelRetry

import runtab
from tests.support.frameworks import RUNNERS
from tests.support.providers import call_chat, create_openai_client
from tests.support.services import wait_until
from tests.support.tool_script import build_script, format_tree

ADD = ("add", {"a": 1, "b": 2})
ONE_PER_FRAMEWORK = ["langgraph-invoke", "openai_agents-run", "pydantic_ai-run"]

parametrize_frameworks = pytest.mark.parametrize("run_agent", ONE_PER_FRAMEWORK, indirect=True)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    if b < 0:
        raise ModelRetry("b is negative")  # any exception, but Pydantic AI continues only after this one
    return a + b


@pytest.fixture(params=RUNNERS)
def run_agent(request, provider):
    return partial(RUNNERS[request.param], provider.url)


async def test_invocation_is_one_run_with_tools_and_failures(fake_tracker, provider, run_agent, sum_cost_usd):
    def ask_model() -> str:
        """Call a model."""
        return call_chat(create_openai_client(provider.url)).choices[0].message.content

    provider.script = build_script([ADD], [("add", {"a": 1, "b": -1})], [("ask_model", {})])
    await run_agent([add, ask_model], "adder")
    assert runtab.current_run() is None
    steps = fake_tracker.get_steps()
    assert format_tree(steps) == [
        "adder",
        "adder/model",
        "adder/add",
        "adder/model",
        "adder/add error:ModelRetry",
        "adder/model",
        "adder/ask_model",
        "adder/ask_model/model",
        "adder/model",
    ]
    assert {(step["trace_id"], step["agent"]) for step in steps} == {(steps[0]["trace_id"], "adder")}
    successful_call, failed_call, _ = fake_tracker.get_steps("tool")
    assert successful_call["input"] == {"a": 1, "b": 2}
    assert str(successful_call["output"]) == "3"
    assert failed_call["error_message"] == "b is negative"
    assert sum_cost_usd(*fake_tracker.get_steps("model")) == provider.bill_usd


async def test_max_steps_stops_tool_and_model_gets_no_message(fake_tracker, provider, run_agent):
    provider.script = build_script([ADD])
    with pytest.raises(runtab.BudgetExceeded), runtab.run("adder", max_steps=1):
        await run_agent([add], "adder")
    assert format_tree(fake_tracker.get_steps()) == [
        "adder stopped:BudgetExceeded",
        "adder/model",
        "adder/add stopped:BudgetExceeded",
    ]


async def test_rejection_inside_tool_reaches_caller(fake_tracker, provider, run_agent):
    def delegate() -> str:
        """Start a sub-agent that has no budget."""
        with runtab.run("helper", budget_tokens=1):
            return call_chat(create_openai_client(provider.url), max_tokens=100)

    provider.script = build_script([("delegate", {})])
    with pytest.raises(runtab.BudgetExceeded, match="helper"):
        await run_agent([delegate], "adder")
    assert len(provider.calls) == 1
    assert fake_tracker.get_step("tool")["status"] == "stopped"


@parametrize_frameworks
@pytest.mark.parametrize("options", [{}, {"name": "sum", "cost_usd": "0.01"}], ids=["free", "renamed-and-priced"])
async def test_decorated_tool_counts_once(fake_tracker, provider, run_agent, options):
    provider.script = build_script([ADD], [("add", {"a": 1, "b": -1})])
    with runtab.run("adder", max_steps=5, budget_usd=1) as run:
        await run_agent([runtab.tool(add, **options)], "adder")
        assert run.remaining.steps == 0
    tree = ["adder", "adder/model", "adder/add", "adder/model", "adder/add error:ModelRetry", "adder/model"]
    assert format_tree(fake_tracker.get_steps()) == tree
    expected_call = {"cost_usd": "0.01"} if options else None
    assert [step.get("call") for step in fake_tracker.get_steps("tool")] == [expected_call] * 2


@parametrize_frameworks
async def test_decorated_tool_gets_call_id_and_same_key_in_another_run(fake_tracker, provider, run_agent):
    contexts = []

    @runtab.tool
    def refund(order: int, context: runtab.ExecutionContext) -> None:
        """Refund an order."""
        contexts.append(context)

    for _ in range(2):
        provider.script = build_script([("refund", {"order": 7}, "call_1")], [("refund", {"order": 7}, "call_2")])
        await run_agent([refund], "support")
    keys = [context.idempotency_key for context in contexts]
    assert [keys.index(key) for key in keys] == [0, 1, 0, 1]
    assert [(context.call_id, context.step_index) for context in contexts[:2]] == [("call_1", 0), ("call_2", 1)]


@parametrize_frameworks
async def test_decorated_helper_of_tool_is_its_child(fake_tracker, provider, run_agent):
    def double(number: int) -> int:
        """Double a number."""
        return runtab.tool(add)(number, number)

    provider.script = build_script([("double", {"number": 2})])
    await run_agent([double], "bot")
    assert format_tree(fake_tracker.get_steps("tool")) == ["double", "double/add"]


@parametrize_frameworks
async def test_parallel_valid_and_invalid_calls_count_once_each(fake_tracker, provider, run_agent):
    provider.script = build_script([ADD, ADD, ("add", {"a": "one"})])
    await run_agent([add], "adder")
    assert sorted(step["status"] for step in fake_tracker.get_steps("tool")) == ["error", "ok", "ok"]
    assert {step["parent_id"] for step in fake_tracker.get_steps("tool")} == {fake_tracker.get_step("agent")["id"]}


@parametrize_frameworks
async def test_agent_inside_named_run_spends_as_that_run(fake_tracker, provider, run_agent):
    provider.script = build_script([ADD])
    with runtab.run("support", user="acme") as run:
        await run_agent([add], "adder")
    steps = fake_tracker.get_steps()
    assert format_tree(steps)[:4] == ["support", "support/adder", "support/adder/model", "support/adder/add"]
    assert {(step["trace_id"], step["agent"], step["user"]) for step in steps} == {(run.id, "support", "acme")}


@parametrize_frameworks
async def test_budget_stops_looping_agent(fake_tracker, provider, run_agent, sum_cost_usd):
    provider.script = build_script(*[[("add", {"a": 1, "b": b})] for b in range(50)])
    with pytest.raises(runtab.BudgetExceeded), runtab.run("adder", budget_usd="0.006"):
        await run_agent([add], "adder")
    assert len(provider.calls) >= 3
    assert provider.bill_usd <= Decimal("0.006")
    assert sum_cost_usd(*[step for step in fake_tracker.get_steps("model") if "call" in step]) == provider.bill_usd


@pytest.mark.parametrize("run_agent", ONE_PER_FRAMEWORK[:1], indirect=True)
async def test_stopped_run_rejects_its_next_tool(fake_tracker, provider, run_agent):
    script = build_script([ADD])

    def stop_run_and_reply(request):
        fake_tracker.policy |= {"version": "2", "stopped_runs": {run.id: "loop"}}
        assert wait_until(context.is_cancelled)
        return script(request)

    @runtab.tool
    def get_context(context: runtab.ExecutionContext):
        return context

    provider.script = stop_run_and_reply
    run = runtab.run("adder")
    with run:
        context = get_context()
        with pytest.raises(runtab.BudgetExceeded) as rejection:
            await run_agent([add], "adder")
    assert rejection.value.reason == "loop"
    assert format_tree(fake_tracker.get_steps("tool"))[-1] == "add stopped:BudgetExceeded"


@parametrize_frameworks
async def test_disabled_integrations_record_only_model_calls(unattached_fake_tracker, provider, run_agent):
    unattached_fake_tracker.init()
    names = ["langchain", "langgraph", "openai_agents", "pydantic_ai", "tool_messages"]
    unattached_fake_tracker.init(disabled_integrations=names)
    provider.script = build_script([ADD])
    await run_agent([add], "adder")
    assert format_tree(unattached_fake_tracker.get_steps()) == ["model", "model"]


def test_init_imports_no_framework_and_ignores_host_package_named_agents(unattached_fake_tracker, tmp_path):
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents" / "__init__.py").touch()
    (tmp_path / "agents" / "run.py").touch()
    result = unattached_fake_tracker.run_script(
        """
        import sys, runtab
        runtab.init()
        print(*{"langchain_core", "langgraph", "agents", "pydantic_ai", "mcp", "opentelemetry"} & set(sys.modules))
        import agents.run
        """,
        PYTHONPATH=str(tmp_path),
    )
    assert (result.stdout.strip(), result.stderr) == ("", "")
