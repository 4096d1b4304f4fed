import socket
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tracker.alerts.channels import ssrf_guard


@pytest.fixture(autouse=True)
def dns_lookups(monkeypatch, settings):
    """Resolve names under .test to loopback, and fail all others. The value is the list of queried names."""
    settings.WEBHOOK_ALLOW_HOSTS = ["127.0.0.1"]
    queried_hosts = []
    resolve = socket.getaddrinfo

    def resolve_to_loopback(host, port, *arguments, **options):
        queried_hosts.append(host)
        if host != "127.0.0.1" and not host.endswith(".test"):
            raise socket.gaierror(socket.EAI_NONAME, host)
        return resolve("127.0.0.1", port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_to_loopback)
    return queried_hosts


@pytest.fixture
def tls_context(tmp_path, monkeypatch):
    """A server-side SSL context, with a certificate for secure.test that channels trust."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(days=1), now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("secure.test")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    path = tmp_path / "server.pem"
    private_key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + private_key_pem)
    monkeypatch.setattr(ssrf_guard, "get_tls_context", lambda: ssl.create_default_context(cafile=path))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context
