"""Derives a step's call and content from the shapes of its request and response."""

from contextlib import suppress
from hashlib import blake2b
from typing import Any

from runtab.core.exchange_protocol import Exchange, ExchangeContent, ResponseShape
from runtab.core.pricing.modifiers import select_inherited_modifiers
from runtab.core.protocol import Call
from runtab.core.providers.endpoints import Endpoint
from runtab.core.providers.json_utils import JsonObject
from runtab.core.providers.response import NestedCall, ResponseParser
from runtab.core.providers.unreported_usage import estimate_unreported_usage
from tracker.ingest.native.exchanges.shapes import PARSER_ERRORS, ParsedRequest, fill_placeholders, parse_request_shape

_SIBLING_FIELDS = ("trace_id", "parent_id", "start_us", "end_us", "agent", "enclosing_agents", "user", "tags")


def expand_step(step: JsonObject, exchange: Exchange) -> list[JsonObject]:
    """Return the unvalidated `step` with its call, then a step for each call that the provider made on its behalf."""
    parsed = parse_request_shape(exchange["request"])
    shape = exchange["response"]
    parser = _parse_response(parsed.endpoint, shape, fill_placeholders(shape["events"]) if shape else [])
    call: Call = _build_call(parsed, parser, exchange) if exchange["is_billable"] else {**parsed.call, "cost_usd": "0"}
    step = step | {"name": parsed.request.model, "call": call}
    if (error := parser.response.error) and step.get("status") == "ok":
        step |= {"status": "error", "error_type": error.type}
    if provider_tools := parser.response.provider_tools:
        attributes = step.get("attributes")
        step["attributes"] = (attributes if isinstance(attributes, dict) else {}) | {"provider_tools": provider_tools}
    if content := exchange["content"]:
        step = _read_content(parsed.endpoint, shape, content) | step
    nested_calls = enumerate(parser.response.nested_calls)
    return [step, *(_build_sibling_step(step, index, nested_call) for index, nested_call in nested_calls)]


def _parse_response(endpoint: Endpoint, shape: ResponseShape | None, events: list[JsonObject]) -> ResponseParser:
    """Return a parser that has read `events`. One that it cannot parse is skipped."""
    parser = endpoint.wire_format.parser_class()
    if shape is None:
        return parser
    parser.parse_headers(shape["headers"])
    parse_event = parser.parse_event if shape["is_stream"] else parser.parse_body
    for event in events:
        with suppress(*PARSER_ERRORS):
            parse_event(event)
    if not (events or shape["is_stream"]):
        parser.parse_non_json_body(b"")
    return parser


def _build_call(parsed: ParsedRequest, parser: ResponseParser, exchange: Exchange) -> Call:
    """Return the reported usage. What was not reported is taken from the hold, or else is estimated."""
    request = parsed.request
    response = parser.response
    call: Call = {**parsed.call}
    usage = {"input_tokens": 0, "output_tokens": 0} | response.usage
    context = request.context
    if not response.has_final_usage:
        usage, held_context = estimate_unreported_usage(
            request,
            parser,
            exchange["held_call"],
            estimated_input_tokens=parsed.input_estimate.estimated_tokens,
            max_output_tokens=parsed.estimate.max_output_tokens,
        )
        context = held_context or context
        call["estimated"] = not (request.is_derived_usage_exact and response.is_finished)

    fields: dict[str, Any] = {
        "usage": usage,
        "context": context | response.context,
        "cost_usd": response.cost_usd,
        # On Bedrock only the request's model id names the region, which affects the price.
        "model": call["provider"] != "aws" and response.model,
        "response_id": response.id,
        "job_id": request.is_background and response.id,
        "unreported": response.unreported,
        "definition_tokens": min(parsed.input_estimate.definition_tokens, usage.get("input_tokens", 0)),
        "first_token_us": exchange["first_token_us"],
    }
    reported_fields: Any = {name: value for name, value in fields.items() if value}
    call.update(reported_fields)
    return call


def _read_content(endpoint: Endpoint, shape: ResponseShape | None, content: ExchangeContent) -> JsonObject:
    """Return the step's `input`, `output` and `error_message`, omitting any that `content` does not have."""
    fields: JsonObject = {}
    with suppress(*PARSER_ERRORS):
        fields["input"] = [message.to_dict() for message in endpoint.parse_request(content["body"]).messages]
    with suppress(*PARSER_ERRORS):
        parser = _parse_response(endpoint, shape, content["events"])
        fields["error_message"] = parser.response.error and parser.response.error.message
        fields["output"] = [message.to_dict() for message in parser.get_output_messages()]
    return {name: value for name, value in fields.items() if value}


def _build_sibling_step(step: JsonObject, index: int, nested_call: NestedCall) -> JsonObject:
    """Its id is derived from that of `step`, so that a step which is sent again counts once."""
    call = {
        "model": nested_call.model,
        "provider": step["call"]["provider"],
        "usage": nested_call.usage,
        "context": select_inherited_modifiers(step["call"].get("context", {})),
    }
    span_id = blake2b(ascii((step.get("id"), index)).encode(), digest_size=8).hexdigest()
    inherited = {name: step[name] for name in _SIBLING_FIELDS if name in step}
    return inherited | {"id": span_id, "kind": "model", "name": nested_call.model, "status": "ok", "call": call}
