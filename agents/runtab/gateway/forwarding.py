"""Decides which headers and query parameters pass through the gateway."""

from collections.abc import Iterable, Mapping
from urllib.parse import unquote

from runtab.gateway.credentials import KEY_HEADERS, Credentials, is_key_parameter
from runtab.gateway.errors import GatewayError
from runtab.gateway.target import Target
from runtab.integrations.http.request import HttpRequest

# Those of one connection, and those that describe the bytes on it. The gateway decodes bodies in both directions.
_HOP_HEADERS = frozenset(
    (
        *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection", "te"),
        *("trailer", "transfer-encoding", "upgrade", "http2-settings", "content-encoding", "content-length"),
    )
)
_DROPPED_REQUEST_HEADERS = _HOP_HEADERS | {"host", "expect", "cookie", "forwarded", "x-real-ip", *KEY_HEADERS}
# The first is ours. With the others, an upstream would treat the request as one that the gateway has not examined.
_DROPPED_REQUEST_PREFIXES = ("x-runtab-", "x-forwarded-", "x-http-method", "x-method-", "x-original-", "x-rewrite-")
_DROPPED_RESPONSE_HEADERS = _HOP_HEADERS | {"alt-svc", "set-cookie", "strict-transport-security"}


def build_upstream_request(
    method: str, target: Target, parameters: list[str], headers: dict[str, str], body: bytes, credentials: Credentials
) -> HttpRequest:
    """Return the request to forward, without any key, so that the SDK cannot record one."""
    if credentials.has_runtab_key(unquote(target.path)):
        raise GatewayError(400, "invalid_path", "The path must not contain the runtab key.")
    query = "&".join(parameter for parameter in parameters if _is_forwarded_parameter(unquote(parameter), credentials))
    hop_names = _list_connection_options(headers)
    forwarded_headers = {
        name: value.encode("latin-1").decode(errors="replace")  # aiohttp sends UTF-8
        for name, value in headers.items()
        if not (name in _DROPPED_REQUEST_HEADERS or name in hop_names or name.startswith(_DROPPED_REQUEST_PREFIXES))
        and not credentials.has_runtab_key(value)
    }
    forwarded_headers["accept-encoding"] = "identity"  # a compressor may buffer a stream
    url = f"{target.upstream.origin}{target.path}{'?' if query else ''}{query}"
    return HttpRequest(method, url, forwarded_headers, credentials.mask_runtab_keys(body))


def filter_response_headers(
    raw_headers: Iterable[tuple[bytes, bytes]], headers: Mapping[str, str]
) -> list[tuple[bytes, bytes]]:
    """Return the upstream's `raw_headers` that the caller receives. `headers` has the same ones by name."""
    dropped_names = _DROPPED_RESPONSE_HEADERS.union(_list_connection_options(headers))
    return [(name.lower(), value) for name, value in raw_headers if name.lower().decode("latin-1") not in dropped_names]


def _is_forwarded_parameter(parameter: str, credentials: Credentials) -> bool:
    """Google's APIs take another HTTP method, and a whole request body, from parameters that start with `$`."""
    is_override = parameter.lower().startswith(("$httpmethod", "$req", "_method="))
    return not (is_override or is_key_parameter(parameter) or credentials.has_runtab_key(parameter))


def _list_connection_options(headers: Mapping[str, str]) -> list[str]:
    """Return the names of the further hop-by-hop headers that the Connection header lists."""
    return headers.get("connection", "").lower().replace(",", " ").split()
