"""Gemini's generateContent and embeddings APIs. Both name the model in the URL path, from which `endpoints` adds it."""

import re
from collections.abc import Mapping
from typing import Any

from runtab.core.pricing.usage import sum_usage
from runtab.core.providers import gemini_usage
from runtab.core.providers.json_utils import JsonObject, dump_json, get_count, get_object, get_objects
from runtab.core.providers.messages import Message
from runtab.core.providers.request import (
    DEFAULT_MAX_SEARCHES,
    PROVIDER_TOOL_INPUT_TOKENS,
    ModelRequest,
)
from runtab.core.providers.response import ResponseParser

_OUTPUT_KEY_WORDS = {
    "output_image_tokens": ("image", "banana"),
    "output_video_tokens": ("video", "omni"),
    "output_audio_tokens": ("audio", "tts"),
}
_MEDIA_TYPES = ("audio", "image", "video")
_SEARCH_TOOLS = frozenset(("googleSearch", "googleSearchRetrieval"))


def parse_request(body: JsonObject) -> ModelRequest:
    """Parse a generateContent request."""
    model = body["model"]
    config_field = _find_field_name(body, "generationConfig", "generation_config")
    config = body.get(config_field) or {}
    body = _convert_keys_to_camel_case(body)
    generation_config = _convert_keys_to_camel_case(config)
    tools = _convert_to_list(body.get("tools"))
    messages = _parse_messages("system", body["systemInstruction"]) if body.get("systemInstruction") else []
    for content in _convert_to_list(body["contents"]):
        messages += _parse_messages("assistant" if content.get("role") == "model" else "user", content)
    candidate_count = get_count(generation_config, "candidateCount") or 1
    request = ModelRequest(
        model=model,
        messages=messages,
        max_output_tokens=get_count(generation_config, "maxOutputTokens") * candidate_count or None,
        choice_count=candidate_count,
        output_cap_path=(config_field, _find_field_name(config, "maxOutputTokens", "max_output_tokens")),
        output_keys=get_output_keys(model, _convert_to_list(generation_config.get("responseModalities"))),
        has_hidden_input=bool(body.get("cachedContent") or body.get("continuationToken")),
        tools=tools,
        output_format=generation_config.get("responseSchema") or generation_config.get("responseJsonSchema"),
        context=gemini_usage.parse_context(body),
    )
    provider_tools = {name for tool in tools for name in tool} - {"functionDeclarations"}
    if provider_tools:
        request.hidden_tokens += PROVIDER_TOOL_INPUT_TOKENS
    if provider_tools & _SEARCH_TOOLS:
        request.max_tool_usage = {"web_searches": gemini_usage.count_billed_searches(model, DEFAULT_MAX_SEARCHES)}
    return request


def parse_embeddings_request(body: JsonObject) -> ModelRequest:
    """Parse a request to embedContent, to batchEmbedContents, or to predict on Vertex AI."""
    messages: list[Message] = []
    for item in body.get("requests") or body.get("instances") or [body]:
        content = item["content"]
        messages += [Message("user", content)] if isinstance(content, str) else _parse_messages("user", content)
    return ModelRequest(model=body["model"], messages=messages, max_output_tokens=0, is_conversation=False)


def get_output_keys(model: str, modalities: list[str] | None) -> tuple[str, ...]:
    """Return the usage key of the most expensive output that the request's `modalities`, or else `model`, allows."""
    names = " ".join(modalities or [model]).lower()
    return next(((key,) for key, words in _OUTPUT_KEY_WORDS.items() if any(word in names for word in words)), ())


def _convert_keys_to_camel_case(fields: JsonObject) -> JsonObject:
    """The API accepts each field's name in snake case too, which LiteLLM sends."""
    if "_" not in "".join(fields):
        return fields
    return {
        re.sub(r"_(.)", lambda match: match[1].upper(), name): value
        for name, value in fields.items()
        if value is not None  # a null must not replace the value under the other spelling
    }


def _find_field_name(fields: JsonObject, camel_case_name: str, snake_case_name: str) -> str:
    """Return the spelling that `fields` uses, so that setting the field does not add a duplicate of it."""
    return snake_case_name if snake_case_name in fields and fields.get(camel_case_name) is None else camel_case_name


def _convert_to_list(value: Any) -> list[Any]:
    """The API accepts a single value in place of a list."""
    if isinstance(value, list):
        return value
    return [value] if value else []


def _parse_messages(role: str, content: JsonObject) -> list[Message]:
    """Parse one `Content` object. Each function response in it becomes a separate message."""
    parts = _convert_to_list(content.get("parts"))
    tool_results = []
    message = Message(role)
    for part in map(_convert_keys_to_camel_case, parts):
        if "text" in part and not part.get("thought"):
            message.texts.append(part["text"])
        elif call := part.get("functionCall"):
            message.add_tool_call(call.get("id"), call.get("name"), call.get("args"))
        elif result := part.get("functionResponse"):
            result_json = dump_json(result.get("response")).decode()
            tool_results.append(Message("tool", result_json, result.get("id") or result.get("name")))
        elif data := part.get("inlineData") or part.get("fileData"):
            media_type = (data.get("mimeType") or data.get("mime_type") or "").partition("/")[0]
            message.add_attachment(media_type if media_type in _MEDIA_TYPES else "file", data)
        else:
            message.add_hidden_part(part)
    return tool_results if len(tool_results) == len(parts) else [*tool_results, message]


class GenerateContentParser(ResponseParser):
    """Parses a generateContent response. A stream's events have the shape of a body, with cumulative counts."""

    def __init__(self) -> None:
        super().__init__()
        self._last_usage: JsonObject = {}
        self._grounding = gemini_usage.GroundingQueries()

    def parse_headers(self, headers: Mapping[str, str]) -> None:
        # A priority request above the account's limit is served, and billed, at the standard tier.
        self.response.context |= gemini_usage.parse_context({"serviceTier": headers.get("x-gemini-service-tier")})

    def _parse_body(self, body: JsonObject) -> None:
        response = self.response
        self._set_id_and_model(body.get("responseId"), body.get("modelVersion"))
        for candidate in body.get("candidates") or ():
            for part in (candidate.get("content") or {}).get("parts") or ():
                self._parse_part(part, candidate.get("index", 0))
            self._grounding.add_candidate(candidate)
            if candidate.get("finishReason"):
                response.is_truncated |= candidate["finishReason"] in ("MAX_TOKENS", "CONTINUATION")
                response.is_finished = True
        if "blockReason" in (body.get("promptFeedback") or ()):
            response.is_finished = True
        usage = body.get("usageMetadata")
        if isinstance(usage, dict) and usage and usage != self._last_usage:
            self._last_usage = usage
            reported = gemini_usage.parse_usage(usage)
            response.usage = reported.counts
            response.context |= reported.context
        response.has_final_usage = response.is_finished and "input_tokens" in response.usage
        if self._grounding.queries_by_fee_key:
            self._count_searches()

    def _parse_part(self, part: JsonObject, choice_index: int) -> None:
        if call := part.get("functionCall"):
            key = ("call", len(self._partial_outputs))
            self._start_tool_call(key, call.get("id"), call.get("name"), choice_index)
            self._add_delta(key, dump_json(call.get("args") or {}).decode())
        elif "executableCode" in part:
            self.response.provider_tools.append("code_execution")
        else:
            self._add_delta(None if part.get("thought") else choice_index, part.get("text"), choice_index)

    def _count_searches(self) -> None:
        response = self.response
        query_count = len(self._grounding.queries_by_fee_key.get("web_searches", ()))
        response.usage |= self._grounding.count_fees(response.model)
        other_tools = [name for name in response.provider_tools if name != "google_search"]
        response.provider_tools = other_tools + ["google_search"] * query_count


class EmbeddingsParser(ResponseParser):
    """Parses the usage of an embeddings response. Vertex AI reports it, and the Gemini API seldom does."""

    def _parse_body(self, body: JsonObject) -> None:
        embeddings = [get_object(prediction, "embeddings") for prediction in get_objects(body, "predictions")]
        statistics = [get_object(embedding, "statistics") for embedding in embeddings + get_objects(body, "embeddings")]
        usage_objects = [
            {
                "promptTokenCount": fields.get("token_count", fields.get("tokenCount")),
                "tokensDetails": fields.get("tokensDetails"),
            }
            for fields in statistics
        ]
        counts = gemini_usage.parse_usage(get_object(body, "usageMetadata")).counts
        counts = counts or sum_usage(gemini_usage.parse_usage(usage).counts for usage in usage_objects)
        if "input_tokens" in counts:
            self.response.usage = counts
            self.response.has_final_usage = True
