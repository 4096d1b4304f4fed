"""Gemini's Live API. A client may spell each field in camelCase or in snake_case."""

import math
import re
from typing import Any

from runtab.core.model_limits import get_model_limits
from runtab.core.providers import gemini_usage
from runtab.core.providers.endpoints import build_fixed_endpoint
from runtab.core.providers.json_utils import JsonObject, dump_json, get_count
from runtab.core.providers.messages import Message
from runtab.core.providers.response import ResponseParser
from runtab.core.providers.websocket_protocol import SessionInput, Turn, WebSocketProtocol

_CHARACTERS_PER_AUDIO_TOKEN = 1_333  # base64 of 16-bit samples at 16 kHz, at 32 tokens a second
_PROMPT_OVERHEAD_TOKENS = 1_000  # the server adds instructions of its own
# The Live API's names for the output counts of generateContent.
_USAGE_FIELD_NAMES = {"responseTokenCount": "candidatesTokenCount", "responseTokensDetails": "candidatesTokensDetails"}


class GeminiLiveProtocol(WebSocketProtocol):
    """Any input may start a response, and each `usageMetadata` ends one."""

    def __init__(self) -> None:
        super().__init__()
        self._model = "unknown"
        self._generation_config: JsonObject = {}
        self._input = SessionInput(_CHARACTERS_PER_AUDIO_TOKEN)
        self._input.max_tokens = _PROMPT_OVERHEAD_TOKENS

    def plan_turns(self, client_event: JsonObject) -> list[Turn]:
        self._input.add_content(client_event)
        if setup := client_event.get("setup"):
            self._model = str(setup.get("model", self._model)).rpartition("/")[2]
            self._generation_config = _get_field(setup, "generationConfig") or {}
            if (_get_field(setup, "sessionResumption") or {}).get("handle"):  # until a response reports its size
                self._input.max_tokens += get_model_limits(self._model).context_tokens
            return []
        content = _get_field(client_event, "clientContent") or {}
        for turn in content.get("turns") or ():
            role = "assistant" if turn.get("role") == "model" else "user"
            self._input.messages += [Message(role, part["text"]) for part in turn.get("parts") or () if "text" in part]
        realtime_input = _get_field(client_event, "realtimeInput") or {}
        if text := realtime_input.get("text"):
            self._input.messages.append(Message("user", text))
        input_tokens = math.ceil(self._input.max_tokens)
        if _get_field(content, "turnComplete"):
            turn = self._build_turn(input_tokens)
            waiting_turn = self._find_waiting_turn("")
            turn.replaces = waiting_turn if waiting_turn and waiting_turn.is_speculative else None
            return [turn]
        if realtime_input or _get_field(client_event, "toolResponse"):
            return self._plan_speculative_turn("", input_tokens, self._build_turn)
        return []

    def find_turn(self, server_event: JsonObject) -> Turn | None:
        content = server_event.get("serverContent") or {}
        total_tokens = get_count(server_event, "usageMetadata.totalTokenCount")
        turn = self._find_started_turn("")
        if turn is None and (total_tokens or "modelTurn" in content or "toolCall" in server_event):
            turn = self._find_waiting_turn("") or self._build_turn(math.ceil(self._input.max_tokens))
            turn.is_started = True
            self._input.record_response_start()
        if total_tokens:
            self._input.record_response_end(total_tokens)
        return turn

    def _build_turn(self, input_tokens: int) -> Turn:
        config = self._generation_config
        output_cap = get_count(config, "maxOutputTokens") or get_count(config, "max_output_tokens")
        output_tokens = output_cap or get_model_limits(self._model).output_tokens
        has_audio_output = _get_field(config, "responseModalities") != ["TEXT"]
        request = self._input.build_request(self._model, input_tokens, output_tokens, has_audio_output=has_audio_output)
        return Turn(endpoint=build_fixed_endpoint(request, LiveParser, "google"))


def _get_field(document: JsonObject, camel_case_name: str) -> Any:
    if camel_case_name in document:
        return document[camel_case_name]
    return document.get(re.sub("([A-Z])", r"_\1", camel_case_name).lower())


class LiveParser(ResponseParser):
    """Parses the server's messages for one response."""

    def _parse_body(self, body: JsonObject) -> None:
        content = body.get("serverContent") or {}
        for part in (content.get("modelTurn") or {}).get("parts") or ():
            self._add_delta(None if part.get("thought") else 0, part.get("text"))
        self._add_delta(0, (content.get("outputTranscription") or {}).get("text"))
        for call in (body.get("toolCall") or {}).get("functionCalls") or ():
            key = ("call", len(self._partial_outputs))
            self._start_tool_call(key, call.get("id"), call.get("name"))
            self._add_delta(key, dump_json(call.get("args") or {}).decode())
        response = self.response
        if queries := (content.get("groundingMetadata") or {}).get("webSearchQueries"):
            response.provider_tools = ["google_search"] * len(queries)
        if content.get("turnComplete"):
            response.is_finished = True
        if get_count(body, "usageMetadata.totalTokenCount"):
            usage = {_USAGE_FIELD_NAMES.get(name, name): value for name, value in body["usageMetadata"].items()}
            reported = gemini_usage.parse_usage(usage)
            response.usage = reported.counts
            if response.provider_tools:
                response.usage["web_searches"] = len(response.provider_tools)
            response.context = reported.context
            response.has_final_usage = True
            response.is_finished = True
            self.is_stream_done = True
