"""The RSGI adapter with its pools and memory budgets, under a real Granian server and a small WSGI application."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import httpx2
import pytest
from django.core.handlers.wsgi import WSGIRequest
from django.http import JsonResponse, StreamingHttpResponse
from granian.server.embed.asyncio import Server

from tests.support.services import find_free_port, wait_until
from tests.support.uploads import stall_upload
from tracker.server import rsgi, uploads

MIB = 2**20
STEPS_PATH = "/api/v1/steps"
HOLD_PATHS = ("/api/v1/holds", "/api/v1/holds/renew", "/api/v1/policy", "/healthz")


def generate_chunks_then_fail():
    yield b"first"
    raise RuntimeError("the export failed")


@pytest.fixture(scope="module")
def server():
    """Serves an application that describes each request. With `?block`, it first waits for `server.unblock`."""
    state = SimpleNamespace(port=find_free_port(), unblock=threading.Event(), blocked_paths=[], stream_closed=False)

    def generate_endless_chunks():
        try:
            while True:
                yield bytes(MIB)
        finally:
            state.stream_closed = True

    streams = {
        "/stream": lambda: [b"a", b"", b"b"],
        "/failing": generate_chunks_then_fail,
        "/endless": generate_endless_chunks,
    }

    def application(environ, start_response):
        request = WSGIRequest(environ)
        if "block" in request.GET:
            state.blocked_paths.append(request.path)
            state.unblock.wait(60)
        if request.path in streams:
            response = StreamingHttpResponse(streams[request.path]())
        else:
            description = {"path": request.path, "query": request.GET.dict(), "size": len(request.read())}
            description |= {"address": environ["REMOTE_ADDR"], "cookies": request.COOKIES}
            response = JsonResponse(description | {"headers": dict(request.headers)})
        start_response("200 OK", list(response.items()))
        return response

    async def serve():
        granian = Server(adapter, port=state.port, interface="rsgi", log_enabled=False)
        task = asyncio.create_task(granian.serve())
        await asyncio.to_thread(stop_event.wait)
        granian.stop()
        await task

    adapter = rsgi.RsgiAdapter(application)
    state.ingest_memory = adapter._pools.select_pool(STEPS_PATH).memory
    stop_event = threading.Event()
    with (
        ThreadPoolExecutor(1) as executor,
        httpx2.Client(base_url=f"http://127.0.0.1:{state.port}", trust_env=False, timeout=30) as state.client,
    ):
        executor.submit(asyncio.run, serve())
        try:
            wait_until(lambda: socket.create_connection(("127.0.0.1", state.port)).close() is None)
            yield state
        finally:
            stop_event.set()


def test_application_receives_the_request_as_wsgi_defines_it(server):
    headers = [("X-Tag", "a"), ("X-Tag", "b"), ("X_Tag", "forged"), ("Cookie", "a=1"), ("Cookie", "b=2")]
    headers.append(("X-Name", "é".encode()))
    seen = server.client.post("/é %2541%2Fb?q=é%26", content=iter([b"ab", b"c"]), headers=headers).json()
    seen_headers = seen.pop("headers")
    assert (seen_headers["X-Tag"], seen_headers["Content-Length"]) == ("a,b", "3")
    assert seen == {
        "path": "/é %41/b",
        "query": {"q": "é&"},
        "size": 3,
        "address": "127.0.0.1",
        "cookies": {"a": "1", "b": "2"},
    }
    assert server.client.get("/%ff").status_code == 200


def test_holds_are_served_while_every_other_thread_is_busy_and_uploads_are_stalled(server):
    with ThreadPoolExecutor(24) as executor, ExitStack() as stack:
        stack.callback(server.unblock.set)
        for path in (STEPS_PATH, "/api/v1/holds", "/login") * 22:
            stack.enter_context(stall_upload(server.port, path, declared_bytes=2000, sent_bytes=1000))
        blocked = [executor.submit(server.client.post, f"{path}?block") for path in (STEPS_PATH, "/p/1/") * 12]
        wait_until(lambda: len(server.blocked_paths) == 10)
        assert [server.client.post(path, content=b"{}").status_code for path in HOLD_PATHS] == [200] * 4
        assert len(server.blocked_paths) == 10
    assert {request.result().status_code for request in blocked} == {200}


def test_body_over_the_memory_budget_gets_503_until_memory_is_released(server, monkeypatch):
    monkeypatch.setattr(server.ingest_memory, "capacity_bytes", 10 * MIB)
    large_body = bytes(4 * MIB)
    with stall_upload(server.port, STEPS_PATH, declared_bytes=5 * MIB, sent_bytes=4 * MIB):
        wait_until(lambda: server.ingest_memory.used_bytes == 4 * MIB)
        response = server.client.post(STEPS_PATH, content=large_body)
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert server.client.post(STEPS_PATH, content=bytes(MIB)).json()["size"] == MIB
    wait_until(lambda: server.ingest_memory.used_bytes == 0)
    assert server.client.post(STEPS_PATH, content=large_body).json()["size"] == 4 * MIB


def test_oversized_body_is_truncated_one_byte_over_the_limit(server):
    assert server.client.post("/api/v1/holds", content=bytes(20 * MIB)).json()["size"] == MIB + 1


def test_large_request_shape_is_received_whole(server):
    assert server.client.post("/api/v1/holds/exchange", content=bytes(3 * MIB)).json()["size"] == 3 * MIB


@pytest.mark.parametrize("declared_bytes", [2000, 2 * MIB])
def test_stalled_upload_gets_408_and_releases_its_memory_and_connection(server, monkeypatch, declared_bytes):
    monkeypatch.setattr(uploads, "TRANSFER_TIMEOUT_S", 0.1)
    with stall_upload(server.port, STEPS_PATH, declared_bytes, sent_bytes=1000) as client:
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 408")
    wait_until(lambda: server.ingest_memory.used_bytes == 0)


@pytest.mark.parametrize("declared_bytes", [2000, 2 * MIB])
def test_upload_that_ends_early_does_not_reach_the_application(server, declared_bytes):
    with stall_upload(server.port, STEPS_PATH, declared_bytes, sent_bytes=1000) as client:
        client.shutdown(socket.SHUT_WR)
        assert not client.makefile("rb").read().startswith(b"HTTP/1.1 200")


def test_stream_is_complete_unless_its_generator_fails(server):
    assert server.client.get("/stream").content == b"ab"
    with pytest.raises(httpx2.TransportError):
        server.client.get("/failing")


def test_stream_that_the_client_does_not_read_times_out(server, monkeypatch):
    monkeypatch.setattr(rsgi, "TRANSFER_TIMEOUT_S", 0.1)
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(b"GET /endless HTTP/1.1\r\nHost: tracker\r\n\r\n")
        wait_until(lambda: server.stream_closed)
