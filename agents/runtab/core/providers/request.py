"""The provider-independent form of a model request."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from runtab.core.pricing.usage import Usage
from runtab.core.providers.json_utils import JsonObject
from runtab.core.providers.messages import Message

BYTES_PER_TOKEN = 4  # typical of English text and JSON

# Allowances for usage that the request body does not determine.
PROVIDER_TOOL_INPUT_TOKENS = 20_000
DEFAULT_MAX_SEARCHES = 5


@dataclass(slots=True)
class ModelRequest:
    """The parts of a request that determine its cost, and the messages to record."""

    model: str
    messages: list[Message]
    max_output_tokens: int | None = None  # over all choices; None if the request sets no cap
    choice_count: int = 1
    output_cap_path: tuple[str, ...] = ()  # the JSON path at which a cap for each choice can be set
    is_cap_ignorable: bool = False  # the request has its cap in another field, which some servers ignore
    has_unbounded_output: bool = False  # no cap limits all of the output, so only the model's maximum does
    output_keys: tuple[str, ...] = ()  # the usage keys under which the whole output may be billed, such as for images
    tools: list[Any] = field(default_factory=list)
    output_format: Any = None
    context: dict[str, str] = field(default_factory=dict)  # price modifiers: service_tier, speed
    is_conversation: bool = True  # False for independent texts, of which none is history
    hidden_tokens: int = 0  # an allowance for input that the provider adds
    extra_image_tokens: int = 0  # what the model may count for each image, beyond the usual allowance
    has_hidden_input: bool = False  # the request refers to stored input of unknown size
    stored_conversation_id: str | None = None  # a conversation, or its last response, that the provider prepends
    is_stored_conversation_mutable: bool = False  # other requests can append to it
    cache_write_keys: tuple[str, ...] = ()  # the usage keys under which the whole input may be billed
    max_tool_usage: Usage = field(default_factory=dict)  # upper bounds for provider-run tools that have a fee
    # For a format that is not billed by its text alone. `max_usage` sizes the hold in place of the messages.
    max_usage: Usage | None = None
    max_cost_usd: str | None = None  # for a request that is several calls, which no single usage describes
    derived_usage: Usage | None = None  # recorded if the response reports no usage
    is_derived_usage_exact: bool = False
    provider: str = ""  # a genai-prices id that overrides the one which the URL implies
    is_stream: bool = False
    is_background: bool = False  # the provider responds at once, and generates the output afterwards


def get_model_name(body: JsonObject) -> str:
    """Return the model that `body` names. A server with a default model accepts a request that names none."""
    return str(body.get("model") or "unknown")


def select_cache_write_keys(cache_markers: Iterable[JsonObject]) -> tuple[str, ...]:
    """Return the `cache_write_keys` of a request that has `cache_markers`, each of which may name a `ttl`."""
    ttls = [marker.get("ttl") for marker in cache_markers]
    if "1h" in ttls:
        return ("cache_write_tokens", "cache_write_1h_tokens")
    return ("cache_write_tokens",) if ttls else ()
