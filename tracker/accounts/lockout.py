"""The callbacks with which django-axes locks out failed logins."""

from collections.abc import Mapping
from ipaddress import IPv6Address, IPv6Network, ip_address

from axes.models import AccessAttempt
from django.conf import settings
from django.db.models import Sum
from django.http import HttpRequest
from django.utils import timezone

MAX_FAILURES_PER_ADDRESS = 5
# Bounds the guesses of a client that has many addresses, or that forges them through a misconfigured proxy.
MAX_FAILURES_PER_USERNAME = 100
IPV6_PREFIX_LENGTH = 64  # one subscriber has all the addresses of such a network


def get_client_address(request: HttpRequest) -> str | None:
    """Return the address from which the outermost of `settings.PROXY_COUNT` proxies received `request`.

    Each proxy appends one address to X-Forwarded-For. Any before those are the client's own claim, and are ignored.
    """
    peer_address = request.META.get("REMOTE_ADDR", "")
    addresses = [*filter(None, request.headers.get("X-Forwarded-For", "").split(",")), peer_address]
    return _parse_address(addresses[-1 - settings.PROXY_COUNT :][0]) or _parse_address(peer_address)


def get_failure_limit(_request: HttpRequest, credentials: Mapping[str, str] | None) -> int:
    """Return the number of failures that locks the username out from one address. It is 0 to lock out all addresses."""
    attempts = AccessAttempt.objects.filter(
        username=(credentials or {}).get("username"), attempt_time__gte=timezone.now() - settings.AXES_COOLOFF_TIME
    )
    failure_count = attempts.aggregate(total=Sum("failures_since_start", default=0))["total"]
    return MAX_FAILURES_PER_ADDRESS if failure_count < MAX_FAILURES_PER_USERNAME else 0


def _parse_address(text: str) -> str | None:
    """Return the IPv4 address or the IPv6 network in `text`, which can end with a port. Return None if it has none."""
    host = text.strip()
    if host.startswith("[") or host.count(":") == 1:
        host = host.removeprefix("[").partition("]" if host.startswith("[") else ":")[0]
    try:
        address = ip_address(host)
    except ValueError:
        return None
    if isinstance(address, IPv6Address):
        return str(address.ipv4_mapped or IPv6Network((int(address), IPV6_PREFIX_LENGTH), strict=False)[0])
    return str(address)
