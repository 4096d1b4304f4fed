"""Runs an agent of each framework with one signature."""

import asyncio
from functools import partial

from tests.support.providers import GPT, create_openai_client
from tests.support.tool_script import MAX_OUTPUT_TOKENS, QUESTION

TRACING_OFF = {
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


def create_graph(url, tools, name=None, checkpointer=None):
    import httpx2
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    model = ChatOpenAI(
        model=GPT,
        base_url=f"{url}/v1",
        api_key="k",
        max_tokens=MAX_OUTPUT_TOKENS,
        stream_usage=True,
        http_client=httpx2.Client(verify=False, trust_env=False),
        http_async_client=httpx2.AsyncClient(verify=False, trust_env=False),
    ).bind_tools(tools)
    graph = StateGraph(MessagesState)
    graph.add_node("model", (lambda state: state["messages"]) | model | (lambda message: {"messages": [message]}))
    graph.add_node("tools", ToolNode(tools, handle_tool_errors=True))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return graph.compile(name=name, checkpointer=checkpointer)


async def run_langgraph(method_name, url, tools, name):
    method = getattr(create_graph(url, tools, name), method_name)
    state = {"messages": [("user", QUESTION)]}
    if method_name == "invoke":
        await asyncio.to_thread(method, state)
    elif method_name == "ainvoke":
        await method(state)
    elif method_name == "stream":
        await asyncio.to_thread(list, method(state, stream_mode="messages"))
    else:
        async for _ in method(state):
            pass


def create_openai_agent(url, tools, name, **options):
    import agents

    agents.set_tracing_disabled(True)
    return agents.Agent(
        name,
        model=agents.OpenAIResponsesModel(GPT, create_openai_client(url, asynchronous=True)),
        model_settings=agents.ModelSettings(max_tokens=MAX_OUTPUT_TOKENS),
        tools=[tool if isinstance(tool, agents.FunctionTool) else agents.function_tool(tool) for tool in tools],
        **options,
    )


async def run_openai_agents(is_streamed, url, tools, name, **options):
    import agents

    agent = create_openai_agent(url, tools, name, **options)
    if is_streamed:
        async for _ in agents.Runner.run_streamed(agent, QUESTION, max_turns=50).stream_events():
            pass
    else:
        await agents.Runner.run(agent, QUESTION, max_turns=50)


def create_pydantic_agent(url, tools, name, **options):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(GPT, provider=OpenAIProvider(openai_client=create_openai_client(url, asynchronous=True)))
    return Agent(model, name=name, tools=tools, model_settings={"max_tokens": MAX_OUTPUT_TOKENS}, **options)


async def run_pydantic_ai(is_streamed, url, tools, name):
    agent = create_pydantic_agent(url, tools, name)
    if is_streamed:
        async with agent.run_stream(QUESTION) as result:
            await result.get_output()
    else:
        await agent.run(QUESTION)


# Each takes the provider's URL, a list of functions and the agent's name.
RUNNERS = {
    "langgraph-invoke": partial(run_langgraph, "invoke"),
    "langgraph-ainvoke": partial(run_langgraph, "ainvoke"),
    "langgraph-stream": partial(run_langgraph, "stream"),
    "langgraph-astream_events": partial(run_langgraph, "astream_events"),
    "openai_agents-run": partial(run_openai_agents, False),
    "openai_agents-run_streamed": partial(run_openai_agents, True),
    "pydantic_ai-run": partial(run_pydantic_ai, False),
    "pydantic_ai-run_stream": partial(run_pydantic_ai, True),
}
