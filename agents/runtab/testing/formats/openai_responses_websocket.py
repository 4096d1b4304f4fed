"""OpenAI's Responses API over a WebSocket."""

from collections.abc import Callable, Iterator
from http import HTTPStatus

from runtab.testing.formats import openai_responses
from runtab.testing.script import JsonObject, Request, ScriptedExchange


class ResponsesSession:
    def __init__(self, path: str, run_script: Callable[[Request], ScriptedExchange]) -> None:
        self._path = path
        self._run_script = run_script

    def generate_opening_events(self) -> Iterator[JsonObject]:
        yield from ()

    def handle_event(self, event: JsonObject) -> Iterator[JsonObject]:
        if event["type"] != "response.create":
            return
        exchange = self._run_script(openai_responses.parse_request(self._path, event))
        reply = exchange.reply
        stream_fields = {"stream_id": event["stream_id"]} if event.get("stream_id") else {}
        if reply.status != HTTPStatus.OK:
            error = {"type": "stand_in_error", "message": reply.text}
            yield {"type": "error", "status": reply.status, "error": error, **stream_fields}
            return
        server_events = list(openai_responses.generate_events(exchange))[: reply.reset_after]
        for number, server_event in enumerate(server_events):
            yield {**server_event, "sequence_number": number, **stream_fields}
