"""OpenAI's Realtime API, in its beta and its current form. Responses and input transcriptions are billed apart."""

import math
from functools import partial
from typing import Any

from runtab.core.providers import openai_responses, openai_transcription
from runtab.core.providers.endpoints import build_fixed_endpoint
from runtab.core.providers.json_utils import CountPaths, JsonObject, get_count, get_objects
from runtab.core.providers.messages import Message
from runtab.core.providers.response import ReportedUsage, ResponseParser
from runtab.core.providers.websocket_protocol import SessionInput, Turn, WebSocketProtocol

_USAGE_PATHS = CountPaths(
    {
        "input_tokens": ("input_tokens",),
        "output_tokens": ("output_tokens",),
        "input_audio_tokens": ("input_token_details.audio_tokens",),
        "input_image_tokens": ("input_token_details.image_tokens",),
        "cache_read_tokens": ("input_token_details.cached_tokens",),
        "cache_audio_read_tokens": ("input_token_details.cached_tokens_details.audio_tokens",),
        "cache_image_read_tokens": ("input_token_details.cached_tokens_details.image_tokens",),
        "output_audio_tokens": ("output_token_details.audio_tokens",),
        "output_reasoning_tokens": ("output_token_details.reasoning_tokens",),
    }
)
# The paths of each setting in a session or response object. The second, if any, is that of the beta API.
_SETTING_PATHS = {
    "type": ("type",),
    "model": ("model",),
    "max_output_tokens": ("max_output_tokens", "max_response_output_tokens"),
    "modalities": ("output_modalities", "modalities"),
    "turn_detection": ("audio.input.turn_detection", "turn_detection"),
    "transcription": ("audio.input.transcription", "input_audio_transcription"),
    "audio_format": ("audio.input.format.type", "input_audio_format"),
}
_DEFAULT_SETTINGS = {"modalities": ["audio"], "turn_detection": {"create_response": True}}
_AUDIO_TOKENS_PER_SECOND = 10
_PCM_CHARACTERS_PER_TOKEN = 6_400  # base64 of 16-bit samples at 24 kHz
_G711_CHARACTERS_PER_TOKEN = 1_066
_G711_FORMATS = ("audio/pcmu", "audio/pcma", "g711_ulaw", "g711_alaw")
_FIRST_GENERATION_MODELS = ("gpt-4o", "gpt-realtime-mini", "gpt-realtime-1", "gpt-realtime-2025")
_FIRST_GENERATION_OUTPUT_TOKENS = 4_096
_MAX_OUTPUT_TOKENS = 32_000
_RESPONSE_STREAM_ID = "response"
_TRANSCRIPTION_STREAM_ID = "transcription"
_TRANSCRIPTION_EVENT_PREFIX = "conversation.item.input_audio_transcription."
_SESSION_EVENT_SUFFIXES = ("session.created", "session.updated")


def parse_usage(usage: JsonObject) -> ReportedUsage:
    return ReportedUsage(_USAGE_PATHS.find_counts(usage))


class RealtimeProtocol(WebSocketProtocol):
    """`response.create` starts a turn. So may any audio, if the server detects the end of speech or transcribes it."""

    def __init__(self, model: str) -> None:
        super().__init__()
        self._server_settings: JsonObject = {"model": model, **_DEFAULT_SETTINGS}
        self._client_settings: JsonObject = {}  # they apply to the next event, before the server has confirmed them
        self._input = SessionInput(_PCM_CHARACTERS_PER_TOKEN)
        self._transcribed_tokens = 0.0

    def plan_turns(self, client_event: JsonObject) -> list[Turn]:
        event_type = client_event.get("type", "")
        if event_type.endswith("session.update"):
            self._client_settings |= _parse_settings(client_event.get("session"))
        settings = self._server_settings | self._client_settings
        is_g711 = settings.get("audio_format") in _G711_FORMATS
        self._input.characters_per_audio_token = _G711_CHARACTERS_PER_TOKEN if is_g711 else _PCM_CHARACTERS_PER_TOKEN
        self._input.add_content(client_event)
        if event_type == "conversation.item.create":
            self._input.messages += openai_responses.parse_request({"input": [client_event["item"]]}).messages
        elif event_type == "response.create":
            settings |= _parse_settings(client_event.get("response"))
            turn = self._build_response_turn(settings, math.ceil(self._input.max_tokens))
            turn.request_id = client_event.get("event_id")
            return [turn]
        elif event_type == "input_audio_buffer.append":
            return self._plan_audio_turns(settings)
        return []

    def find_turn(self, server_event: JsonObject) -> Turn | None:
        event_type = server_event.get("type", "")
        if event_type.startswith("response."):
            return self._find_response_turn(server_event)
        if event_type.startswith(_TRANSCRIPTION_EVENT_PREFIX):
            return self._find_transcription_turn(server_event)
        if event_type.endswith(_SESSION_EVENT_SUFFIXES):
            session = server_event["session"]
            self._server_settings |= _parse_settings(session)
            if event_type.endswith("created"):  # it may have been configured before this connection
                self._input.add_content([session.get("instructions"), session.get("tools")])
        elif event_type == "error":
            turn = self._find_waiting_turn(_RESPONSE_STREAM_ID)
            if turn and not turn.is_speculative and turn.request_id == server_event["error"].get("event_id"):
                turn.is_over = True
                return turn
        return None

    def _plan_audio_turns(self, settings: JsonObject) -> list[Turn]:
        turns = []
        turn_detection = settings["turn_detection"]
        is_conversation = settings.get("type") != "transcription" and settings["model"] != "unknown"
        if is_conversation and turn_detection is not None and turn_detection.get("create_response") is not False:
            build_turn = partial(self._build_response_turn, settings)
            turns += self._plan_speculative_turn(_RESPONSE_STREAM_ID, math.ceil(self._input.max_tokens), build_turn)
        if settings.get("transcription"):
            audio_tokens = math.ceil(self._input.audio_tokens - self._transcribed_tokens)
            build_turn = partial(_build_transcription_turn, settings)
            turns += self._plan_speculative_turn(_TRANSCRIPTION_STREAM_ID, audio_tokens, build_turn)
        return turns

    def _find_response_turn(self, event: JsonObject) -> Turn | None:
        response = event.get("response") or {}
        response_id = event.get("response_id") or response.get("id")
        turn = self._find_started_turn(_RESPONSE_STREAM_ID, response_id)
        if turn is None and event["type"] in ("response.created", "response.done"):
            settings = self._server_settings | self._client_settings
            turn = self._find_waiting_turn(_RESPONSE_STREAM_ID)
            turn = turn or self._build_response_turn(settings, math.ceil(self._input.max_tokens))
            turn.is_started = True
            turn.response_id = response_id or ""
            self._input.record_response_start()
        # A response outside the conversation has a null `conversation_id`, and leaves its size unchanged.
        if (total_tokens := get_count(response, "usage.total_tokens")) and response.get("conversation_id", True):
            self._input.record_response_end(total_tokens)
        return turn

    def _find_transcription_turn(self, event: JsonObject) -> Turn:
        item_id = event.get("item_id", "")
        turn = self._find_started_turn(_TRANSCRIPTION_STREAM_ID, item_id)
        if turn is None:
            audio_tokens = math.ceil(self._input.audio_tokens - self._transcribed_tokens)
            turn = self._find_waiting_turn(_TRANSCRIPTION_STREAM_ID)
            turn = turn or _build_transcription_turn(self._server_settings | self._client_settings, audio_tokens)
            turn.is_started = True
            turn.response_id = item_id
            self._transcribed_tokens = self._input.audio_tokens
        return turn

    def _build_response_turn(self, settings: JsonObject, input_tokens: int) -> Turn:
        model = str(settings["model"])
        is_first_generation = model == "gpt-realtime" or model.startswith(_FIRST_GENERATION_MODELS)
        model_maximum = _FIRST_GENERATION_OUTPUT_TOKENS if is_first_generation else _MAX_OUTPUT_TOKENS
        output_tokens = get_count(settings, "max_output_tokens") or model_maximum
        has_audio_output = "audio" in (settings["modalities"] or ("audio",))
        request = self._input.build_request(model, input_tokens, output_tokens, has_audio_output=has_audio_output)
        return Turn(endpoint=build_fixed_endpoint(request, RealtimeParser), stream_id=_RESPONSE_STREAM_ID)


def _build_transcription_turn(settings: JsonObject, audio_tokens: int) -> Turn:
    model = str((settings.get("transcription") or {}).get("model") or "unknown")
    max_seconds = audio_tokens / _AUDIO_TOKENS_PER_SECOND
    request = openai_transcription.build_request(model, Message("user", "[audio]"), max_seconds)
    request.is_stream = True
    endpoint = build_fixed_endpoint(request, openai_transcription.TranscriptionParser)
    return Turn(endpoint=endpoint, stream_id=_TRANSCRIPTION_STREAM_ID)


def _parse_settings(document: object) -> JsonObject:
    """Return the settings that the session or response `document` has. A null is kept, since it turns a feature off."""
    settings = {}
    for name, paths in _SETTING_PATHS.items():
        for path in paths:
            value: Any = document
            for field in path.split("."):
                if not (isinstance(value, dict) and field in value):
                    break
                value = value[field]
            else:
                if value is not None or name in ("turn_detection", "transcription"):
                    settings[name] = value
    return settings


class RealtimeParser(ResponseParser):
    """Parses the events of one response. `response.done` has its usage and its complete output."""

    def _parse_event(self, event: JsonObject) -> None:
        event_type = event.get("type", "")
        if event_type.endswith(("text.delta", "transcript.delta")):
            self._add_delta(event.get("output_index", 0), event.get("delta"))
        elif event_type == "response.done":
            self.is_stream_done = True
            self.parse_body(event["response"])

    def _parse_body(self, body: JsonObject) -> None:
        self._set_id_and_model(body.get("id"), None)
        self._set_error((body.get("status_details") or {}).get("error"))
        message = Message("assistant")
        for item in get_objects(body, "output"):
            if item.get("type") == "function_call":
                message.add_tool_call(item.get("call_id"), item.get("name"), item.get("arguments"))
            for part in get_objects(item, "content"):
                message.texts.append(part.get("text") or part.get("transcript") or "[audio]")
        self._messages = [message] if message.texts or message.tool_calls else []
        if isinstance(usage := body.get("usage"), dict):
            self.response.usage = parse_usage(usage).counts
            self.response.has_final_usage = True
