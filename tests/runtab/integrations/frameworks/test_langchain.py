from langchain_core.tools import ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

import runtab
from runtab.client import get_client
from tests.support.frameworks import create_graph
from tests.support.tool_script import ANSWER, QUESTION, build_script, format_tree

STATE = {"messages": [("user", QUESTION)]}


@tool
def refund(order: int) -> str:
    """Refund an order, once a person approves."""
    return interrupt("Approve?")


def test_interrupted_tool_counts_once_when_resumed(fake_tracker, provider):
    provider.script = build_script([("refund", {"order": 7})])
    graph = create_graph(provider.url, [refund], "support", InMemorySaver())
    config = {"configurable": {"thread_id": "1"}}
    graph.invoke(STATE, config)
    graph.invoke(Command(resume="approved"), config)
    assert {step["status"] for step in fake_tracker.get_steps()} == {"ok"}
    assert fake_tracker.get_step("tool")["output"] == "approved"


def test_named_subgraph_is_sub_agent_of_unnamed_graph(fake_tracker, provider):
    provider.script = build_script()
    graph = StateGraph(MessagesState)
    graph.add_node("first", create_graph(provider.url, [refund], "researcher"))
    graph.add_node("second", create_graph(provider.url, [refund]))
    graph.add_edge(START, "first").add_edge("first", "second").compile().invoke(STATE)
    root = get_client().config.default_agent
    assert format_tree(fake_tracker.get_steps()) == [
        root,
        f"{root}/researcher",
        f"{root}/researcher/model",
        f"{root}/model",
    ]
    assert [step["agent"] for step in fake_tracker.get_steps("model")] == ["researcher", root]


def test_stream_consumer_is_outside_run_and_closing_cancels_it(fake_tracker, provider):
    stream = create_graph(provider.url, [refund]).stream(STATE, {"run_name": "support"})
    next(stream)
    assert runtab.current_run() is None
    stream.close()
    assert format_tree(fake_tracker.get_steps("agent")) == ["support cancelled:GeneratorExit"]


def test_run_records_last_message_of_its_input_and_output(fake_tracker, provider):
    provider.script = build_script()
    create_graph(provider.url, [refund], "support").invoke({"messages": [("user", "Earlier"), ("user", QUESTION)]})
    step = fake_tracker.get_step("agent")
    assert step["input"] == {"messages": [["user", QUESTION]]}
    assert [message["content"] for message in step["output"]["messages"]] == [ANSWER]


def test_unknown_tool_is_derived_from_messages(fake_tracker, provider):
    provider.script = build_script([("imagined", {})])
    create_graph(provider.url, [refund], "support").invoke(STATE)
    assert format_tree(fake_tracker.get_steps())[2] == "support/(unknown) error:UnknownTool"


async def test_handled_error_of_call_without_id_is_failure(fake_tracker):
    @tool
    def search(page: int) -> str:
        """Search the orders."""
        raise ToolException("No such page")

    search.handle_tool_error = True
    search.handle_validation_error = "Invalid page"
    assert search.invoke({"page": 2}) == await search.ainvoke({"page": 2}) == "No such page"
    assert search.invoke({"page": "last"}) == "Invalid page"
    outcomes = [(step["status"], step.get("error_message")) for step in fake_tracker.get_steps("tool")]
    assert outcomes == [("error", "No such page"), ("error", "No such page"), ("error", "Invalid page")]


async def test_handled_tool_error_outside_graph_is_failure(fake_tracker):
    @tool
    async def search(query: str) -> str:
        """Search the web."""
        raise ToolException("No results.")

    search.handle_tool_error = True
    await search.ainvoke({"type": "tool_call", "id": "1", "name": "search", "args": {"query": "a"}})
    assert runtab.current_run() is None
    assert format_tree(fake_tracker.get_steps()) == ["search error:ToolFailed"]
