"""The paths of LiteLLM and CrewAI that the coverage table does not take."""

import asyncio
import inspect

import litellm
import pytest
from crewai import LLM, Agent, Crew, Task

import runtab
from runtab.testing import Reply
from tests.support.coverage.libraries import (
    CHAT_OPTIONS,
    CLAUDE,
    GEMINI,
    GPT,
    MESSAGES,
    build_litellm_options,
    collect_items,
    create_router,
)

TINY_BUDGET_USD = "0.000001"


def call_and_wait(function, **options):
    result = function(**options)
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def get_model_statuses(fake_tracker):
    return [step["status"] for step in fake_tracker.get_steps("model")]


@pytest.mark.parametrize(("model", "expected_call_count"), [(f"anthropic/{CLAUDE}", 2), (f"openai/{GPT}", 4)])
def test_limit_in_code_stops_litellm(fake_tracker, provider, model, expected_call_count):
    provider.script = lambda request: Reply("ok", input_tokens=1000, output_tokens=1000)

    def call_repeatedly():
        for _ in range(10):
            litellm.completion(model=model, max_tokens=1000, messages=[{"role": "user", "content": "word " * 800}])

    with pytest.raises(runtab.BudgetExceeded), runtab.run("crew", budget_usd=0.05):
        call_repeatedly()
    assert len(provider.calls) == expected_call_count


@pytest.mark.parametrize("function", [litellm.completion, litellm.acompletion])
@pytest.mark.parametrize("is_primary_rejected", [True, False])
def test_fallbacks_argument_stops_at_a_rejection(fake_tracker, provider, function, is_primary_rejected):
    provider.script = lambda request: Reply(status=500)
    models = ["openai/gpt-4o-mini"] * (not is_primary_rejected) + [f"anthropic/{CLAUDE}", "openai/gpt-4.1-nano"]
    with pytest.raises(runtab.BudgetExceeded), runtab.run("bot", budget_usd="0.005"):
        call_and_wait(function, model=models[0], fallbacks=models[1:], max_retries=0, **CHAT_OPTIONS)
    assert get_model_statuses(fake_tracker) == ["error"] * (not is_primary_rejected) + ["stopped"]


@pytest.mark.parametrize("method_name", ["completion", "acompletion"])
def test_router_keeps_its_deployment_after_rejections_and_falls_back_from_errors(fake_tracker, provider, method_name):
    function = getattr(create_router(provider.url), method_name)
    for _ in range(8):
        with pytest.raises(runtab.BudgetExceeded), runtab.run("bot", budget_usd=TINY_BUDGET_USD):
            call_and_wait(function, model="primary", **CHAT_OPTIONS)
    call_and_wait(function, model="primary", **CHAT_OPTIONS)
    assert [call.request.model for call in provider.calls] == [CLAUDE]

    provider.script = lambda request: Reply(status=500) if request.model == CLAUDE else "Paris"
    assert call_and_wait(function, model="primary", num_retries=0, **CHAT_OPTIONS).choices[0].message.content == "Paris"


def test_call_made_while_handling_a_rejection_raises_its_own_error(fake_tracker, provider):
    provider.script = lambda request: Reply(status=400)
    try:
        with runtab.run("bot", budget_usd=TINY_BUDGET_USD):
            litellm.completion(model=f"anthropic/{CLAUDE}", **CHAT_OPTIONS)
    except runtab.BudgetExceeded:
        with pytest.raises(litellm.BadRequestError):
            litellm.completion(model=f"anthropic/{CLAUDE}", **CHAT_OPTIONS)
    assert get_model_statuses(fake_tracker) == ["stopped", "error"]


@pytest.mark.parametrize("model", [f"gemini/{GEMINI}", f"openai/{GPT}"])
@pytest.mark.parametrize("stream", [False, True])
async def test_reply_cut_by_the_output_cap_raises(fake_tracker, provider, model, stream):
    provider.script = lambda request: Reply("word" * 30, output_tokens=50_000)

    async def read_reply():
        options = build_litellm_options(provider.url, model)
        result = await litellm.acompletion(messages=MESSAGES, stream=stream, num_retries=2, **options)
        return await collect_items(result) if stream else result

    with pytest.raises(runtab.BudgetExceeded), runtab.run("bot", budget_usd="0.05"):
        await read_reply()
    assert len(provider.calls) == 1
    assert get_model_statuses(fake_tracker) == ["stopped"]


@pytest.mark.parametrize(
    ("llm_options", "agent_options"),
    [({"is_litellm": True}, {}), ({"is_litellm": True, "stream": True}, {}), ({}, {"max_execution_time": 60})],
)
def test_crew_is_not_executed_again(fake_tracker, provider, llm_options, agent_options):
    llm = LLM(model=f"openai/{GPT}", max_tokens=100, **llm_options)
    agent = Agent(role="Geographer", goal="Answer.", backstory="Knows maps.", llm=llm, **agent_options)
    crew = Crew(agents=[agent], tasks=[Task(description="A question.", expected_output="A city.", agent=agent)])
    with pytest.raises(runtab.BudgetExceeded), runtab.run("bot", budget_usd=TINY_BUDGET_USD):
        crew.kickoff()
    assert get_model_statuses(fake_tracker) == ["stopped"]
