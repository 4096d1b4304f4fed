"""Each `call_*` function makes one model call with a library, with its retries and fallbacks on, and returns the text.

A library is imported inside its function, because no environment has them all.
"""

import asyncio
import inspect
import json
from functools import partial

import pytest

import runtab
from runtab.tracing.step import get_parent_step
from tests.support.coverage.check import FINAL_ANSWER, MAX_CALL_COUNT, OUTPUT_TOKENS

GPT = "gpt-4o"
CLAUDE = "claude-sonnet-4-5"
GEMINI = "gemini-2.5-pro"
BEDROCK_CLAUDE = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]
CHAT_OPTIONS = {"messages": MESSAGES, "max_tokens": OUTPUT_TOKENS}
CONVERSE_OPTIONS = {
    "modelId": BEDROCK_CLAUDE,
    "messages": [{"role": "user", "content": [{"text": QUESTION}]}],
    "inferenceConfig": {"maxTokens": OUTPUT_TOKENS},
}


def spend_until_rejected(call_sync, call_async, case):
    """Repeat the call that `case.mode` selects until BudgetExceeded, and check the text of each reply."""
    call = call_async if "async" in case.mode else call_sync

    def repeat_call(runner):
        for _ in range(MAX_CALL_COUNT):
            result = call(case.provider.url, "stream" in case.mode)
            text = runner.run(result) if inspect.iscoroutine(result) else result
            assert text in (FINAL_ANSWER, FINAL_ANSWER.removeprefix("Final Answer: "))

    with pytest.raises(runtab.BudgetExceeded), runtab.run(case.agent), asyncio.Runner() as runner:
        repeat_call(runner)
    return 1


def build_spend(call_sync, call_async=None, **options):
    return partial(spend_until_rejected, *[call and partial(call, **options) for call in (call_sync, call_async)])


async def collect_items(iterable):
    return [item async for item in iterable]


def join_chat_chunks(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def call_openai(url, stream):
    import openai

    with openai.OpenAI(http_client=openai.DefaultHttpxClient(verify=False)) as client:
        result = client.chat.completions.create(model=GPT, stream=stream, **CHAT_OPTIONS)
        return join_chat_chunks(result) if stream else result.choices[0].message.content


async def call_openai_async(url, stream):
    import openai

    async with openai.AsyncOpenAI(http_client=openai.DefaultAsyncHttpxClient(verify=False)) as client:
        result = await client.chat.completions.create(model=GPT, stream=stream, **CHAT_OPTIONS)
        return join_chat_chunks(await collect_items(result)) if stream else result.choices[0].message.content


def join_anthropic_events(events):
    return "".join(event.delta.text for event in events if event.type == "content_block_delta")


def call_anthropic(url, stream):
    import anthropic

    with anthropic.Anthropic(http_client=anthropic.DefaultHttpxClient(verify=False)) as client:
        result = client.messages.create(model=CLAUDE, stream=stream, **CHAT_OPTIONS)
        return join_anthropic_events(result) if stream else result.content[0].text


async def call_anthropic_async(url, stream):
    import anthropic

    async with anthropic.AsyncAnthropic(http_client=anthropic.DefaultAsyncHttpxClient(verify=False)) as client:
        result = await client.messages.create(model=CLAUDE, stream=stream, **CHAT_OPTIONS)
        return join_anthropic_events(await collect_items(result)) if stream else result.content[0].text


GEMINI_OPTIONS = {"model": GEMINI, "contents": QUESTION, "config": {"max_output_tokens": OUTPUT_TOKENS}}


def create_genai_client():
    from google import genai

    return genai.Client(vertexai=False, http_options={"retry_options": {"attempts": 3}})


def call_genai(url, stream):
    with create_genai_client() as client:
        if stream:
            return "".join(chunk.text or "" for chunk in client.models.generate_content_stream(**GEMINI_OPTIONS))
        return client.models.generate_content(**GEMINI_OPTIONS).text


async def call_genai_async(url, stream):
    """google-genai sends asynchronous requests with aiohttp."""
    client = create_genai_client()
    async with client.aio as api:
        if stream:
            chunks = await collect_items(await api.models.generate_content_stream(**GEMINI_OPTIONS))
            return "".join(chunk.text or "" for chunk in chunks)
        return (await api.models.generate_content(**GEMINI_OPTIONS)).text


def join_converse_events(events):
    return "".join(event["contentBlockDelta"]["delta"]["text"] for event in events if "contentBlockDelta" in event)


def call_boto3(url, stream):
    import boto3

    client = boto3.client("bedrock-runtime")
    if stream:
        return join_converse_events(client.converse_stream(**CONVERSE_OPTIONS)["stream"])
    return client.converse(**CONVERSE_OPTIONS)["output"]["message"]["content"][0]["text"]


async def call_aiobotocore(url, stream):
    from aiobotocore.session import get_session

    async with get_session().create_client("bedrock-runtime") as client:
        if stream:
            response = await client.converse_stream(**CONVERSE_OPTIONS)
            return join_converse_events(await collect_items(response["stream"]))
        return (await client.converse(**CONVERSE_OPTIONS))["output"]["message"]["content"][0]["text"]


def build_graph():
    """Return a graph of one node, with a retry policy, whose model has both retries and a fallback."""
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import RetryPolicy

    model = ChatOpenAI(model=GPT, max_tokens=OUTPUT_TOKENS)
    chain = model.with_retry().with_fallbacks([ChatOpenAI(model="gpt-4o-mini", max_tokens=OUTPUT_TOKENS)])
    node = (lambda state: state["messages"]) | chain | (lambda reply: {"messages": [reply]})
    graph = StateGraph(MessagesState).add_node("answer", node, retry_policy=RetryPolicy())
    return graph.add_edge(START, "answer").compile()


def call_langgraph(url, stream):
    if stream:
        chunks = build_graph().stream({"messages": MESSAGES}, stream_mode="messages")
        return "".join(message.text for message, _ in chunks)
    return build_graph().invoke({"messages": MESSAGES})["messages"][-1].text


async def call_langgraph_async(url, stream):
    if stream:
        chunks = await collect_items(build_graph().astream({"messages": MESSAGES}, stream_mode="messages"))
        return "".join(message.text for message, _ in chunks)
    return (await build_graph().ainvoke({"messages": MESSAGES}))["messages"][-1].text


def build_litellm_options(url, model):
    api_base = f"{url}/v1" if model.startswith("openai/") else url
    return {"model": model, "api_base": api_base} | ({} if model.startswith("bedrock/") else {"api_key": "stand-in"})


def call_litellm(url, stream, model):
    from litellm import completion

    result = completion(stream=stream, num_retries=2, **build_litellm_options(url, model), **CHAT_OPTIONS)
    return join_chat_chunks(result) if stream else result.choices[0].message.content


async def call_litellm_async(url, stream, model):
    from litellm import acompletion

    result = await acompletion(stream=stream, num_retries=2, **build_litellm_options(url, model), **CHAT_OPTIONS)
    return join_chat_chunks(await collect_items(result)) if stream else result.choices[0].message.content


def join_response_events(events):
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def build_responses_options(url):
    return build_litellm_options(url, f"openai/{GPT}") | {"input": QUESTION, "max_output_tokens": OUTPUT_TOKENS}


def call_litellm_responses(url, stream):
    from litellm import responses

    result = responses(stream=stream, num_retries=2, **build_responses_options(url))
    return join_response_events(result) if stream else result.output_text


async def call_litellm_responses_async(url, stream):
    from litellm import aresponses

    result = await aresponses(stream=stream, num_retries=2, **build_responses_options(url))
    return join_response_events(await collect_items(result)) if stream else result.output_text


async def call_litellm_messages(url, stream):
    from litellm import anthropic_messages

    options = build_litellm_options(url, f"anthropic/{CLAUDE}")
    result = await anthropic_messages(stream=stream, num_retries=2, **options, **CHAT_OPTIONS)
    if not stream:
        return result["content"][0]["text"]
    lines = b"".join(await collect_items(result)).splitlines()
    events = [json.loads(line.removeprefix(b"data:")) for line in lines if b"text_delta" in line]
    return "".join(event["delta"]["text"] for event in events)


def create_router(url):
    from litellm import Router

    model_list = [
        {"model_name": "primary", "litellm_params": build_litellm_options(url, f"anthropic/{CLAUDE}")},
        {"model_name": "cheap", "litellm_params": build_litellm_options(url, "openai/gpt-4o-mini")},
    ]
    return Router(model_list=model_list, fallbacks=[{"primary": ["cheap"]}], num_retries=2)


def call_router(url, stream):
    result = create_router(url).completion(model="primary", stream=stream, **CHAT_OPTIONS)
    return join_chat_chunks(result) if stream else result.choices[0].message.content


async def call_router_async(url, stream):
    result = await create_router(url).acompletion(model="primary", stream=stream, **CHAT_OPTIONS)
    return join_chat_chunks(await collect_items(result)) if stream else result.choices[0].message.content


def create_crew(stream):
    from crewai import LLM, Agent, Crew, Task

    llm = LLM(model=f"openai/{GPT}", max_tokens=OUTPUT_TOKENS, stream=stream)
    role = get_parent_step().scope.agent  # a crew member is recorded, and has a budget, under its role
    agent = Agent(role=role, goal="Answer.", backstory="Knows maps.", llm=llm)
    return Crew(agents=[agent], tasks=[Task(description=QUESTION, expected_output="A city.", agent=agent)])


def call_crewai(url, stream):
    return create_crew(stream).kickoff().raw


async def call_crewai_async(url, stream):
    return (await create_crew(stream).akickoff()).raw


def create_llama_index_llm(url):
    from llama_index.llms.openai import OpenAI

    return OpenAI(model=GPT, api_base=f"{url}/v1", max_tokens=OUTPUT_TOKENS)


def call_llama_index(url, stream):
    llm = create_llama_index_llm(url)
    return list(llm.stream_complete(QUESTION))[-1].text if stream else llm.complete(QUESTION).text


async def call_llama_index_async(url, stream):
    llm = create_llama_index_llm(url)
    if stream:
        return (await collect_items(await llm.astream_complete(QUESTION)))[-1].text
    return (await llm.acomplete(QUESTION)).text


def build_raw_request(url, stream):
    return {"url": f"{url}/v1/chat/completions", "json": {"model": GPT, "stream": stream, **CHAT_OPTIONS}}


def parse_raw_lines(lines, stream):
    """Return the text of a chat response. It fails on a usage event, which has no choices."""
    lines = [line.decode() if isinstance(line, bytes) else line for line in lines]
    if not stream:
        return json.loads("".join(lines))["choices"][0]["message"]["content"]
    events = [json.loads(line.removeprefix("data:")) for line in lines if "{" in line]
    return "".join(event["choices"][0]["delta"].get("content") or "" for event in events)


def call_httpx(url, stream, module_name):
    with __import__(module_name).stream("POST", verify=False, **build_raw_request(url, stream)) as response:
        return parse_raw_lines(response.iter_lines(), stream)


async def call_httpx_async(url, stream, module_name):
    async with (
        __import__(module_name).AsyncClient(verify=False) as client,
        client.stream("POST", **build_raw_request(url, stream)) as response,
    ):
        return parse_raw_lines(await collect_items(response.aiter_lines()), stream)


async def call_aiohttp(url, stream):
    import aiohttp

    async with aiohttp.ClientSession() as session, session.post(**build_raw_request(url, stream)) as response:
        return parse_raw_lines(await collect_items(response.content) if stream else [await response.text()], stream)


def call_requests(url, stream):
    import requests

    with requests.post(stream=stream, **build_raw_request(url, stream)) as response:
        return parse_raw_lines(response.iter_lines(), stream)


def call_urllib3(url, stream):
    import urllib3

    response = urllib3.request("POST", preload_content=not stream, **build_raw_request(url, stream))
    return parse_raw_lines(response if stream else [response.data], stream)
