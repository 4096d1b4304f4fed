from base64 import b64encode

import pytest

from runtab.core.providers import bedrock_converse, bedrock_invoke
from runtab.core.providers.endpoints import find_endpoint
from runtab.core.providers.stream_decoders import AwsEventStreamDecoder
from runtab.testing.stream_encoders import encode_aws_events

PROFILE_ARN = "arn:aws:bedrock:us-east-1:1:inference-profile/us.amazon.nova-micro-v1:0"


@pytest.mark.parametrize("path_model", [PROFILE_ARN, PROFILE_ARN.replace(":", "%3A").replace("/", "%2F")])
def test_model_is_read_from_a_quoted_or_unquoted_path(path_model):
    endpoint = find_endpoint("POST", f"/model/{path_model}/converse-stream")
    assert endpoint.model == PROFILE_ARN
    assert endpoint.is_stream


def test_input_tokens_include_cache_reads_and_writes():
    usage = {
        "inputTokens": 5000,
        "outputTokens": 7,
        "cacheReadInputTokens": 100,
        "cacheWriteInputTokens": 30,
        "cacheDetails": [{"ttl": "1h", "inputTokens": 30}],
    }
    assert bedrock_converse.parse_usage(usage).counts == {
        "input_tokens": 5130,
        "output_tokens": 7,
        "cache_read_tokens": 100,
        "cache_write_tokens": 30,
        "cache_write_1h_tokens": 30,
    }


@pytest.mark.parametrize(
    ("model", "body", "expected_cap"),
    [
        ("meta.llama3-8b-instruct-v1:0", {"prompt": "Hi", "max_gen_len": 11}, 11),
        ("amazon.titan-text-lite-v1", {"inputText": "Hi", "textGenerationConfig": {"maxTokenCount": 12}}, 12),
        ("cohere.embed-v4:0", {"texts": ["Hi"]}, 0),
        ("openai.gpt-oss-20b-1:0", {"messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 13}, 13),
        (
            "amazon.nova-micro-v1:0",
            {"messages": [{"role": "user", "content": [{"text": "Hi"}]}], "inferenceConfig": {"max_new_tokens": 14}},
            14,
        ),
    ],
)
def test_invoke_request_of_each_vendor_has_its_prompt_and_cap(model, body, expected_cap):
    request = bedrock_invoke.parse_request({"model": model, **body})
    assert [message.texts for message in request.messages] == [["Hi"]]
    assert request.max_output_tokens == expected_cap


def test_nova_invoke_stream_has_its_text_and_usage():
    parser = bedrock_invoke.InvokeModelParser()
    usage = {"inputTokens": 9, "outputTokens": 2, "cacheReadInputTokenCount": 100}
    parser.parse_event({"messageStart": {"role": "assistant"}})
    parser.parse_event({"contentBlockDelta": {"delta": {"text": "Hi"}, "contentBlockIndex": 0}})
    parser.parse_event({"metadata": {"usage": usage}})
    assert parser.response.usage == {"input_tokens": 109, "output_tokens": 2, "cache_read_tokens": 100}
    assert [message.texts for message in parser.get_output_messages()] == [["Hi"]]


def test_event_stream_frames_decode_to_chunks_events_and_errors():
    stream = encode_aws_events([("chunk", {"bytes": b64encode(b'{"a": 1}').decode()}), ("messageStop", {"b": 2})])
    exception_headers = b"\x0f:exception-type\x07\x00\x13throttlingException"
    exception_frame = bytes(4) + len(exception_headers).to_bytes(4) + bytes(4) + exception_headers
    exception_frame += b'{"message": "Slow down"}' + bytes(4)
    assert list(map(AwsEventStreamDecoder().decode_event, [*stream.frames, exception_frame])) == [
        {"a": 1},
        {"messageStop": {"b": 2}},
        {"error": {"type": "throttlingException", "message": "Slow down"}},
    ]
