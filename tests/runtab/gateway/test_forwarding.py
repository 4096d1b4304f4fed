"""What passes through the gateway in each direction, and what does not."""

import gzip
import json
import threading
import zlib
from compression import zstd
from http.client import HTTPConnection

import httpx2
import pytest

from runtab.gateway import request_body
from runtab.gateway.upstreams import build_upstreams
from tests.runtab.gateway.conftest import CALLER_KEY, CHAT_PATH, CHAT_REQUEST, ENVIRONMENT_KEY, PROVIDER_KEY
from tests.support.services import wait_until

CHAT_BODY = json.dumps(CHAT_REQUEST).encode()
FIRST_EVENT = b'data: {"id":"c1","choices":[{"index":0,"delta":{"content":"Hel"}}]}\n\n'
EVENT_STREAM = {"content-type": "text/event-stream"}


def send_raw_request(gateway, method, path, body=CHAT_BODY, headers=()):
    """Send `path` and `headers` as they are, which httpx would normalize. Return the response's status."""
    connection = HTTPConnection(gateway.base_url.host, gateway.base_url.port)
    connection.request(method, path, body, {"x-runtab-key": CALLER_KEY, **dict(headers)})
    status = connection.getresponse().status
    connection.close()
    return status


def test_upstream_receives_the_provider_key_and_never_the_runtab_key(gateway, server):
    del gateway.headers["x-runtab-key"]
    bearer_header = {"authorization": f"Bearer {ENVIRONMENT_KEY}"}
    cases = [
        ("/keyed", {"authorization": f"Bearer {CALLER_KEY}"}, "", bearer_header),
        ("/keyed", {"x-runtab-key": CALLER_KEY, "authorization": "Bearer"}, "", bearer_header),
        ("/keyed", {"x-api-key": CALLER_KEY, "anthropic-version": "1"}, "", {"x-api-key": ENVIRONMENT_KEY}),
        ("/keyed", {"x-goog-api-key": CALLER_KEY}, "", {"x-goog-api-key": ENVIRONMENT_KEY}),
        ("/keyed", {"api-key": CALLER_KEY}, "", {"api-key": ENVIRONMENT_KEY}),
        ("/keyed", {}, f"?key={CALLER_KEY}", bearer_header),
        ("/keyed", {"x-runtab-key": CALLER_KEY, "x-api-key": PROVIDER_KEY}, "", {"x-api-key": PROVIDER_KEY}),
        ("/raw", {"authorization": f"Bearer {CALLER_KEY}", "x-api-key": PROVIDER_KEY}, "", {"x-api-key": PROVIDER_KEY}),
        ("/raw", {"x-runtab-key": CALLER_KEY, "x-debug": f"key={CALLER_KEY}"}, f"?token={CALLER_KEY}", {}),
    ]
    for upstream, headers, query, expected_headers in cases:
        body = {"model": "gpt-4o", "input": f"RUNTAB_KEY={CALLER_KEY}"}
        assert gateway.post(f"{upstream}/v1/responses{query}", json=body, headers=headers).status_code == 200
        received = server.requests.pop()
        key_headers = {name: value for name, value in received.headers.items() if "key" in name or "auth" in name}
        assert key_headers == expected_headers
        assert CALLER_KEY not in repr(received)


def test_provider_key_is_not_stored_or_logged_when_a_call_fails(gateway, server, fake_tracker, caplog):
    server.respond = lambda request: (401, {}, f"Wrong key in {request.path} {request.headers}".encode())
    responses = [
        gateway.post(f"/raw{CHAT_PATH}?a=b&key={PROVIDER_KEY}", json=CHAT_REQUEST),
        gateway.post(f"/keyed{CHAT_PATH}", json=CHAT_REQUEST),
        gateway.post(f"/down{CHAT_PATH}?key={PROVIDER_KEY}", json=CHAT_REQUEST),
    ]
    assert [response.status_code for response in responses] == [401, 401, 502]
    assert server.requests[0].path == f"{CHAT_PATH}?a=b&key={PROVIDER_KEY}"
    assert [step["call"]["cost_usd"] for step in fake_tracker.get_steps("model")] == ["0"] * 3
    assert [step["status"] for step in fake_tracker.get_steps("agent")] == ["error"] * 3
    output = repr((fake_tracker.received, [response.text for response in responses], caplog.text))
    assert PROVIDER_KEY not in output
    assert ENVIRONMENT_KEY not in output


def test_hop_by_hop_headers_are_dropped_and_others_pass(gateway, server):
    response_headers = {"connection": "x-hop", "x-hop": "1", "set-cookie": "a=b", "retry-after": "3"}
    server.respond = lambda request: (200, response_headers | {"content-encoding": "gzip"}, gzip.compress(b"{}"))
    java_headers = {"Connection": "Upgrade, HTTP2-Settings, X-Hop", "Upgrade": "h2c", "HTTP2-Settings": "AAE"}
    other_headers = {"X-Hop": "1", "X-HTTP-Method-Override": "GET", "Cookie": "a=b", "anthropic-beta": "b1"}
    assert send_raw_request(gateway, "POST", f"/keyed{CHAT_PATH}", headers=java_headers | other_headers) == 200
    [received] = server.requests
    assert (received.path, received.body) == (f"/base{CHAT_PATH}", CHAT_BODY)
    assert received.headers.keys() == {"host", "accept-encoding", "content-length", "authorization", "anthropic-beta"}

    response = gateway.post(f"/raw{CHAT_PATH}", content=iter([CHAT_BODY[:9], CHAT_BODY[9:]]))
    assert server.requests[1].body == CHAT_BODY
    assert response.content == b"{}"
    assert response.headers.keys() & {"x-hop", "set-cookie", "content-encoding", "retry-after"} == {"retry-after"}


def test_compressed_request_is_decoded_within_the_size_limit(gateway, server, monkeypatch):
    monkeypatch.setattr(request_body, "MAX_BODY_BYTES", 1000)

    def post_body(body, encoding):
        return gateway.post(f"/raw{CHAT_PATH}", content=body, headers={"content-encoding": encoding}).status_code

    for encoding, compress in {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}.items():
        assert post_body(compress(CHAT_BODY), encoding) == 200
        assert post_body(compress(b" " * 1001), encoding) == 413
        assert post_body(b"not compressed", encoding) == 400
    assert post_body(CHAT_BODY, "lzma") == 415
    assert post_body(b" " * 1001, "identity") == 413
    assert [request.body for request in server.requests] == [CHAT_BODY] * 3


def test_request_that_could_hide_a_paid_call_is_not_forwarded(gateway, server):
    cases = [
        ("POST", "/raw/v1/files/../chat/completions", 400),
        ("POST", "/raw/v1/files/%2e%2e/chat/completions", 400),
        ("POST", "/raw/v1/files/%252e%252e/chat/completions", 400),
        ("POST", "/raw/v1/files%2F..%2Fchat/completions", 400),
        ("POST", "/raw/v1/chat/completions;/files", 400),
        ("POST", "/raw/v1/chat/completions%3F/files", 400),
        ("POST", "/raw/v1/files/..\\chat/completions", 400),
        ("POST", f"/raw/v1/files/{CALLER_KEY}", 400),
        ("POST", f"/unknown{CHAT_PATH}", 404),
        ("POST", "/", 404),
        ("TRACE", f"/keyed{CHAT_PATH}", 405),
    ]
    assert [(method, path, send_raw_request(gateway, method, path)) for method, path, _ in cases] == cases
    assert send_raw_request(gateway, "POST", f"/raw{CHAT_PATH}", CHAT_BODY + b"trailing text") == 400
    websocket_headers = {"Connection": "Upgrade", "Upgrade": "websocket"}
    assert send_raw_request(gateway, "GET", "/raw/v1/responses", None, websocket_headers) == 426
    assert server.requests == []


def test_paid_calls_are_recorded_however_they_are_spelled_and_free_requests_are_not(gateway, server, fake_tracker):
    for path in ("/v1/messages/count_tokens", "/v1/files", "//v1//chat/completions/", "/v1/videos"):
        assert send_raw_request(gateway, "POST", f"/raw{path}") == 200
    assert send_raw_request(gateway, "POST", "/raw/v1/responses", b'{"prompt": {"id": "p1"}}') == 200
    assert gateway.get("/openai/v1/models").status_code == 404  # the fake provider's response
    assert server.requests[2].path == CHAT_PATH
    wait_until(lambda: len(fake_tracker.get_steps("agent")) == 3)
    assert [step["name"] for step in fake_tracker.get_steps("model")] == ["gpt-4o", "POST /v1/videos", "unknown"]


def test_redirect_is_followed_by_neither_the_gateway_nor_its_caller(gateway, server):
    server.respond = lambda request: (307, {"location": f"{server.url}/elsewhere"}, b"")
    response = gateway.post(f"/raw{CHAT_PATH}", json=CHAT_REQUEST, follow_redirects=True)
    assert (response.status_code, response.json()["error"]["code"]) == (307, "upstream_redirect")
    assert len(server.requests) == 1


def test_stream_is_not_buffered_and_is_settled_when_its_caller_disconnects(gateway, server, fake_tracker):
    is_released = threading.Event()

    def generate_events():
        yield FIRST_EVENT
        is_released.wait(60)

    server.respond = lambda request: (200, EVENT_STREAM, generate_events())
    with gateway.stream("POST", f"/raw{CHAT_PATH}", json=CHAT_REQUEST | {"stream": True}) as response:
        assert next(response.iter_bytes()) == FIRST_EVENT
    wait_until(lambda: fake_tracker.get_steps("agent"))
    is_released.set()
    step = fake_tracker.get_step("model")
    assert (step["status"], step["call"]["estimated"]) == ("cancelled", True)
    assert step["call"]["usage"]["output_tokens"] > 0


def test_stream_that_the_upstream_cuts_is_cut_for_the_caller(gateway, server, fake_tracker):
    def generate_events():
        yield FIRST_EVENT
        raise ConnectionResetError

    server.respond = lambda request: (200, EVENT_STREAM, generate_events())
    with pytest.raises(httpx2.RemoteProtocolError):
        gateway.post(f"/raw{CHAT_PATH}", json=CHAT_REQUEST | {"stream": True})
    assert fake_tracker.get_step("model")["status"] == "error"


@pytest.mark.parametrize(
    "option", ["openai", "a/b=http://h", "healthz=http://h", "a=ftp://h", "a=http://u:p@h", "a=http://h?key=1"]
)
def test_invalid_upstream_option_is_rejected(option):
    with pytest.raises(ValueError, match="--upstream"):
        build_upstreams([option], {})


def test_runtab_key_in_the_environment_is_not_a_provider_key():
    environment = {"RUNTAB_API_KEY": "rt_a", "OPENAI_API_KEY": "rt_b", "GOOGLE_API_KEY": "g", "MY_LLM_API_KEY": "m"}
    upstreams = build_upstreams(["runtab=http://h", "my-llm=http://h"], environment)
    assert {name: upstream.api_key for name, upstream in upstreams.items() if upstream.api_key} == {
        "gemini": "g",
        "my-llm": "m",
    }
