import runpy
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from redis.exceptions import RedisError

from tests.support.tls import create_tls_context


@pytest.mark.parametrize(
    ("url_template", "is_accepted"),
    [
        ("rediss://127.0.0.1:{port}/0", False),
        ("REDISS://127.0.0.1:{port}/0", False),
        ("rediss://localhost:{port}/0?ssl_ca_certs={pem_path}", False),  # the certificate has another name
        ("rediss://127.0.0.1:{port}/0?ssl_ca_certs={pem_path}", True),
    ],
)
def test_broker_accepts_only_a_trusted_certificate_for_its_host(tmp_path, monkeypatch, url_template, is_accepted):
    pem_path = tmp_path / "server.pem"
    context = create_tls_context(pem_path)

    def receive_command():
        with suppress(ssl.SSLError, ConnectionError), context.wrap_socket(listener.accept()[0], True) as client:
            return client.recv(100)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as executor:
        listener.settimeout(30)
        command = executor.submit(receive_command)
        monkeypatch.setenv("RUNTAB_REDIS_URL", url_template.format(port=listener.getsockname()[1], pem_path=pem_path))
        app = runpy.run_module("tracker.celery")["app"]
        with app.connection_for_write() as broker, pytest.raises(RedisError) as error:
            broker.transport.establish_connection()
    assert bool(command.result()) == is_accepted
    assert ("CERTIFICATE_VERIFY_FAILED" not in str(error.value)) == is_accepted
