import json

import boto3
import pytest

from runtab.testing import Reply, ToolCall
from tests.support.providers import BEDROCK_CLAUDE, HELLO, parametrize_stream

LLAMA = "meta.llama3-8b-instruct-v1:0"
CACHED_REPLY = {"input_tokens": 9000, "cache_read_tokens": 3000, "cache_write_tokens": 1000}


@pytest.fixture
def client(provider, monkeypatch):
    for name, value in provider.env.items():
        monkeypatch.setenv(name, value)
    return boto3.client("bedrock-runtime", endpoint_url=provider.url)


def invoke_model(client, stream, model, body):
    if stream:
        return list(client.invoke_model_with_response_stream(modelId=model, body=json.dumps(body))["body"])
    return client.invoke_model(modelId=model, body=json.dumps(body))["body"].read()


@parametrize_stream
def test_converse_records_cached_tokens_text_and_tool_calls(fake_tracker, provider, client, sum_cost_usd, stream):
    provider.script = lambda request: Reply("Let me look.", [ToolCall("search", {"q": "x"}, "call_1")], **CACHED_REPLY)
    options = {"modelId": BEDROCK_CLAUDE, "messages": [{"role": "user", "content": [{"text": "Hello"}]}]}
    if stream:
        list(client.converse_stream(**options)["stream"])
    else:
        client.converse(**options)
    step = fake_tracker.get_step("model")
    [output] = step["output"]
    assert step["call"]["usage"]["input_tokens"] == 9000
    assert sum_cost_usd(step) == provider.bill_usd > 0
    assert output["content"] == "Let me look."
    assert [json.loads(call["arguments"]) for call in output["tool_calls"]] == [{"q": "x"}]


@parametrize_stream
@pytest.mark.parametrize(
    ("model", "body", "usage"),
    [
        (BEDROCK_CLAUDE, {"anthropic_version": "bedrock-2023-05-31", "messages": HELLO, "max_tokens": 9}, CACHED_REPLY),
        (LLAMA, {"prompt": "Hello", "max_gen_len": 9}, {"input_tokens": 700}),
    ],
    ids=["claude", "llama"],
)
def test_invoke_model_is_priced_exactly(fake_tracker, provider, client, sum_cost_usd, stream, model, body, usage):
    provider.script = lambda request: Reply("Hello there.", **usage)
    invoke_model(client, stream, model, body)
    step = fake_tracker.get_step()
    assert sum_cost_usd(step) == provider.bill_usd > 0
    assert not step["call"].get("estimated")
    assert step["output"] == [{"role": "assistant", "content": "Hello there."}]


def test_invoke_model_takes_embedding_usage_from_the_headers(fake_tracker, provider, client, sum_cost_usd):
    provider.script = lambda request: Reply(input_tokens=700)
    invoke_model(client, False, "amazon.titan-embed-text-v2:0", {"inputText": "Hello"})
    assert sum_cost_usd(fake_tracker.get_step()) == provider.bill_usd > 0
