"""CrewAI's crews, agents and tools, without decorators."""

import asyncio

import pytest
from crewai import LLM, Agent, Crew, Task
from crewai.tools import BaseTool, tool

import runtab
from tests.support.tool_script import ANSWER, MAX_OUTPUT_TOKENS, QUESTION, build_script, format_tree

DIVIDE = ("divide_one", {"divisor": 2})
DIVIDE_BY_ZERO = ("divide_one", {"divisor": 0})


def divide(divisor: int) -> float:
    """Divide one by a number."""
    return 1 / divisor


class DivideTool(BaseTool):
    name: str = "Divide One"
    description: str = "Divide one by a number."

    def _run(self, divisor: int) -> float:
        return 1 / divisor


def create_agent(agent_tool):
    llm = LLM(model="openai/gpt-4o", max_tokens=MAX_OUTPUT_TOKENS)
    return Agent(role="Analyst", goal="Answer.", backstory="Knows numbers.", llm=llm, tools=[agent_tool])


def create_crew(agent, **options):
    task = Task(description=QUESTION, expected_output="A number.", agent=agent)
    return Crew(name="finance", agents=[agent], tasks=[task], **options)


RUNNERS = {
    "kickoff": lambda agent: create_crew(agent).kickoff(),
    "akickoff": lambda agent: asyncio.run(create_crew(agent).akickoff()),
    "stream": lambda agent: list(create_crew(agent, stream=True).kickoff()),
}
TOOL_FACTORIES = {
    "function": lambda: tool("Divide One")(divide),
    "class": DivideTool,
    "decorated": lambda: tool("Divide One")(runtab.tool(divide)),
}


@pytest.mark.parametrize(("runner_name", "tool_name"), list(zip(RUNNERS, TOOL_FACTORIES, strict=True)))
def test_crew_is_one_run_with_agents_tools_and_failures(fake_tracker, provider, runner_name, tool_name):
    provider.script = build_script([DIVIDE], [DIVIDE_BY_ZERO])
    RUNNERS[runner_name](create_agent(TOOL_FACTORIES[tool_name]()))
    assert format_tree(fake_tracker.get_steps()) == [
        "finance",
        "finance/Analyst",
        "finance/Analyst/model",
        "finance/Analyst/divide_one",
        "finance/Analyst/model",
        "finance/Analyst/divide_one error:ZeroDivisionError",
        "finance/Analyst/model",
    ]
    assert {step["agent"] for step in fake_tracker.get_steps("model")} == {"Analyst"}
    assert fake_tracker.get_steps("tool")[0]["input"] == {"divisor": 2}


def test_agent_name_does_not_vary_with_inputs(fake_tracker, provider):
    agent = create_agent(DivideTool())
    agent.role = "{topic} analyst\n"
    create_crew(agent).kickoff(inputs={"topic": "Tax"})
    assert fake_tracker.get_step("model")["agent"] == "{topic} analyst"


def test_agent_without_crew_is_one_run(fake_tracker, provider):
    provider.script = build_script([DIVIDE])
    create_agent(DivideTool()).kickoff(QUESTION)
    assert format_tree(fake_tracker.get_steps()) == ["Analyst", "Analyst/model", "Analyst/divide_one", "Analyst/model"]
    assert fake_tracker.get_step("agent")["output"] == ANSWER


@pytest.mark.parametrize(("runner_name", "call_count"), [("kickoff", 1), ("kickoff", 2), ("akickoff", 1)])
def test_rejected_tool_reaches_caller_and_not_model(fake_tracker, provider, runner_name, call_count):
    provider.script = build_script([DIVIDE] * call_count)
    agent = create_agent(tool("Divide One")(runtab.tool(divide, cost_usd=5)))
    with pytest.raises(runtab.BudgetExceeded), runtab.run("finance", budget_usd=1):
        RUNNERS[runner_name](agent)
    assert len(provider.calls) == 1
    assert {step["status"] for step in fake_tracker.get_steps() if step["kind"] != "model"} == {"stopped"}
