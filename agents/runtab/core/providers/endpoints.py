"""Recognizes a paid model call, and its wire format, from the method and URL path of an HTTP request."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple
from urllib.parse import unquote

from runtab.core.providers import (
    anthropic_messages,
    batch_requests,
    bedrock_converse,
    bedrock_invoke,
    gemini,
    gemini_interactions,
    job_results,
    openai_chat,
    openai_decisions,
    openai_embeddings,
    openai_images,
    openai_responses,
    openai_speech,
    openai_transcription,
    unreadable,
)
from runtab.core.providers.batch_requests import BatchFormat
from runtab.core.providers.job_results import ResultsFormat
from runtab.core.providers.json_utils import JsonObject
from runtab.core.providers.messages import Message
from runtab.core.providers.request import ModelRequest, get_model_name
from runtab.core.providers.response import ResponseParser

_INPUT_FIELDS = frozenset(
    ("contents", "input", "instructions", "messages", "system", "systemInstruction", "system_instruction", "tools")
)


class WireFormat(NamedTuple):
    """The parsers of one API's requests and responses."""

    parse_request: Callable[[JsonObject], ModelRequest]
    parser_class: type[ResponseParser]


class Endpoint(NamedTuple):
    """An endpoint whose calls can be parsed. Some formats put `model` and `is_stream` in the path, not the body."""

    wire_format: WireFormat
    provider: str = "openai"  # the genai-prices id that applies if the URL implies no other
    model: str | None = None
    is_stream: bool = False

    def parse_request(self, body: JsonObject) -> ModelRequest:
        """Parse `body`. Raises AttributeError, LookupError or TypeError if it does not have the documented shape."""
        request = self.wire_format.parse_request(body | {"model": self.model} if self.model else body)
        return self._set_delivery_mode(request, body)

    def build_opaque_request(self, body: JsonObject) -> ModelRequest:
        """Describe a `body` whose input cannot be parsed, since a server may still accept and bill it.

        The size of `body` bounds the input. Its output cap and price modifiers are kept if they can be parsed.
        """
        message = Message("user")
        message.add_hidden_part(body)
        request = ModelRequest(model=self.model or get_model_name(body), messages=[message])
        with suppress(AttributeError, LookupError, TypeError):
            settings = self.parse_request(_remove_input(body))
            if settings.max_usage is None:  # otherwise its bounds depend on the input
                request.max_output_tokens = settings.max_output_tokens
                request.choice_count = settings.choice_count
                request.output_cap_path = settings.output_cap_path
                request.is_cap_ignorable = settings.is_cap_ignorable
                request.has_unbounded_output = settings.has_unbounded_output
                request.output_keys = settings.output_keys
                request.context = settings.context
                request.has_hidden_input = settings.has_hidden_input or bool(settings.stored_conversation_id)
        return self._set_delivery_mode(request, body)

    def _set_delivery_mode(self, request: ModelRequest, body: JsonObject) -> ModelRequest:
        request.is_stream = self.is_stream or body.get("stream") not in (None, False, "false")  # a form has strings
        request.is_background = request.is_background or body.get("background") is True
        return request


def _remove_input(body: JsonObject) -> JsonObject:
    """Return a copy of `body` with empty input. The number of prompts is kept, because each has its own output."""
    settings = body | dict.fromkeys(_INPUT_FIELDS.intersection(body), "")
    if "prompt" in body:
        settings["prompt"] = [""] * len(body["prompt"]) if isinstance(body["prompt"], list) else ""
    return settings


class BatchEndpoint(NamedTuple):
    """An endpoint that creates a batch."""

    batch_format: BatchFormat
    provider: str
    model: str


class ResultsEndpoint(NamedTuple):
    """A free endpoint whose response may report the usage of a batch or of a background response."""

    results_format: ResultsFormat
    provider: str
    job_id: str


type AnyEndpoint = Endpoint | BatchEndpoint | ResultsEndpoint


class _Route(NamedTuple):
    method: str
    path_pattern: str  # matches the end of the path, and may capture the groups `model`, `stream` and `job_id`
    target: WireFormat | BatchFormat | ResultsFormat
    provider: str = "openai"


UNREADABLE_FORMAT = WireFormat(unreadable.parse_request, unreadable.UnreadableParser)
_ANTHROPIC_MESSAGES = WireFormat(anthropic_messages.parse_request, anthropic_messages.MessagesParser)

# The first match applies.
_ROUTES = (
    _Route("POST", "/chat/completions", WireFormat(openai_chat.parse_request, openai_chat.ChatParser)),
    _Route("POST", "/completions", WireFormat(openai_chat.parse_completions_request, openai_chat.ChatParser)),
    _Route("POST", "/responses", WireFormat(openai_responses.parse_request, openai_responses.ResponsesParser)),
    _Route(
        "POST",
        "/responses/compact",
        WireFormat(openai_responses.parse_compact_request, openai_responses.ResponsesParser),
    ),
    _Route("POST", "/embeddings", WireFormat(openai_embeddings.parse_request, openai_embeddings.EmbeddingsParser)),
    _Route("POST", "/v1/messages", _ANTHROPIC_MESSAGES, "anthropic"),
    _Route(
        "POST",
        "/publishers/anthropic/models/(?P<model>(?!count-tokens)[^/:]+):(rawPredict|streamRawPredict)",
        _ANTHROPIC_MESSAGES,
        "google",
    ),
    _Route(
        "POST",
        "/(?P<model>[^/:]+):(generateContent|(?P<stream>streamGenerateContent))",
        WireFormat(gemini.parse_request, gemini.GenerateContentParser),
        "google",
    ),
    _Route(
        "POST",
        "/(?P<model>[^/:]+):(embedContent|batchEmbedContents)",
        WireFormat(gemini.parse_embeddings_request, gemini.EmbeddingsParser),
        "google",
    ),
    _Route(  # Vertex AI
        "POST",
        "/(?P<model>[^/:]*embedding[^/:]*):predict",
        WireFormat(gemini.parse_embeddings_request, gemini.EmbeddingsParser),
        "google",
    ),
    _Route(
        "POST",
        "/interactions",
        WireFormat(gemini_interactions.parse_request, gemini_interactions.InteractionParser),
        "google",
    ),
    _Route(
        "POST",
        "/model/(?P<model>.+)/converse(?P<stream>-stream)?",
        WireFormat(bedrock_converse.parse_request, bedrock_converse.ConverseParser),
        "aws",
    ),
    _Route(
        "POST",
        "/model/(?P<model>.+)/invoke(?P<stream>-with-response-stream)?",
        WireFormat(bedrock_invoke.parse_request, bedrock_invoke.InvokeModelParser),
        "aws",
    ),
    _Route("POST", "/v1/decisions", WireFormat(openai_decisions.parse_request, openai_decisions.DecisionsParser)),
    _Route(
        "POST",
        "/images/(generations|edits|variations)",
        WireFormat(openai_images.parse_request, openai_images.ImagesParser),
    ),
    _Route("POST", "/audio/speech", WireFormat(openai_speech.parse_request, openai_speech.SpeechParser)),
    _Route(
        "POST",
        "/audio/(transcriptions|translations)",
        WireFormat(openai_transcription.parse_request, openai_transcription.TranscriptionParser),
    ),
    _Route("POST", "/v1/messages/batches", BatchFormat(batch_requests.parse_anthropic_batch), "anthropic"),
    _Route("POST", "/batches", BatchFormat(batch_requests.parse_openai_batch)),
    _Route("POST", "/(?P<model>[^/:]+):batchGenerateContent", BatchFormat(batch_requests.parse_gemini_batch), "google"),
    _Route(
        "POST",
        "/(?P<model>[^/:]+):asyncBatchEmbedContent",
        BatchFormat(batch_requests.parse_gemini_embeddings_batch),
        "google",
    ),
    _Route("POST", "/responses/(?P<job_id>resp_[^/]+)/cancel", ResultsFormat(job_results.OpenAIResponseReader)),
    _Route("GET", "/responses/(?P<job_id>resp_[^/]+)", ResultsFormat(job_results.OpenAIResponseReader)),
    _Route("GET", "/batches/(?P<job_id>batch_[^/]+)", ResultsFormat(job_results.OpenAIBatchReader)),
    _Route("GET", "/files/(?P<job_id>file[-_][^/]+)/content", ResultsFormat(job_results.OpenAIFileReader)),
    _Route(
        "GET",
        "/messages/batches/(?P<job_id>[^/]+)/results",
        ResultsFormat(job_results.AnthropicResultsReader),
        "anthropic",
    ),
    _Route("GET", r"/v1\w*/(?P<job_id>batches/[^/]+)", ResultsFormat(job_results.GeminiBatchReader), "google"),
    _Route("GET", "/(?P<job_id>files/[^/]+):download", ResultsFormat(job_results.GeminiFileReader), "google"),
    _Route(
        "GET", r"/v1\w*/interactions/(?P<job_id>[^/]+)", ResultsFormat(job_results.GeminiInteractionReader), "google"
    ),
)


def build_fixed_endpoint(
    request: ModelRequest, parser_class: type[ResponseParser], provider: str = "openai"
) -> Endpoint:
    """Return an endpoint for one `request` that was derived from more than a body, such as from a session's state."""
    return Endpoint(WireFormat(lambda body: request, parser_class), provider, request.model, request.is_stream)


def _compile_path_filter(method: str) -> re.Pattern[str]:
    """Return one pattern for all routes of `method`. It rejects other paths far faster than each route in turn."""
    patterns = [route.path_pattern for route in _ROUTES if route.method == method]
    # A leading group would be tried at every path segment, so the filter leaves it out, and matches a few more paths.
    patterns = [re.sub(r"^/\(\?P<\w+>[^()]*\)(?=:)", "", pattern) for pattern in patterns]
    # With their first character factored out, the routes are told apart by one comparison each.
    branches = [
        f"{separator}(?:{'|'.join(pattern[1:] for pattern in group)})$"
        for separator, group in groupby(sorted(patterns), key=lambda pattern: pattern[0])
    ]
    return re.compile(re.sub(r"\(\?P<\w+>", "(?:", "|".join(branches)))


_PATH_FILTERS = {method: _compile_path_filter(method) for method in {route.method for route in _ROUTES}}
# Every POST route ends with a word of four or more letters, so one lookup rejects nearly all other paths.
_POST_ENDINGS = frozenset(word[-4:] for route in _ROUTES for word in re.findall(r"[A-Za-z]{4,}", route.path_pattern))


def find_endpoint(method: str, path: str, host: str = "", user_agent: str = "") -> AnyEndpoint | None:
    """Return the paid endpoint at `path`, which has no query string, or None if there is none.

    This function is called for every HTTP request of the process.
    """
    return find_route_endpoint(method, path) or find_unreadable_endpoint(method, path, host, user_agent)


def find_route_endpoint(method: str, path: str) -> AnyEndpoint | None:
    """Return the endpoint of the route that matches `method` and `path`, or None if none does."""
    path = _normalize_path(path)
    if (method := method.upper()) != "POST":
        return _filter_and_match_routes(method, path)
    return _find_post_endpoint(path) if path[-4:] in _POST_ENDINGS else None


def find_unreadable_endpoint(method: str, path: str, host: str, user_agent: str) -> Endpoint | None:
    """Return an endpoint for a request that matches no route, if `host` or `user_agent` shows that it is paid."""
    if method.upper() != "POST" or (provider := unreadable.find_default_provider(host, user_agent)) is None:
        return None
    path = _normalize_path(path)
    return None if unreadable.is_free_endpoint(host, path) else build_unreadable_endpoint("POST", path, provider)


def _normalize_path(path: str) -> str:
    """Return `path` percent-decoded, and without the trailing slash that many servers accept."""
    return (unquote(path) if "%" in path else path).removesuffix("/")


def build_unreadable_endpoint(method: str, path: str, provider: str) -> Endpoint:
    """Return the endpoint for a paid request that cannot be parsed."""
    return Endpoint(UNREADABLE_FORMAT, provider, model=unreadable.build_endpoint_name(method, path))


@lru_cache(maxsize=1024)
def _find_post_endpoint(path: str) -> AnyEndpoint | None:
    return _filter_and_match_routes("POST", path)


def _filter_and_match_routes(method: str, path: str) -> AnyEndpoint | None:
    path_filter = _PATH_FILTERS.get(method)
    return _match_routes(method, path) if path_filter and path_filter.search(path) else None


@lru_cache(maxsize=1024)
def _match_routes(method: str, path: str) -> AnyEndpoint | None:
    for route in _ROUTES:
        if route.method == method and (match := re.search(f"{route.path_pattern}$", path)):
            groups = match.groupdict()
            if isinstance(route.target, BatchFormat):
                return BatchEndpoint(route.target, route.provider, groups.get("model", ""))
            if isinstance(route.target, ResultsFormat):
                return ResultsEndpoint(route.target, route.provider, groups["job_id"])
            return Endpoint(
                route.target, route.provider, model=groups.get("model"), is_stream=bool(groups.get("stream"))
            )
    return None
