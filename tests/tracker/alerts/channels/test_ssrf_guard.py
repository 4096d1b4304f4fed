import pytest
from pydantic import HttpUrl

from tests.support.receivers import HttpReceiver, serve_endless_response
from tracker.alerts.channels import ssrf_guard
from tracker.alerts.channels.base import DeliveryError


def post_empty_json(url):
    ssrf_guard.post_json(HttpUrl(url), b"{}")


PRIVATE_ADDRESSES = """0.0.0.0 127.0.0.2
10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16 192.0.0.192
224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1
64:ff9b:1::1 2002:a00:1:: 2001::1"""


def test_only_global_unicast_addresses_are_public():
    assert [address for address in PRIVATE_ADDRESSES.split() if ssrf_guard.is_public_address(address)] == []
    assert all(
        map(ssrf_guard.is_public_address, ["93.184.215.14", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808"])
    )


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("Relay.corp", True),
        ("relay.corp:8080", True),
        ("10.1.2.3", True),
        ("10.0.0.0/8", True),
        ("relay.corp:80", False),
        ("corp", False),
        ("10.1.2.4", False),
    ],
)
def test_allowlist_matches_names_addresses_and_networks(settings, entry, expected):
    settings.WEBHOOK_ALLOW_HOSTS = [entry]
    assert ssrf_guard.is_allowed_destination("relay.corp", 8080, "10.1.2.3") == expected


def test_host_is_resolved_once_per_send_and_rejected_if_private(receiver, settings, dns_lookups):
    url = f"http://me:p%40ss@hooks.test:{receiver.port}/in?token=1"
    post_empty_json(url)
    [request] = receiver.requests
    assert request.path == "/in?token=1"
    assert request.headers["host"] == f"hooks.test:{receiver.port}"
    assert request.headers["authorization"] == "Basic bWU6cEBzcw=="

    settings.WEBHOOK_ALLOW_HOSTS = []
    with pytest.raises(DeliveryError, match="RUNTAB_WEBHOOK_ALLOW_HOSTS"):
        post_empty_json(url)
    assert dns_lookups == ["hooks.test"] * 2
    assert len(receiver.requests) == 1


def test_dns_error_omits_host_name():
    with pytest.raises(DeliveryError, match=r"^The host name was not found\.$"):
        post_empty_json("https://s3cret.invalid/")


def test_redirect_fails_without_being_followed(receiver):
    with HttpReceiver() as redirect_target:
        receiver.status = 307
        receiver.response_headers = {"Location": redirect_target.url}
        with pytest.raises(DeliveryError, match="redirects are not followed"):
            post_empty_json(receiver.url)
    assert redirect_target.requests == []


def test_certificate_is_verified_against_host_name(tls_context):
    with HttpReceiver(tls_context) as receiver:
        post_empty_json(f"https://secure.test:{receiver.port}/")
        with pytest.raises(DeliveryError, match="certificate"):
            post_empty_json(f"https://other.test:{receiver.port}/")
    assert len(receiver.requests) == 1


def test_slow_response_times_out(monkeypatch):
    monkeypatch.setattr(ssrf_guard, "TIMEOUT_S", 0.3)
    with (
        serve_endless_response(b"HTTP/1.1 ", b"2", 0.01) as port,
        pytest.raises(DeliveryError, match="No response within"),
    ):
        post_empty_json(f"http://127.0.0.1:{port}/")


def test_response_body_is_not_read():
    with (
        serve_endless_response(b"HTTP/1.1 418 Teapot\r\n\r\n", b"x", 0.01) as port,
        pytest.raises(DeliveryError, match="418"),
    ):
        post_empty_json(f"http://127.0.0.1:{port}/")
