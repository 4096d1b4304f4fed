"""Resolves a request's path to an upstream's endpoint, such that the upstream cannot read it as another endpoint."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from runtab.core.providers import unreadable
from runtab.core.providers.endpoints import AnyEndpoint, build_unreadable_endpoint, find_endpoint
from runtab.gateway.errors import ErrorFormat, GatewayError
from runtab.gateway.upstreams import Upstream

# Servers differ in how they normalize dot segments, path parameters, backslashes and repeated percent-encoding.
_AMBIGUOUS_PATH_PATTERN = re.compile(r"/\.\.?(/|$)|//|[\0- \x7f;\\%?#]")
_PROVIDERS_BY_UPSTREAM_NAME: dict[str, ErrorFormat] = {"anthropic": "anthropic", "gemini": "google"}


class Target(NamedTuple):
    upstream: Upstream
    path: str  # percent-encoded, with the upstream's base path


def resolve_target(raw_path: str, upstreams: dict[str, Upstream]) -> Target:
    """Return the target of the percent-encoded `raw_path`, without its empty segments, or raise GatewayError."""
    name, *segments = [segment for segment in raw_path.split("/") if segment] or [""]
    if name not in upstreams:
        names = ", ".join(f"/{name}" for name in upstreams)
        raise GatewayError(404, "unknown_upstream", f"The path must start with an upstream's name: {names}.")
    path = "/" + "/".join(segments)
    if _AMBIGUOUS_PATH_PATTERN.search(unquote(path)):
        message = "The path must have no dot segment, whitespace, semicolon or backslash, and be encoded only once."
        raise GatewayError(400, "invalid_path", message)
    return Target(upstreams[name], upstreams[name].base_path + path)


def find_paid_endpoint(method: str, target: Target, error_format: ErrorFormat) -> AnyEndpoint | None:
    """Return the endpoint to intercept, or None if it is free. Every upstream counts as a model provider."""
    host = target.upstream.host
    if endpoint := find_endpoint(method, target.path, host):
        return endpoint
    path = unquote(target.path)
    if method != "POST" or unreadable.is_free_endpoint(host, path):
        return None
    return build_unreadable_endpoint(method, path, error_format)


def detect_error_format(raw_path: str, headers: dict[str, str]) -> ErrorFormat:
    """Return the format that the caller's client library parses."""
    if raw_path.endswith("/chat/completions") or "/openai/" in raw_path[1:]:  # every provider has a compatible API
        return "openai"
    if "anthropic-version" in headers or "/v1/messages" in raw_path:
        return "anthropic"
    if "x-goog-api-key" in headers or re.search(r"(?i)(:|%3a)\w*content$", raw_path):
        return "google"
    return _PROVIDERS_BY_UPSTREAM_NAME.get(raw_path.lstrip("/").partition("/")[0], "openai")
