"""The servers to which the gateway may forward requests."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from runtab.gateway.credentials import RUNTAB_KEY_PREFIX

DEFAULT_URLS = {
    "openai": "https://api.openai.com",
    "anthropic": "https://api.anthropic.com",
    "gemini": "https://generativelanguage.googleapis.com",
}
HEALTH_PATH = "/healthz"

_NAME_PATTERN = re.compile(r"[A-Za-z0-9][\w-]*", re.ASCII)


class Upstream(NamedTuple):
    name: str
    origin: str  # the scheme, host and port
    host: str
    base_path: str  # empty, or without a trailing slash
    api_key: str  # for callers that send no provider key; empty if the environment has none
    proxy_url: str | None


def parse_upstream_option(option: str) -> tuple[str, str]:
    """Return the name and the URL in a `NAME=URL` option, or raise ValueError."""
    name, _, url = option.partition("=")
    if not _NAME_PATTERN.fullmatch(name) or f"/{name}" == HEALTH_PATH:
        raise ValueError("--upstream must be NAME=URL. NAME has letters, digits, _ and -, and is not healthz.")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"[^!-~]", url):
        raise ValueError(f"The URL of --upstream {name} must have the form https://host[:port][/path].")
    if parts.query or parts.fragment or "@" in parts.netloc:
        raise ValueError(f"The URL of --upstream {name} must have no credentials, query or fragment.")
    return name, url


def build_upstreams(options: Iterable[str], environment: Mapping[str, str]) -> dict[str, Upstream]:
    """Return the default upstreams, with those in the `NAME=URL` `options` added or replaced, by name."""
    upstreams = {}
    for name, url in (DEFAULT_URLS | dict(map(parse_upstream_option, options))).items():
        parts = urlsplit(url)
        upstreams[name] = Upstream(
            name=name,
            origin=f"{parts.scheme}://{parts.netloc}",
            host=parts.hostname or "",
            base_path=parts.path.rstrip("/"),
            api_key=_get_provider_key(name, environment),
            proxy_url=None if proxy_bypass(parts.netloc) else getproxies().get(parts.scheme),
        )
    return upstreams


def _get_provider_key(name: str, environment: Mapping[str, str]) -> str:
    """Return NAME_API_KEY, unless it is a runtab key, as in a shell that is set up to call a gateway."""
    api_key = environment.get(f"{name.upper().replace('-', '_')}_API_KEY", "")
    if name == "gemini":
        api_key = api_key or environment.get("GOOGLE_API_KEY", "")
    api_key = api_key.strip()
    return "" if api_key.startswith(RUNTAB_KEY_PREFIX) else api_key
