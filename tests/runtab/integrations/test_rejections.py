"""BudgetExceeded is neither wrapped, retried nor replaced by a fallback, and every other error still is."""

import asyncio
import socket

import anthropic
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, ModelRetryMiddleware
from langchain_core.runnables import RunnableLambda
from langchain_openai import ChatOpenAI

import runtab
from runtab.testing import Provider
from tests.support.providers import HELLO, call_messages, create_anthropic_client


async def collect_items(iterable):
    return [item async for item in iterable]


INVOCATIONS = {
    "invoke": lambda runnable: runnable.invoke("question"),
    "unbound invoke": lambda runnable: type(runnable).invoke(runnable, "question"),
    "ainvoke": lambda runnable: asyncio.run(runnable.ainvoke("question")),
    "stream": lambda runnable: next(iter(runnable.stream("question"))),
    "astream": lambda runnable: asyncio.run(collect_items(runnable.astream("question")))[0],
    "batch": lambda runnable: runnable.batch(["question"])[0],
    "abatch": lambda runnable: asyncio.run(runnable.abatch(["question"]))[0],
}


def build_failing_runnable(error, inputs):
    def raise_error(value):
        inputs.append(value)
        raise error

    return RunnableLambda(raise_error)


@pytest.mark.parametrize("invoke", INVOCATIONS.values(), ids=INVOCATIONS)
def test_langchain_falls_back_from_any_error_but_a_rejection(fake_tracker, invoke):
    fallback = RunnableLambda(lambda value: "fallback")
    rejected = build_failing_runnable(runtab.BudgetExceeded(), [])
    failing = build_failing_runnable(ConnectionError(), [])
    assert invoke(failing.with_fallbacks([fallback])) == "fallback"
    assert invoke(rejected.with_fallbacks([fallback], exceptions_to_handle=(runtab.BudgetExceeded,))) == "fallback"
    with pytest.raises(runtab.BudgetExceeded):
        invoke(failing.with_fallbacks([rejected, fallback]))


@pytest.mark.parametrize("invocation", ["invoke", "ainvoke", "batch", "abatch"])
@pytest.mark.parametrize(("error_class", "attempt_count"), [(runtab.BudgetExceeded, 1), (ConnectionError, 3)])
def test_langchain_retries_any_error_but_a_rejection(fake_tracker, invocation, error_class, attempt_count):
    inputs = []
    with pytest.raises(error_class):
        INVOCATIONS[invocation](build_failing_runnable(error_class(), inputs).with_retry(wait_exponential_jitter=False))
    assert len(inputs) == attempt_count


def test_agent_middleware_neither_retries_nor_falls_back(fake_tracker):
    with Provider() as provider:
        model = ChatOpenAI(model="gpt-4o", base_url=f"{provider.url}/v1", api_key="none", max_tokens=100)
        agent = create_agent(model, middleware=[ModelFallbackMiddleware(model), ModelRetryMiddleware(initial_delay=0)])
        with pytest.raises(runtab.BudgetExceeded), runtab.run("bot", budget_usd="0.000001"):
            agent.invoke({"messages": HELLO})
    assert [step["status"] for step in fake_tracker.get_steps("model")] == ["stopped"]


def test_call_made_while_handling_a_rejection_raises_its_own_error(fake_tracker):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        client = create_anthropic_client(f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}", max_retries=0)
        try:
            raise runtab.BudgetExceeded
        except runtab.BudgetExceeded:
            with pytest.raises(anthropic.APIConnectionError):
                call_messages(client)
