"""Reads the price modifiers that only a request's URL shows: the cloud platform, and a regional endpoint."""

import re
from functools import lru_cache

_REGIONAL_HOST = re.compile(r"(?P<openai>[a-z]+)\.api\.openai\.com|api\.(?P<mistral>[a-z]+)\.mistral\.ai")
_VERTEX_HOST = re.compile(r"((?P<region>[\w-]+)-)?aiplatform(\.(?P<multi_region>\w+)\.rep)?\.googleapis\.com")
_VERTEX_PATH = re.compile(r"/projects/[^/]+/locations/(?P<location>[\w-]+)/|/publishers/[^/]+/models/")


@lru_cache(maxsize=1024)
def parse_url_context(url: str) -> dict[str, str]:
    """Return the `platform` and `region` for a call's context. The result is cached, and must not be modified."""
    host, _, path = url.partition("://")[2].partition("/")
    host = host.partition(":")[0].lower().removesuffix(".")
    if match := _REGIONAL_HOST.fullmatch(host):
        return {"region": match["openai"] or match["mistral"]}
    host_match = _VERTEX_HOST.fullmatch(host)
    path_match = _VERTEX_PATH.search(f"/{path}")
    if not host_match and not path_match:
        return {}
    host_region = host_match and (host_match["region"] or host_match["multi_region"] or "global")
    region = (path_match and path_match["location"]) or host_region
    return {"platform": "vertex_ai", "region": region} if region else {"platform": "vertex_ai"}
