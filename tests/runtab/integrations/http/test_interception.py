"""Behavior that all HTTP libraries share."""

import gzip
import json
import socket
import threading
import zlib
from compression import zstd

import aiohttp
import brotli
import httpx
import httpx2
import pytest
import requests
import urllib3
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import runtab
from runtab.integrations.attempt import Attempt
from runtab.integrations.http import exchange
from runtab.integrations.http.request import HttpRequest

CHAT_PATH = "/v1/chat/completions"
REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 200}
REQUEST_BODY = json.dumps(REQUEST, indent=1).encode()
STREAM_REQUEST_BODY = json.dumps(REQUEST | {"stream": True}).encode()
REPORTED_USAGE = {"prompt_tokens": 850, "completion_tokens": 120}
RESPONSE_BODY = json.dumps(
    {"choices": [{"message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}], "usage": REPORTED_USAGE}
).encode()
TEXT_FRAME = b'data: {"choices": [{"index": 0, "delta": {"content": "Hi"}}]}\n\n'
FINISH_FRAME = b'data: {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}\n\n'
USAGE_FRAME = b"data: %b\n\n" % json.dumps({"choices": [], "usage": REPORTED_USAGE}).encode()
DONE_FRAME = b"data: [DONE]\n\n"
FRAMES = [TEXT_FRAME, FINISH_FRAME, USAGE_FRAME, DONE_FRAME]
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "br": brotli.compress, "zstd": zstd.compress}
SIGNER = SigV4Auth(Credentials("access-key", "secret-key", "session-token"), "bedrock", "us-east-1")


def respond_to_chat(request):
    return 200, {}, FRAMES if b'"stream"' in request.body else RESPONSE_BODY


@pytest.fixture
def url(server):
    server.respond = respond_to_chat
    return server.url + CHAT_PATH


def assert_counted(step, status="ok"):
    assert step["status"] == status
    assert step["call"]["usage"] == {"input_tokens": 850, "output_tokens": 120}
    assert not step["call"].get("estimated")


@pytest.mark.parametrize("body_type", ["bytes", "str", "iterator", "gzip"])
def test_request_body_of_any_type_is_parsed_and_sent_unchanged(fake_tracker, server, url, post, body_type):
    expected_body = gzip.compress(REQUEST_BODY) if body_type == "gzip" else REQUEST_BODY
    bodies = {"str": REQUEST_BODY.decode(), "iterator": iter([REQUEST_BODY[:9], REQUEST_BODY[9:]])}
    headers = {"content-encoding": "gzip"} if body_type == "gzip" else {}
    assert post(url, bodies.get(body_type, expected_body), headers) == RESPONSE_BODY
    assert [request.body for request in server.requests] == [expected_body]
    step = fake_tracker.get_step()
    assert_counted(step)
    assert step["name"] == "gpt-4o"


def test_multipart_body_is_parsed_into_fields_and_files():
    files = {"file": ("speech.wav", b"\r\n--\0" * 20, "audio/wav")}
    prepared = requests.Request("POST", "http://127.0.0.1", data={"model": "whisper-1"}, files=files).prepare()
    request = HttpRequest("POST", prepared.url, {"content-type": prepared.headers["content-type"]}, prepared.body)
    expected_file = {"filename": "speech.wav", "content_type": "audio/wav", "content": b"\r\n--\0" * 20}
    assert request.parse_body() == {"model": "whisper-1", "file": expected_file}


async def test_aiohttp_form_is_sent_whole_after_it_has_been_read(fake_tracker, server, url, tmp_path):
    (tmp_path / "data.bin").write_bytes(b"content of the file")
    with open(tmp_path / "data.bin", "rb") as file:
        form = aiohttp.FormData({"question": "Why?", "attachment": file})
        async with aiohttp.ClientSession() as session, session.post(url, data=form) as response:
            assert await response.read() == RESPONSE_BODY
    assert b"content of the file" in server.requests[0].body
    assert fake_tracker.get_steps() == []


@pytest.mark.parametrize("is_raw", [False, True], ids=["decoded", "raw"])
@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_compressed_response_is_counted(fake_tracker, server, url, post, encoding, is_raw):
    compressed = COMPRESSORS[encoding](RESPONSE_BODY)
    server.respond = lambda request: (200, {"Content-Encoding": encoding}, [compressed[:7], compressed[7:]])
    assert post(url, REQUEST_BODY, is_raw=is_raw) == (compressed if is_raw else RESPONSE_BODY)
    assert_counted(fake_tracker.get_step())


@pytest.mark.parametrize("is_compressed", [False, True])
def test_added_usage_event_is_hidden(fake_tracker, server, url, post, is_compressed):
    if is_compressed:
        server.respond = lambda request: (200, {"Content-Encoding": "gzip"}, gzip.compress(b"".join(FRAMES)))
    assert post(url, iter([STREAM_REQUEST_BODY])) == TEXT_FRAME + FINISH_FRAME + DONE_FRAME
    assert json.loads(server.requests[0].body)["stream_options"] == {"include_usage": True}
    assert_counted(fake_tracker.get_step())


def test_request_is_sent_again_without_a_rejected_usage_option(fake_tracker, server, url, post):
    server.respond = lambda request: (400, {}, b"{}") if b"include_usage" in request.body else (200, {}, [TEXT_FRAME])
    assert post(url, STREAM_REQUEST_BODY) == TEXT_FRAME
    assert server.requests[1].body == STREAM_REQUEST_BODY
    assert fake_tracker.get_step()["status"] == "ok"


def test_stream_is_delivered_as_it_arrives(fake_tracker, server, url, post):
    has_received = threading.Event()

    def iterate_frames():
        yield TEXT_FRAME
        if has_received.wait(30) if post.is_streaming else True:
            yield from FRAMES[1:]

    server.respond = lambda request: (200, {}, iterate_frames())
    post(url, STREAM_REQUEST_BODY, on_chunk=lambda chunk: has_received.set())
    assert_counted(fake_tracker.get_step())


def test_stream_request_that_gets_one_json_body_is_counted(fake_tracker, server, url, post):
    server.respond = lambda request: (200, {}, RESPONSE_BODY)
    assert post(url, STREAM_REQUEST_BODY) == RESPONSE_BODY
    assert_counted(fake_tracker.get_step())


@pytest.mark.parametrize("first_path", ["/old" + CHAT_PATH, "/moved"])
def test_redirected_call_is_one_model_step(fake_tracker, server, url, post, first_path):
    server.respond = lambda request: (
        respond_to_chat(request) if request.path == CHAT_PATH else (307, {"Location": CHAT_PATH}, b"")
    )
    with runtab.run("bot", budget_tokens=2000) as run:
        assert post(server.url + first_path, STREAM_REQUEST_BODY) == TEXT_FRAME + FINISH_FRAME + DONE_FRAME
    assert_counted(fake_tracker.get_step("model"))
    assert run.remaining.tokens == 1030


def test_error_response_is_a_free_step_with_its_message(fake_tracker, server, url, post):
    server.respond = lambda request: (403, {}, b"No access.")
    assert post(url, REQUEST_BODY) == b"No access."
    step = fake_tracker.get_step()
    assert step["error_type"] == "HTTP 403"
    assert step["error_message"] == "No access."
    assert step["call"]["cost_usd"] == "0"


def test_refused_connection_is_free(fake_tracker, post):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        with pytest.raises(Exception, match=r"(?i)connect"):
            post(f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}{CHAT_PATH}", REQUEST_BODY)
    assert {step["call"]["cost_usd"] for step in fake_tracker.get_steps()} == {"0"}


def test_truncated_body_raises_the_library_error_and_is_estimated(fake_tracker, server, url, post):
    server.respond = lambda request: (200, {"Content-Length": 9999, "Connection": "close"}, RESPONSE_BODY[:20])
    errors = (httpx.TransportError, httpx2.TransportError, aiohttp.ClientError, OSError, urllib3.exceptions.HTTPError)
    with pytest.raises(errors):
        post(url, REQUEST_BODY)
    step = fake_tracker.get_step()
    assert step["status"] == "error"
    assert step["call"]["estimated"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/surveys/7/responses", b'{"answer": "yes", "model": "Civic"}'),
        ("/v1/messages", b'{"to": "+15550100", "messages": ["Hello"]}'),
        ("/crm/interactions", b"not JSON"),
        ("/images/upload", b"\xff\xd8"),
        ("/orders", REQUEST_BODY),
        ("/model/churn/invoke", b'{"input": {"customer": 7}}'),
        ("/tasks/7/completions", b'{"prompt": "Water the plants"}'),
    ],
)
def test_other_api_is_neither_recorded_nor_limited(fake_tracker, server, url, post, caplog, path, body):
    with runtab.run("bot", budget_usd="0.000001"):
        assert post(server.url + path, iter([body])) == RESPONSE_BODY
    assert server.requests[0].body == body
    assert fake_tracker.get_steps("model") == []
    assert not caplog.messages


def test_chat_request_that_names_no_model_is_counted_and_limited(fake_tracker, server, url):
    body = {"messages": [{"role": "user", "content": "Hello"}]}
    requests.post(url, json=body)
    step = fake_tracker.get_step()
    assert (step["call"]["request_model"], step["input"]) == ("unknown", body["messages"])
    assert_counted(step)
    with pytest.raises(runtab.BudgetExceeded), runtab.run("bot", budget_usd=1):
        requests.post(url, json=body)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("model", "body", "authorization"),
    [
        ("us.meta.llama3-1-8b-instruct-v1:0", {"prompt": "Hello"}, "Bearer key"),
        ("alias", {"messages": [{"role": "user", "content": "Hello"}]}, "Bearer key"),
        ("alias", {"prompt": "Hello"}, "AWS4-HMAC-SHA256 Credential=key/20270101/us-east-1/bedrock/aws4_request"),
    ],
)
def test_bedrock_call_through_a_proxy_is_recognized_by_its_model_body_or_signature(
    fake_tracker, server, url, model, body, authorization
):
    requests.post(f"{server.url}/model/{model}/invoke", json=body, headers={"Authorization": authorization})
    call = fake_tracker.get_step()["call"]
    assert (call["provider"], call["request_model"]) == ("aws", model)


def test_path_with_a_trailing_slash_is_counted(fake_tracker, url):
    requests.post(f"{url}/", data=REQUEST_BODY)
    assert_counted(fake_tracker.get_step())


def test_provider_request_with_an_unparsable_body_is_an_unreadable_call(fake_tracker, server, url, post):
    arguments = (f"{server.url}/v1/audio/transcriptions", b"model=whisper-1&url=a.wav", {"User-Agent": "OpenAI/Python"})
    assert post(*arguments) == RESPONSE_BODY
    step = fake_tracker.get_step()
    assert (step["name"], step["call"]["usage"]["unreadable_requests"]) == ("POST /v1/audio/transcriptions", 1)
    with pytest.raises(runtab.BudgetExceeded), runtab.run("bot", budget_usd=1):
        post(*arguments)
    assert [request.body for request in server.requests] == [arguments[1]]


def test_call_through_nested_libraries_counts_once(fake_tracker, server, url):
    def send_with_requests(request):
        return httpx2.Response(200, content=requests.post(str(request.url), data=request.content).content)

    with httpx2.Client(transport=httpx2.MockTransport(send_with_requests)) as client:
        client.post(url, content=REQUEST_BODY)
    assert_counted(fake_tracker.get_step())


def test_each_urllib3_retry_is_a_step(fake_tracker, server, url):
    responses = iter([(503, {}, b"Busy."), (200, {}, RESPONSE_BODY)])
    server.respond = lambda request: next(responses)
    retries = urllib3.Retry(status_forcelist=[503], allowed_methods=None)
    response = urllib3.request("POST", url, body=REQUEST_BODY, retries=retries, preload_content=False)
    assert response.json()["usage"] == REPORTED_USAGE
    assert [step["status"] for step in fake_tracker.get_steps()] == ["error", "ok"]


def test_requests_session_keeps_its_cookies_and_its_connection(fake_tracker, server, url):
    server.respond = lambda request: (200, {"Set-Cookie": "affinity=1"}, RESPONSE_BODY)
    with requests.Session() as session:
        for _ in range(2):
            session.post(url, data=REQUEST_BODY)
        [pool] = session.get_adapter(url).poolmanager.pools._container.values()
    assert server.requests[1].headers["cookie"] == "affinity=1"
    assert pool.num_connections == 1


def test_dropped_requests_response_ends_its_step(fake_tracker, url):
    assert requests.post(url, data=STREAM_REQUEST_BODY, stream=True).ok
    assert fake_tracker.get_step()["status"] == "cancelled"


def test_body_that_is_read_by_its_length_is_counted(fake_tracker, url):
    with urllib3.request("POST", url, body=REQUEST_BODY, preload_content=False) as response:
        assert response.read(len(RESPONSE_BODY)) == RESPONSE_BODY
    assert_counted(fake_tracker.get_step())


async def test_aiohttp_body_that_is_released_unread_is_counted(fake_tracker, url):
    async with aiohttp.ClientSession() as session, session.post(url, data=REQUEST_BODY) as response:
        await response.content.wait_eof()
    assert_counted(fake_tracker.get_step())


async def test_each_retry_of_an_aiohttp_middleware_is_a_step(fake_tracker, server, url):
    async def retry_once(request, handler):
        (await handler(request)).release()
        return await handler(request)

    responses = iter([(503, {}, b"Busy."), (200, {}, RESPONSE_BODY)])
    server.respond = lambda request: next(responses)
    async with aiohttp.ClientSession(middlewares=[retry_once]) as session:
        await (await session.post(url, data=REQUEST_BODY)).read()
    assert [step["status"] for step in fake_tracker.get_steps()] == ["error", "ok"]


def sign_request(url, body):
    request = AWSRequest("POST", url, {"content-type": "application/json"}, body)
    SIGNER.add_auth(request)
    return {name.lower(): value for name, value in request.headers.items()}


def assert_valid_signature(server, received):
    authorization = received.headers["authorization"]
    signed_names = authorization.partition("SignedHeaders=")[2].partition(",")[0].split(";")
    headers = {name: received.headers[name] for name in signed_names}
    request = AWSRequest("POST", server.url + received.path, headers, received.body)
    request.context["timestamp"] = received.headers["x-amz-date"]
    signature = SIGNER.signature(SIGNER.string_to_sign(request, SIGNER.canonical_request(request)), request)
    assert authorization.endswith(f"Signature={signature}")


@pytest.mark.parametrize("body", [STREAM_REQUEST_BODY, REQUEST_BODY], ids=["rewritten", "expired"])
def test_request_signed_by_botocore_is_signed_again(fake_tracker, server, url, post, monkeypatch, body):
    monkeypatch.setattr(exchange, "MAX_SIGNATURE_AGE_S", -1)
    post(url, body, sign_request(url, body) | {"x-amz-date": "20200101T000000Z"})
    assert_valid_signature(server, server.requests[0])
    assert_counted(fake_tracker.get_step())


@pytest.mark.parametrize("headers", [{"authorization": "AWS4-HMAC-SHA256 Signature=1"}, {"content-digest": "sha-256"}])
def test_request_with_an_unknown_signature_is_not_rewritten(fake_tracker, server, url, post, headers):
    assert post(url, STREAM_REQUEST_BODY, headers) == b"".join(FRAMES)
    assert server.requests[0].body == STREAM_REQUEST_BODY


@pytest.fixture
def after_admission(monkeypatch):
    """Call it with a sync and an async function, to have them run with each attempt once that is admitted."""

    def set_callbacks(callback, async_callback=None):
        begin = Attempt.begin
        begin_async = Attempt.begin_async

        def begin_and_call(attempt):
            begin(attempt)
            callback(attempt)

        async def begin_and_call_async(attempt):
            await begin_async(attempt)
            await async_callback(attempt) if async_callback else callback(attempt)

        monkeypatch.setattr(Attempt, "begin", begin_and_call)
        monkeypatch.setattr(Attempt, "begin_async", begin_and_call_async)

    return set_callbacks


@pytest.mark.parametrize("body", [REQUEST_BODY, STREAM_REQUEST_BODY], ids=["body", "stream"])
def test_rejected_response_raises_before_its_end_and_is_charged(fake_tracker, server, url, post, after_admission, body):
    def cap_output(attempt):
        attempt.body_overrides = {"max_tokens": 120}
        attempt.check_response = lambda response: runtab.BudgetExceeded("Cut.") if response.is_finished else None

    after_admission(cap_output)
    chunks = []
    with pytest.raises(runtab.BudgetExceeded, match="Cut"):
        post(url, body, on_chunk=chunks.append)
    assert b"".join(chunks) == (TEXT_FRAME if body is STREAM_REQUEST_BODY and post.is_streaming else b"")
    assert json.loads(server.requests[0].body)["max_tokens"] == 120
    assert_counted(fake_tracker.get_step(), "stopped")


def test_side_request_has_the_same_credentials_and_is_not_recorded(fake_tracker, server, url, post, after_admission):
    side_responses = []

    async def post_async(attempt):
        side_responses.append(await attempt.channel.post_json_async("/v1/count", {"text": "Hello"}))

    after_admission(
        lambda attempt: side_responses.append(attempt.channel.post_json("/v1/count", {"text": "Hello"})), post_async
    )
    url += "?key=secret"
    assert post(url, REQUEST_BODY, sign_request(url, REQUEST_BODY)) == RESPONSE_BODY
    assert [request.path for request in server.requests] == ["/v1/count?key=secret", f"{CHAT_PATH}?key=secret"]
    assert [request.body for request in server.requests] == [b'{"text":"Hello"}', REQUEST_BODY]
    for request in server.requests:
        assert_valid_signature(server, request)
    assert side_responses == [(200, json.loads(RESPONSE_BODY))]
    assert_counted(fake_tracker.get_step())
