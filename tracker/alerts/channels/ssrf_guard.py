"""Outbound connections for channels. Each one resolves the host again, and connects only to an allowed address."""

import socket
import ssl
import threading
import time
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cache
from http.client import HTTPConnection, HTTPException
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Annotated
from urllib.parse import unquote, urlsplit

from django.conf import settings
from pydantic import AfterValidator, HttpUrl

from tracker.alerts.channels.base import DeliveryError

TIMEOUT_S = 10.0  # for the whole exchange, not for each read
PRIVATE_ADDRESS_MESSAGE = "The address is private. To allow it, list its host in RUNTAB_WEBHOOK_ALLOW_HOSTS."

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# `is_global` accepts these networks, but cloud providers serve instance metadata on them.
_METADATA_NETWORKS = (ip_network("168.63.129.16/32"), ip_network("192.0.0.0/24"))


def is_public_address(address: str) -> bool:
    """Return whether `address`, or the IPv4 address that it embeds, is a unicast address on the public internet."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        embedded_ipv4 = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        if embedded_ipv4:
            return is_public_address(str(embedded_ipv4))
        return ip.is_global and ip in _GLOBAL_UNICAST
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _METADATA_NETWORKS)


def is_allowed_destination(host: str, port: int | None, address: str) -> bool:
    """Return whether `host`, resolved to `address`, is on the allowlist or is public."""
    for entry in settings.WEBHOOK_ALLOW_HOSTS:
        if entry.lower() in (host, f"{host}:{port}", f"[{host}]", f"[{host}]:{port}"):
            return True
        with suppress(ValueError):  # the entry is a host name
            if ip_address(address) in ip_network(entry, strict=False):
                return True
    return is_public_address(address)


def validate_host(host: str | None, port: int | None) -> None:
    """Raise ValueError if `host` is `localhost` or an IP literal, and is not allowed.

    This only reports the error early. `open_connection` enforces the restriction.
    """
    host = (host or "").strip("[]").lower()
    try:
        address = ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return
    if not is_allowed_destination(host, port, str(address)):
        raise ValueError(PRIVATE_ADDRESS_MESSAGE)


def _validate_url(url: HttpUrl) -> HttpUrl:
    validate_host(url.host, url.port)
    return url


AllowedHttpUrl = Annotated[HttpUrl, AfterValidator(_validate_url)]


@cache
def get_tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


@contextmanager
def open_connection(host: str, port: int) -> Iterator[socket.socket]:
    """Yield a socket that is shut down after TIMEOUT_S. Network errors in the block are raised as DeliveryError."""
    deadline = time.monotonic() + TIMEOUT_S
    try:
        # The duplicate descriptor stays usable after `wrap_socket` has detached the original.
        with _connect_socket(host, port, deadline) as connection, connection.dup() as duplicate:
            timer = threading.Timer(deadline - time.monotonic(), _shut_down_socket, [duplicate])
            timer.daemon = True
            timer.start()
            try:
                yield connection
            finally:
                timer.cancel()
    except (OSError, HTTPException, UnicodeError) as error:
        if time.monotonic() >= deadline or isinstance(error, TimeoutError):
            raise DeliveryError(f"No response within {TIMEOUT_S:g} s.") from None
        raise DeliveryError(_describe_error(error)) from None


def _connect_socket(host: str, port: int, deadline: float) -> socket.socket:
    """Connect to the first allowed address of `host` that accepts. Each but the last gets half the remaining time."""
    resolved = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    candidates = [
        (family, address) for family, *_, address in resolved if is_allowed_destination(host, port, str(address[0]))
    ]
    last_error: Exception = DeliveryError(PRIVATE_ADDRESS_MESSAGE)
    for index, (family, address) in enumerate(candidates):
        try:
            with socket.socket(family) as connection:
                remaining_s = deadline - time.monotonic()
                is_last = index == len(candidates) - 1
                connection.settimeout(max(0.1, remaining_s if is_last else remaining_s / 2))
                connection.connect(address)
                connection.settimeout(TIMEOUT_S)
                return connection.dup()
        except OSError as error:
            last_error = error
    raise last_error


def _shut_down_socket(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _describe_error(error: Exception) -> str:
    """Return a fixed description of `error`, whose own message can contain the host or the receiver's response."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return "The receiver's TLS certificate is not trusted, or is for another host."
    if isinstance(error, ssl.SSLError):
        return "The TLS handshake failed."
    if isinstance(error, socket.gaierror | UnicodeError):
        return "The host name was not found."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}."
    return "The receiver closed the connection, or sent an invalid response."


def post_json(url: HttpUrl, body: bytes, headers: Mapping[str, str] = {}) -> None:
    """POST `body` to `url`, and raise DeliveryError unless the status is 2xx. The response body is never read."""
    parts = urlsplit(str(url))
    assert parts.hostname
    assert url.port
    headers = {"Host": parts.netloc.rpartition("@")[2], "Content-Type": "application/json", **headers}
    headers["User-Agent"] = "runtab"
    if url.username or url.password:
        credentials = unquote(f"{url.username or ''}:{url.password or ''}")
        headers["Authorization"] = f"Basic {b64encode(credentials.encode()).decode()}"
    with open_connection(parts.hostname, url.port) as connection, closing(HTTPConnection(parts.hostname)) as http:
        if url.scheme == "https":
            http.sock = get_tls_context().wrap_socket(connection, server_hostname=parts.hostname)
        else:
            http.sock = connection
        http.request("POST", f"{parts.path}?{parts.query}" if parts.query else parts.path, body, headers)
        with http.getresponse() as response:
            status = response.status
    if 300 <= status < 400:
        raise DeliveryError(f"The receiver responded with status {status}, and redirects are not followed.")
    if not 200 <= status < 300:
        raise DeliveryError(f"The receiver responded with status {status}.")
