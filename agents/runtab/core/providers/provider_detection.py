"""Identifies the provider that bills an HTTP request."""

import re
from functools import lru_cache

_IDS_BY_VENDOR_HOST = {
    "api.openai.com": "openai",
    "api.anthropic.com": "anthropic",
    "generativelanguage.googleapis.com": "google",
}
# A cloud's URL layout identifies it behind a proxy or a private endpoint.
_CLOUD_URL_PATTERN = re.compile(
    r"(?P<azure>/openai/deployments/|[?&]api-version=)"
    r"|(?P<aws>/model/.+/(?:invoke|converse))"
    r"|(?P<google>/publishers/[^/]+/models/)"
)


@lru_cache(maxsize=1024)
def detect_provider_id(url: str, default_id: str) -> str:
    """Return the genai-prices provider id that the host of `url` implies, or else its layout, or else `default_id`."""
    if provider_id := _find_host_provider_id(url):
        return provider_id
    match = _CLOUD_URL_PATTERN.search(url)
    return (match and match.lastgroup) or default_id


def _find_host_provider_id(url: str) -> str | None:
    """Return the id of the provider that operates the host of `url`, if genai-prices lists one."""
    if not url.startswith("https:"):
        return None
    host = url.split("/", 3)[2]
    if host in _IDS_BY_VENDOR_HOST:
        return _IDS_BY_VENDOR_HOST[host]
    from runtab.core.pricing import catalog  # slow to import, so the common hosts do not get here

    return catalog.find_url_provider_id(url.partition("?")[0])
