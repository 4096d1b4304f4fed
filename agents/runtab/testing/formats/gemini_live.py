"""Gemini's Live API, with 16 kHz PCM audio. A chunk of silence after speech ends a turn."""

import math
from base64 import b64encode, urlsafe_b64decode
from collections.abc import Callable, Iterator

from runtab.testing.script import JsonObject, Message, Request, ScriptedExchange, extract_text

_AUDIO_BYTES_PER_TOKEN = 1_000


class LiveSession:
    def __init__(self, run_script: Callable[[Request], ScriptedExchange]) -> None:
        self._run_script = run_script
        self._setup: JsonObject = {}
        self._messages: list[Message] = []
        self._audio_bytes = 0  # in the conversation, all of which each response reads
        self._is_speaking = False

    def generate_opening_events(self) -> Iterator[JsonObject]:
        yield from ()

    def handle_event(self, event: JsonObject) -> Iterator[JsonObject]:
        if "setup" in event:
            self._setup = event["setup"]
            yield {"setupComplete": {}}
        elif content := event.get("client_content") or event.get("clientContent"):
            self._messages += [Message("user", extract_text(turn["parts"])) for turn in content.get("turns", ())]
            if content.get("turnComplete") or content.get("turn_complete"):
                yield from self._generate_response()
        elif realtime_input := event.get("realtime_input") or event.get("realtimeInput"):
            audio = urlsafe_b64decode(realtime_input.get("audio", {}).get("data", ""))
            if "text" in realtime_input:
                self._messages.append(Message("user", realtime_input["text"]))
            if any(audio):
                self._audio_bytes += len(audio)
                self._is_speaking = True
            elif self._is_speaking or "text" in realtime_input:
                self._is_speaking = False
                yield from self._generate_response()

    def _generate_response(self) -> Iterator[JsonObject]:
        config = self._setup.get("generationConfig", {})
        is_audio = config.get("responseModalities") != ["TEXT"]
        audio_tokens = math.ceil(self._audio_bytes / _AUDIO_BYTES_PER_TOKEN)
        request = Request(
            api="live",
            provider="google",
            model=self._setup["model"].rpartition("/")[2],
            messages=list(self._messages),
            body=self._setup,
            max_output_tokens=config.get("maxOutputTokens"),
            input_media_tokens={"audio": audio_tokens},
            output_modality="audio" if is_audio else "",
        )
        exchange = self._run_script(request)
        self._messages.append(Message("assistant", exchange.text))
        for chunk in exchange.text_chunks:
            content: JsonObject = {"modelTurn": {"parts": [{"text": chunk}]}}
            if is_audio:
                audio_part = {"inlineData": {"mimeType": "audio/pcm", "data": b64encode(bytes(48)).decode()}}
                content = {"modelTurn": {"parts": [audio_part]}, "outputTranscription": {"text": chunk}}
            yield {"serverContent": content}
        usage = {
            "promptTokenCount": exchange.input_tokens,
            "responseTokenCount": exchange.output_tokens,
            "totalTokenCount": exchange.input_tokens + exchange.output_tokens,
            "promptTokensDetails": [{"modality": "AUDIO", "tokenCount": audio_tokens}],
            "responseTokensDetails": [
                {"modality": "AUDIO" if is_audio else "TEXT", "tokenCount": exchange.output_tokens}
            ],
        }
        yield {"serverContent": {"turnComplete": True}, "usageMetadata": usage}
