"""The part of the native protocol for clients that have no parsers of the providers' formats.

Such a client sends the *shape* of each provider request and response, and the tracker parses that. A shape is a JSON
document whose text is replaced by placeholders, `<<index:characters:bytes>>`. Equal texts have an equal index. A tool's
arguments or schema become `{"": placeholder}`. Only numbers, keys and the strings that `STRUCTURAL_KEYS` names remain.
"""

from typing import Annotated, Any, Required, TypedDict

from pydantic import Field

from runtab.core.protocol import MAX_KEYS, Call, Count, HoldRequest, HoldResponse, Microseconds, Step

MAX_STRUCTURAL_LENGTH = 200
# The keys whose strings the parsers compare or record, in snake case. They select a format or a price, or are ids.
_STRUCTURAL_KEY_NAMES = """
    agent background block_reason call_id candidate_count category code detail effort event_type finish_reason
    frame_count id inference_geo invoked_model_id latency max_completion_tokens max_output_tokens max_tokens mime_type
    modalities modality model model_version n output_format partial_images quality reason reasoning_effort response_id
    response_modalities role search_context_size service_tier size speed status stop_reason stream tool_call_id
    tool_use_id ttl type
"""
STRUCTURAL_KEYS = frozenset(_STRUCTURAL_KEY_NAMES.split())
# The keys of objects that contain only counts and price modifiers, and so are sent whole.
USAGE_KEYS = frozenset(("tool_usage", "usage", "usage_metadata"))
# Beside a `name` or a `call_id`, these hold a tool's arguments, result or schema, which may have any keys.
TOOL_DATA_KEYS = frozenset(("args", "arguments", "input", "input_schema", "parameters", "response", "result", "schema"))

JsonObject = dict[str, Any]


class RequestShape(TypedDict, total=False):
    """A POST request to a provider."""

    url: Required[Annotated[str, Field(max_length=2000, description="With no credentials")]]
    body: Required[Annotated[JsonObject, Field(description="The shape of its JSON or form fields")]]
    is_signed: Annotated[bool, Field(default=False, description="The client cannot change the body")]


class ExchangeHoldRequest(TypedDict, total=False):
    hold: Required[Annotated[HoldRequest, Field(description="Its `call` is replaced by the bound of `request`")]]
    request: Required[RequestShape]
    can_count: Annotated[bool, Field(default=False, description="The client can still send a `count_request`")]
    counted_tokens: Annotated[Count | None, Field(default=None, description="The answer to a `count_request`")]
    account_tier: Annotated[
        str | None, Field(default=None, description="The service tier that served this model when none was requested")
    ]
    hold_output_tokens: Annotated[Count | None, Field(default=None)]


class CountRequest(TypedDict):
    """A free request to the provider. Replace its placeholders, send it, and request the hold again."""

    path: str
    body: JsonObject
    count_field: Annotated[str, Field(description="The field of the provider's response that has the count")]


class OutputLimit(TypedDict):
    """The output cap that the client must set in its request."""

    path: Annotated[list[str], Field(description="The keys that lead to the field")]
    tokens: int
    truncation_message: Annotated[
        str, Field(description="For the error to raise if the reply reaches the cap; empty if that is the caller's own")
    ]


class ExchangeHoldResponse(TypedDict, total=False):
    hold: Required[HoldResponse]
    held_call: Annotated[Call, Field(description="If granted. Send it back in the step's `exchange`")]
    output_limit: OutputLimit
    service_tier: Annotated[str, Field(description="If present, the client must set it in its request")]
    count_request: CountRequest


class ResponseShape(TypedDict):
    """A provider's successful response, as far as it was received."""

    headers: Annotated[dict[str, str], Field(max_length=MAX_KEYS, description="By lowercase name")]
    is_stream: bool
    events: Annotated[list[JsonObject], Field(description="The shapes of a stream's events, or of the one body")]


class ExchangeContent(TypedDict):
    """Masked copies of the request and the events, from which the step's `input` and `output` are read."""

    body: JsonObject
    events: list[JsonObject]


class Exchange(TypedDict, total=False):
    """One request to a provider, and its outcome."""

    request: Required[RequestShape]
    response: Annotated[ResponseShape | None, Field(default=None)]
    is_billable: Annotated[bool, Field(default=True, description="False if it was not sent, or was rejected")]
    held_call: Annotated[Call | None, Field(default=None, description="Charged if the response has no final usage")]
    first_token_us: Annotated[Microseconds | None, Field(default=None)]
    content: Annotated[ExchangeContent | None, Field(default=None)]


class ExchangeStep(Step, total=False):
    exchange: Annotated[Exchange, Field(description="Determines `name`, `call`, `input` and `output`")]


class ExchangeStepsRequest(TypedDict):
    steps: list[ExchangeStep]
