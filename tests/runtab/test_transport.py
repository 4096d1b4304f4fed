import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from runtab.transport import MAX_IDLE_CONNECTIONS, Transport, TransportError
from tests.support.sdk import KEY, FakeTracker
from tests.support.tls import create_tls_context


@pytest.fixture
def transport(unattached_fake_tracker):
    unattached_fake_tracker.routes["/echo"] = lambda request: (200, request.json())
    with closing(Transport(unattached_fake_tracker.url, KEY)) as transport:
        yield transport


def test_connection_is_reused_with_tcp_nodelay(unattached_fake_tracker, transport):
    assert [transport.request("POST", "/echo", b"1").body for _ in range(3)] == [1, 1, 1]
    assert len({request.port for request in unattached_fake_tracker.requests}) == 1
    assert transport._pool.pool.queue[-1].sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_concurrent_threads_get_their_own_responses(transport):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: transport.request("POST", "/echo", b"%d" % n).body, range(100))) == [*range(100)]


def test_more_concurrent_requests_than_idle_connections_log_no_warning(unattached_fake_tracker, transport, caplog):
    request_count = MAX_IDLE_CONNECTIONS + 4
    barrier = threading.Barrier(request_count, timeout=60)
    unattached_fake_tracker.routes["/wait"] = lambda _: (200, barrier.wait())
    with ThreadPoolExecutor(request_count) as pool:
        indexes = pool.map(lambda _: transport.request("POST", "/wait", b"1", 60).body, range(request_count))
    assert sorted(indexes) == [*range(request_count)]
    assert not caplog.records


def test_closed_idle_connection_is_replaced(transport):
    transport.request("POST", "/echo", b"1")
    transport._pool.pool.queue[-1].sock.shutdown(socket.SHUT_RDWR)
    assert transport.request("POST", "/echo", b"2").body == 2


def test_redirect_is_not_followed(unattached_fake_tracker, transport):
    unattached_fake_tracker.routes["/moved"] = lambda _: (
        307,
        b"",
        {"Location": f"{unattached_fake_tracker.url}/api/v1/echo"},
    )
    assert transport.request("POST", "/moved", b"1").status == 307
    assert len(unattached_fake_tracker.requests) == 1


def test_timeout_and_retryable_statuses_raise_transport_error(unattached_fake_tracker, transport):
    unattached_fake_tracker.routes |= {
        "/hang": unattached_fake_tracker.hang,
        "/busy": lambda _: (429, {}),
        "/down": lambda _: (502, b"<html>"),
    }
    for path, timeout_s, cause in (("/hang", 0.05, "timed out"), ("/busy", 30, "429"), ("/down", 30, "502")):
        with pytest.raises(TransportError, match=cause):
            transport.request("GET", path, timeout_s=timeout_s)


def test_early_413_is_received_from_a_proxy_that_closes_the_connection():
    def reject_request():
        with listener.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=reject_request).start()
        transport = Transport(f"http://127.0.0.1:{listener.getsockname()[1]}", KEY)
        assert transport.request("POST", "/steps", b" " * 20_000_000).status == 413


@pytest.mark.parametrize(
    ("message", "expected_response", "is_reused"),
    [
        (b"HTTP/1.1 200 OK\r\nCONTENT-LENGTH:  2 \r\n\r\n12", (200, 12), True),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\n1\r\n1\r\n1\r\n2\r\n0\r\n\r\n", (200, 12), True),
        (b"HTTP/1.1 103 Early Hints\r\nLink: a\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n", (204, None), True),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: Close\r\n\r\n12", (200, 12), False),
        (b"HTTP/1.0 200 OK\nContent-Length: 2\n\n12", (200, 12), False),
        (b"HTTP/1.1 200 OK\r\n\r\n12", (200, 12), False),
    ],
)
def test_response_is_read_with_any_framing(message, expected_response, is_reused):
    def respond():
        with listener.accept()[0] as connection:
            connection.recv(1000)
            connection.sendall(message)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as executor:
        executor.submit(respond)
        with closing(Transport(f"http://127.0.0.1:{listener.getsockname()[1]}", KEY)) as transport:
            assert transport.request("GET", "/policy") == expected_response
            assert transport._pool.pool.queue[-1].is_closed != is_reused


@pytest.mark.parametrize(
    "content",
    [
        b"Content-Length: 10\r\n\r\n123",
        b"Transfer-Encoding: chunked\r\n\r\n5\r\n123",
        b"Content-Len",
        b"Content-Length: -1\r\n\r\n",
    ],
)
def test_truncated_response_is_retried_once_and_then_raises(content):
    def respond_twice():
        for _ in range(2):
            with listener.accept()[0] as connection:
                connection.recv(1000)
                connection.sendall(b"HTTP/1.1 200 OK\r\n" + content)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as executor:
        listener.settimeout(30)
        server = executor.submit(respond_twice)
        with pytest.raises(TransportError):
            Transport(f"http://127.0.0.1:{listener.getsockname()[1]}", KEY).request("GET", "/policy")
        server.result()


def test_https_with_path_prefix_requires_a_trusted_certificate(tmp_path, monkeypatch):
    path = tmp_path / "tls.pem"
    tls = create_tls_context(path)
    with closing(FakeTracker(tmp_path, "/runtab", tls)) as fake_tracker:
        with pytest.raises(TransportError, match="CERTIFICATE_VERIFY_FAILED"):
            Transport(fake_tracker.url, KEY).request("GET", "/policy")
        monkeypatch.setenv("SSL_CERT_FILE", str(path))
        with closing(Transport(fake_tracker.url, KEY)) as transport:
            assert transport.request("GET", "/policy").status == 200
        [request] = fake_tracker.requests
        assert request.path == "/runtab/api/v1/policy"
        assert request.headers["Authorization"] == f"Bearer {KEY}"
