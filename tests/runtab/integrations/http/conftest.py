"""One way to POST with each HTTP library, and a loopback server whose responses are set byte for byte."""

import asyncio
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import aiohttp
import httpx
import httpx2
import pytest
import requests
import urllib3


class ReceivedRequest(NamedTuple):
    path: str
    headers: dict
    body: bytes


class RawServer(ThreadingHTTPServer):
    """`respond(request)` returns a status, headers, and the body: bytes, or an iterable that is sent chunked."""

    block_on_close = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RawHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.respond = None


class RawHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def do_POST(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = ReceivedRequest(self.path, headers, self.read_body())
        self.server.requests.append(request)
        status, headers, body = self.server.respond(request)
        self.send_response(status)
        framing = {"Content-Length": len(body)} if isinstance(body, bytes) else {"Transfer-Encoding": "chunked"}
        for name, value in (framing | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if isinstance(body, bytes):
            self.wfile.write(body)
            return
        for chunk in body:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")


@pytest.fixture
def server():
    with RawServer() as running_server:
        threading.Thread(target=running_server.serve_forever, args=(0.002,), daemon=True).start()
        yield running_server
        running_server.shutdown()


def convert_to_async_body(body):
    async def iterate_chunks():
        for chunk in body:
            yield chunk

    return body if isinstance(body, bytes | str) else iterate_chunks()


def post_with_httpx(url, body, headers, is_raw):
    with httpx.stream("POST", url, content=body, headers=headers, follow_redirects=True, verify=False) as response:
        yield from response.iter_raw() if is_raw else response.iter_bytes()


async def post_with_httpx2_async(url, body, headers, is_raw):
    async with (
        httpx2.AsyncClient(follow_redirects=True, verify=False) as client,
        client.stream("POST", url, content=convert_to_async_body(body), headers=headers) as response,
    ):
        async for chunk in response.aiter_raw() if is_raw else response.aiter_bytes():
            yield chunk


async def post_with_aiohttp(url, body, headers, is_raw):
    async with (
        aiohttp.ClientSession(auto_decompress=not is_raw) as session,
        session.post(url, data=convert_to_async_body(body), headers=headers) as response,
    ):
        async for chunk in response.content.iter_any():
            yield chunk


def post_with_requests(url, body, headers, is_raw):
    with requests.post(url, data=body, headers=headers, stream=True) as response:
        yield from response.raw.stream(decode_content=False) if is_raw else response.iter_content(512)


def post_with_urllib3(url, body, headers, is_raw):
    with urllib3.PoolManager() as pool:
        yield pool.request("POST", url, body=body, headers=headers, decode_content=not is_raw).data


@pytest.fixture(
    params=[post_with_httpx, post_with_httpx2_async, post_with_aiohttp, post_with_requests, post_with_urllib3],
    ids=lambda function: function.__name__.removeprefix("post_with_"),
)
def post(request):
    """A function that follows redirects, passes each chunk of the response to `on_chunk`, and returns the whole."""

    def send_request(url, body, headers=None, *, is_raw=False, on_chunk=lambda chunk: None):
        chunks = request.param(url, body, {"content-type": "application/json"} | (headers or {}), is_raw)
        received = []

        def receive_chunk(chunk):
            received.append(chunk)
            on_chunk(chunk)

        async def receive_chunks_async():
            async for chunk in chunks:
                receive_chunk(chunk)

        if hasattr(chunks, "__aiter__"):
            asyncio.run(receive_chunks_async())
        else:
            for chunk in chunks:
                receive_chunk(chunk)
        return b"".join(received)

    send_request.is_streaming = request.param is not post_with_urllib3
    return send_request
