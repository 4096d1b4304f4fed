import pytest
from agents.mcp import MCPServer as AgentsServer
from mcp import Client
from mcp.server import MCPServer

import runtab
from tests.support.frameworks import RUNNERS, run_openai_agents
from tests.support.tool_script import build_script, format_tree

server = MCPServer("weather")


@server.tool()
def get_forecast(city: str) -> str:
    """Return the forecast."""
    return {"Oslo": "Rain"}[city]


TURNS = ([("get_forecast", {"city": "Oslo"})], [("get_forecast", {"city": "Atlantis"})])
EXPECTED_TOOLS = ["get_forecast", "get_forecast error:FlaggedResult"]


async def test_client_and_session_calls_count_once_with_failures(fake_tracker):
    async with Client(server) as client, runtab.run("bot", max_steps=2):
        await client.call_tool("get_forecast", {"city": "Oslo"})
        await client.session.call_tool("get_forecast", arguments={"city": "Atlantis"})
        with pytest.raises(runtab.BudgetExceeded):
            await client.call_tool("get_forecast", {"city": "Oslo"})
    steps = fake_tracker.get_steps("tool")
    assert format_tree(steps) == [*EXPECTED_TOOLS, "get_forecast stopped:BudgetExceeded"]
    assert steps[0]["input"] == {"city": "Oslo"}
    assert steps[0]["output"]["content"][0]["text"] == "Rain"


@pytest.mark.parametrize("runner_name", ["langgraph-ainvoke", "pydantic_ai-run"])
@pytest.mark.parametrize("decorate", [lambda function: function, runtab.tool], ids=["plain", "decorated"])
async def test_call_inside_framework_tool_counts_once(fake_tracker, provider, runner_name, decorate):
    async def get_forecast(city: str) -> str:
        """Return the forecast."""
        return (await client.call_tool("get_forecast", {"city": city})).content[0].text

    provider.script = build_script(*TURNS)
    async with Client(server) as client:
        await RUNNERS[runner_name](provider.url, [decorate(get_forecast)], "bot")
    assert format_tree(fake_tracker.get_steps("tool")) == EXPECTED_TOOLS


async def test_server_of_openai_agents_counts_once(fake_tracker, provider):
    class InProcessServer(AgentsServer):
        name = "weather"
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, *_):
            return (await client.list_tools()).tools

        async def call_tool(self, tool_name, arguments, meta=None):
            return await client.call_tool(tool_name, arguments)

    provider.script = build_script(*TURNS)
    async with Client(server) as client:
        await run_openai_agents(False, provider.url, [], "bot", mcp_servers=[InProcessServer()])
    assert format_tree(fake_tracker.get_steps("tool")) == EXPECTED_TOOLS


async def test_dispatched_call_under_another_name_counts_once(fake_tracker):
    async def weather(city: str):
        return await client.call_tool("get_forecast", {"city": city})

    async with Client(server) as client:
        await runtab.collect_tools(weather).call_async("weather", {"city": "Atlantis"})
    assert format_tree(fake_tracker.get_steps()) == ["weather error:FlaggedResult"]
