"""`@tool` under other frameworks' decorators: their schemas are unchanged, and their calls are recorded."""

import pydantic_ai
import pytest
from agents.tool_context import ToolContext
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool as langchain_tool
from pydantic_ai.models.test import TestModel as ScriptedModel

import agents
from runtab.tools import ExecutionContext, tool


@pytest.fixture(autouse=True)
def disable_framework_tracing(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    agents.set_tracing_disabled(True)
    pydantic_ai.Agent.instrument_all(False)


def get_recorded_calls(fake_tracker):
    return [{key: step[key] for key in ("name", "input", "output")} for step in fake_tracker.get_steps("tool")]


async def test_langchain_tool_keeps_schema_and_is_recorded(fake_tracker):
    @langchain_tool
    @tool
    def search(query: str, config: RunnableConfig, context: ExecutionContext) -> bool:
        """Search the web."""
        return context.is_tracked and config["configurable"]["ok"]

    @langchain_tool
    @tool
    async def fetch(url: str) -> str:
        """Fetch a page."""
        return url

    assert search.name == "search"
    assert search.description == "Search the web."
    assert list(search.args) == ["query"]
    assert search.invoke({"query": "a"}, {"configurable": {"ok": True}}) is True
    assert await fetch.ainvoke({"url": "u"}) == "u"
    assert get_recorded_calls(fake_tracker) == [
        {"name": "search", "input": {"query": "a"}, "output": True},
        {"name": "fetch", "input": {"url": "u"}, "output": "u"},
    ]


async def test_openai_agents_tool_keeps_schema_and_is_recorded(fake_tracker):
    @agents.function_tool
    @tool
    async def search(wrapper: agents.RunContextWrapper[str], context: ExecutionContext, query: str) -> str:
        """Search the web."""
        return f"{wrapper.context} {context.is_tracked} {query}"

    assert search.description == "Search the web."
    assert list(search.params_json_schema["properties"]) == ["query"]
    arguments = '{"query": "a"}'
    call = ToolContext("mine", tool_name="search", tool_call_id="1", tool_arguments=arguments)
    assert await search.on_invoke_tool(call, arguments) == "mine True a"
    assert get_recorded_calls(fake_tracker) == [{"name": "search", "input": {"query": "a"}, "output": "mine True a"}]


async def test_pydantic_ai_tool_keeps_schema_and_is_recorded(fake_tracker):
    model = ScriptedModel()
    agent = pydantic_ai.Agent(model, deps_type=str)

    @agent.tool
    @tool
    def search(run: pydantic_ai.RunContext[str], query: str, context: ExecutionContext) -> str:
        """Search the web."""
        return f"{run.deps} {context.is_tracked}"

    assert "mine True" in (await agent.run("Go.", deps="mine")).output
    [definition] = model.last_model_request_parameters.function_tools
    assert definition.description == "Search the web."
    assert list(definition.parameters_json_schema["properties"]) == ["query"]
    assert get_recorded_calls(fake_tracker) == [{"name": "search", "input": {"query": "a"}, "output": "mine True"}]
