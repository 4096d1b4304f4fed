"""Creates the providers' real clients, and calls a model through each with one signature."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import anthropic
import httpx2
import openai
import pytest
from google import genai

GPT = "gpt-4o"
CLAUDE = "claude-sonnet-4-5"
GEMINI = "gemini-2.5-flash"
BEDROCK_CLAUDE = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
HELLO = [{"role": "user", "content": "Hello"}]

parametrize_stream = pytest.mark.parametrize("stream", [False, True], ids=["body", "stream"])
parametrize_async = pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])


class ClientVariant(NamedTuple):
    """One client library with one wire format."""

    create_client: Callable  # (url, asynchronous=False, **options)
    call_model: Callable  # (client, stream=False, **options); sends "Hello"
    provider: str


class GeminiClient(NamedTuple):
    root: genai.Client  # referenced here because it closes itself when dropped
    api: object  # `root`, or its async counterpart


def _create_client(sync_class, async_class, asynchronous, url, options):
    # verify=False skips loading the system's certificates, which would take most of a test's time.
    http_client = (httpx2.AsyncClient if asynchronous else httpx2.Client)(verify=False, trust_env=False)
    client_class = async_class if asynchronous else sync_class
    return client_class(base_url=url, **{"http_client": http_client} | options)


def create_openai_client(url, asynchronous=False, **options):
    return _create_client(openai.OpenAI, openai.AsyncOpenAI, asynchronous, f"{url}/v1", {"api_key": "k", **options})


def create_azure_client(url, asynchronous=False, **options):
    options = {"api_key": "k", "api_version": "2025-04-01-preview", **options}
    return _create_client(openai.AzureOpenAI, openai.AsyncAzureOpenAI, asynchronous, f"{url}/openai", options)


def create_anthropic_client(url, asynchronous=False, **options):
    options = {"api_key": "k", **options}
    return _create_client(anthropic.Anthropic, anthropic.AsyncAnthropic, asynchronous, url, options)


def create_bedrock_client(url, asynchronous=False, **options):
    options = {"aws_access_key": "a", "aws_secret_key": "s", "aws_region": "us-east-1", **options}
    return _create_client(anthropic.AnthropicBedrock, anthropic.AsyncAnthropicBedrock, asynchronous, url, options)


def create_vertex_client(url, asynchronous=False, **options):
    options = {"access_token": "t", "project_id": "p", "region": "global", **options}
    return _create_client(anthropic.AnthropicVertex, anthropic.AsyncAnthropicVertex, asynchronous, f"{url}/v1", options)


def create_gemini_client(url, asynchronous=False, max_retries=0, timeout=None, transport=None):
    http_options = {
        "base_url": url,
        "retry_options": {"attempts": max_retries + 1, "initial_delay": 0.001, "jitter": 0.001},
        "timeout": timeout and int(timeout * 1000),
        "httpx_client": httpx2.Client(verify=False, trust_env=False, transport=transport),
        "httpx_async_client": httpx2.AsyncClient(verify=False, trust_env=False),
    }
    client = genai.Client(api_key="k", vertexai=False, http_options=http_options)
    return GeminiClient(root=client, api=client.aio if asynchronous else client)


def create_mocked_client(create_client, url="http://127.0.0.1:9", **response_options):
    """Return a real client whose every request gets `Response(200, **response_options)`, without a network.

    It serves responses that `runtab.testing.Provider` cannot produce.
    """
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, **response_options))
    return create_client(url, http_client=httpx2.Client(transport=transport, trust_env=False))


def call_chat(client, stream=False, **options):
    return client.chat.completions.create(**{"model": GPT, "messages": HELLO, "stream": stream} | options)


def call_responses(client, stream=False, **options):
    return client.responses.create(**{"model": GPT, "input": "Hello", "stream": stream} | options)


def call_messages(client, stream=False, **options):
    return client.messages.create(**{"model": CLAUDE, "messages": HELLO, "max_tokens": 500, "stream": stream} | options)


def call_generate_content(client, stream=False, **options):
    method = client.api.models.generate_content_stream if stream else client.api.models.generate_content
    return method(**{"model": GEMINI, "contents": "Hello"} | options)


def call_interactions(client, stream=False, **options):
    return client.api.interactions.create(**{"model": GEMINI, "input": "Hello", "stream": stream} | options)


CLIENT_VARIANTS = {
    "chat": ClientVariant(create_openai_client, call_chat, "openai"),
    "responses": ClientVariant(create_openai_client, call_responses, "openai"),
    "azure": ClientVariant(create_azure_client, call_chat, "azure"),
    "anthropic": ClientVariant(create_anthropic_client, call_messages, "anthropic"),
    "bedrock": ClientVariant(create_bedrock_client, partial(call_messages, model=BEDROCK_CLAUDE), "aws"),
    "vertex": ClientVariant(create_vertex_client, partial(call_messages, model=f"{CLAUDE}@20250929"), "google"),
    "gemini": ClientVariant(create_gemini_client, call_generate_content, "google"),
    "interactions": ClientVariant(create_gemini_client, call_interactions, "google"),
}
