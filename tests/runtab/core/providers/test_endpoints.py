import pytest

from runtab.core.providers import anthropic_messages, gemini, gemini_interactions, openai_chat, openai_embeddings
from runtab.core.providers.endpoints import UNREADABLE_FORMAT, find_endpoint
from runtab.core.providers.openai_responses import parse_compact_request
from runtab.core.providers.openai_responses import parse_request as parse_responses_request


@pytest.mark.parametrize(
    ("path", "expected_parser"),
    [
        ("/v1/chat/completions", openai_chat.parse_request),
        ("/openai/deployments/team-chat/chat/completions", openai_chat.parse_request),
        ("/v1/completions", openai_chat.parse_completions_request),
        ("/v1/responses", parse_responses_request),
        ("/v1/responses/compact", parse_compact_request),
        ("/v1/embeddings", openai_embeddings.parse_request),
        ("/v1/messages", anthropic_messages.parse_request),
        ("/v1beta/models/gemini-2.5-flash:generateContent", gemini.parse_request),
        ("/v1beta/models/gemini-embedding-001:batchEmbedContents", gemini.parse_embeddings_request),
        ("/v1/publishers/google/models/text-embedding-005:predict", gemini.parse_embeddings_request),
        ("/v1beta/interactions", gemini_interactions.parse_request),
    ],
)
def test_model_call_path_maps_to_its_wire_format(path, expected_parser):
    assert find_endpoint("POST", path).wire_format.parse_request is expected_parser


@pytest.mark.parametrize(
    ("url", "expected_name"),
    [
        ("api.openai.com/v1/videos/video_68d7/remix", "POST /v1/videos/{id}/remix"),
        ("api.openai.com/v1/agents/sessions", "POST /v1/agents/sessions"),
        ("eu.api.openai.com/v1/threads/runs", "POST /v1/threads/runs"),
        ("api.openai.com/v1/threads/thread_1/runs", "POST /v1/threads/{id}/runs"),
        ("api.openai.com/v1/not_yet_invented", "POST /v1/not_yet_invented"),
        ("api.anthropic.com/v1/sessions/sesn_01/events", "POST /v1/sessions/{id}/events"),
        ("api.mistral.ai/v1/conversations", "POST /v1/conversations"),
        ("api.cohere.com/v2/rerank", "POST /v2/rerank"),
        ("generativelanguage.googleapis.com/v1beta/cachedContents", "POST /v1beta/cachedContents"),
        ("us-east5-aiplatform.googleapis.com/v1beta1/models/imagen-4.0:predict", "POST /v1beta1/models/{id}:predict"),
        ("bedrock-runtime.us-east-1.amazonaws.com/async-invoke", "POST /async-invoke"),
    ],
)
def test_unknown_post_to_a_provider_is_a_named_unreadable_endpoint(url, expected_name):
    host, _, path = url.partition("/")
    endpoint = find_endpoint("POST", f"/{path}", host)
    assert endpoint.wire_format is UNREADABLE_FORMAT
    assert endpoint.model == expected_name


@pytest.mark.parametrize(
    ("method", "url"),
    [
        ("GET", "api.openai.com/v1/chat/completions"),
        ("DELETE", "api.openai.com/v1/videos/video_1"),
        ("POST", "api.openai.com/v1/responses/input_tokens"),
        ("POST", "api.openai.com/v1/threads/thread_1/messages"),
        ("POST", "api.openai.com/v1/conversations/conv_1/items"),
        ("POST", "api.openai.com/v1/moderations"),
        ("POST", "api.openai.com/v1/files"),
        ("POST", "api.openai.com/v1/traces/ingest"),
        ("POST", "api.openai.com/v1/videos/video_1/cancel"),
        ("POST", "api.anthropic.com/v1/messages/count_tokens"),
        ("POST", "api.anthropic.com/v1/oauth/token"),
        ("POST", "aiplatform.googleapis.com/v1/publishers/anthropic/models/count-tokens:rawPredict"),
        ("POST", "generativelanguage.googleapis.com/v1beta/models/gemini-2.5-flash:countTokens"),
        ("POST", "generativelanguage.googleapis.com/upload/v1beta/files"),
        ("POST", "bedrock-runtime.us-east-1.amazonaws.com/model/amazon.nova-micro-v1:0/count-tokens"),
        ("POST", "www.googleapis.com/youtube/v3/videos"),
        ("POST", "api.openai.com.example.org/v1/videos"),
    ],
)
def test_free_or_unrelated_request_has_no_endpoint(method, url):
    host, _, path = url.partition("/")
    assert find_endpoint(method, f"/{path}", host) is None


@pytest.mark.parametrize(("action", "is_stream"), [("generateContent", False), ("streamGenerateContent", True)])
def test_gemini_request_takes_model_and_stream_flag_from_path(action, is_stream):
    endpoint = find_endpoint("post", f"/v1beta/models/gemini-2.5-flash:{action}")
    for request in (endpoint.parse_request({"contents": []}), endpoint.build_opaque_request({})):
        assert request.model == "gemini-2.5-flash"
        assert request.is_stream is is_stream


GEMINI_PATH = "/v1beta/models/gemini-2.5-flash:generateContent"


def test_gemini_request_accepts_single_values_in_place_of_lists():
    body = {
        "contents": {"parts": {"text": "Hi"}},
        "tools": {"googleSearch": {}},
        "generationConfig": {"maxOutputTokens": 10, "responseModalities": "IMAGE"},
    }
    request = find_endpoint("POST", GEMINI_PATH).parse_request(body)
    assert [message.texts for message in request.messages] == [["Hi"]]
    assert (request.max_output_tokens, request.output_keys) == (10, ("output_image_tokens",))
    assert "web_searches" in request.max_tool_usage


@pytest.mark.parametrize(
    ("path", "body", "expected_tokens"),
    [
        (GEMINI_PATH, {"contents": 5, "generationConfig": {"maxOutputTokens": 10, "candidateCount": 2}}, 20),
        (GEMINI_PATH, {"contents": 5, "generationConfig": 5}, None),
        ("/v1/chat/completions", {"messages": 5, "max_tokens": 10, "n": 3}, 30),
        ("/v1/completions", {"prompt": [None, None], "max_tokens": 10}, 20),
        ("/v1/responses", {"input": [5], "max_output_tokens": 10}, 10),
        ("/v1/messages", {"messages": 5, "system": 5, "max_tokens": 10}, 10),
        ("/model/nova/converse", {"messages": 5, "inferenceConfig": {"maxTokens": 10}}, 10),
    ],
)
def test_opaque_request_keeps_its_output_cap(path, body, expected_tokens):
    request = find_endpoint("POST", path).build_opaque_request({"model": "m", **body})
    assert request.max_output_tokens == expected_tokens


@pytest.mark.parametrize("number", [10, 10.0, "10", "10.0", "1e1"])
def test_cap_and_choice_count_are_read_from_strings_and_floats(number):
    for path, body in [
        (GEMINI_PATH, {"contents": [], "generationConfig": {"maxOutputTokens": number, "candidateCount": number}}),
        ("/v1/chat/completions", {"model": "m", "messages": [], "max_tokens": number, "n": number}),
    ]:
        request = find_endpoint("POST", path).parse_request(body)
        assert (request.max_output_tokens, request.choice_count) == (100, 10)


@pytest.mark.parametrize("text", ["", "ten", "nan", "inf", "-1", "1e99"])
def test_invalid_numeric_string_is_not_a_cap(text):
    body = {"model": "m", "messages": [], "max_tokens": text}
    assert find_endpoint("POST", "/v1/chat/completions").parse_request(body).max_output_tokens is None


def test_gemini_null_does_not_hide_the_cap_under_the_other_spelling():
    config = {"maxOutputTokens": 10, "max_output_tokens": None}
    body = {"contents": [], "generationConfig": config, "generation_config": None}
    assert find_endpoint("POST", GEMINI_PATH).parse_request(body).max_output_tokens == 10
