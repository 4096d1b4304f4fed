"""Turns a shape back into a document that the providers' parsers accept, with filler of the right size as its text."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from runtab.core.estimation import UsageEstimate
from runtab.core.exchange_protocol import RequestShape
from runtab.core.protocol import Call
from runtab.core.providers.endpoints import Endpoint, build_unreadable_endpoint, find_endpoint
from runtab.core.providers.input_estimator import InputEstimate, InputEstimator
from runtab.core.providers.json_utils import JsonObject
from runtab.core.providers.provider_detection import detect_provider_id
from runtab.core.providers.request import ModelRequest
from runtab.core.providers.request_estimate import estimate_fixed_request, estimate_request
from runtab.core.providers.url_context import parse_url_context

# Of one shape. Beyond it only the longest texts are shortened, which are attachments or exceed any context window.
MAX_FILLER_BYTES = 32 * 2**20
# What a parser raises for a document that does not have its format's structure.
PARSER_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)

_PLACEHOLDER = re.compile(r"<<(\d{1,12}):(\d{1,12}):(\d{1,12})>>", re.ASCII)
_FILLER_BY_EXTRA_BYTES = ("", "é", "€", "😀")


class InvalidShapeError(Exception):
    """A shape has an invalid URL."""


class ParsedRequest(NamedTuple):
    endpoint: Endpoint
    request: ModelRequest
    input_estimate: InputEstimate
    call: Call  # the model, the provider and the price modifiers
    estimate: UsageEstimate


def parse_request_shape(shape: RequestShape) -> ParsedRequest:
    """Parse `shape`, and bound its usage. A URL that has no wire format is an unreadable, and so unpriced, request."""
    url = shape["url"]
    try:
        endpoint = _find_call_endpoint(urlsplit(url).path)
        provider = detect_provider_id(url, endpoint.provider)
    except (LookupError, ValueError) as error:
        raise InvalidShapeError("request.url must be an absolute URL.") from error
    body = fill_placeholders(shape["body"])
    if isinstance(file := body.get("file"), dict) and isinstance(file.get("content"), str):
        file["content"] = file["content"].encode()
    try:
        request = endpoint.parse_request(body)
        input_estimate = InputEstimator().estimate_input(request)
    except PARSER_ERRORS:
        request = endpoint.build_opaque_request(body)
        input_estimate = InputEstimator().estimate_input(request)
    request.context = parse_url_context(url) | request.context

    call: Call = {"model": request.model, "request_model": request.model, "provider": request.provider or provider}
    if request.context:
        call["context"] = request.context
    if request.max_usage is None:
        estimate = estimate_request(call, request, input_estimate, can_rewrite_body=not shape["is_signed"])
    else:
        estimate = estimate_fixed_request(call, request, request.max_usage)
    return ParsedRequest(endpoint, request, input_estimate, call, estimate)


def fill_placeholders[Document: (JsonObject, list[JsonObject])](shape: Document) -> Document:
    """Return a copy of `shape` in which each placeholder is a text with its numbers of characters and bytes."""
    byte_counts: list[int] = []
    _replace_placeholders(shape, lambda match: byte_counts.append(int(match[3])))
    max_text_bytes = _compute_max_text_bytes(byte_counts)

    def build_text(match: re.Match[str]) -> str:
        byte_count = min(int(match[3]), max_text_bytes)
        return _build_filler(match[1], min(int(match[2]), byte_count), byte_count)

    document: Document = _replace_placeholders(shape, build_text)
    return document


def _replace_placeholders(value: Any, convert: Callable[[re.Match[str]], object]) -> Any:
    if isinstance(value, dict):
        return {key: _replace_placeholders(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_placeholders(item, convert) for item in value]
    if isinstance(value, str) and (match := _PLACEHOLDER.fullmatch(value)):
        return convert(match)
    return value


def _compute_max_text_bytes(byte_counts: list[int]) -> int:
    """Return the largest limit on each of `byte_counts` that keeps their sum within MAX_FILLER_BYTES."""
    remaining_bytes = MAX_FILLER_BYTES
    for index, byte_count in enumerate(sorted(byte_counts)):
        share_bytes = remaining_bytes // (len(byte_counts) - index)
        if byte_count > share_bytes:
            return max(share_bytes, 1)
        remaining_bytes -= byte_count
    return MAX_FILLER_BYTES


def _build_filler(index: str, character_count: int, byte_count: int) -> str:
    """The filler begins with `index`, so that different texts stay different."""
    wide_count, extra_bytes = divmod(byte_count - character_count, 3)
    suffix = _FILLER_BY_EXTRA_BYTES[3] * wide_count + _FILLER_BY_EXTRA_BYTES[extra_bytes]
    ascii_count = max(0, character_count - len(suffix))
    return index[:ascii_count].ljust(ascii_count, "x") + suffix


def _find_call_endpoint(path: str) -> Endpoint:
    """A batch is unreadable too, because its requests may be in a file that only the client can fetch."""
    endpoint = find_endpoint("POST", path)
    if isinstance(endpoint, Endpoint):
        return endpoint
    provider = endpoint.provider if endpoint else "openai"
    return build_unreadable_endpoint("POST", unquote(path), provider)
