"""OpenAI's Responses API over a WebSocket. Requests and events are as over HTTP, multiplexed by `stream_id`."""

from runtab.core.providers import openai_responses
from runtab.core.providers.endpoints import Endpoint, WireFormat
from runtab.core.providers.json_utils import JsonObject
from runtab.core.providers.websocket_protocol import Turn, WebSocketProtocol

_ENDPOINT = Endpoint(WireFormat(openai_responses.parse_request, openai_responses.ResponsesParser), is_stream=True)
_UNUSED_STEERING_EVENT_TYPES = ("response.steer.failed", "response.steer.pending")


class ResponsesProtocol(WebSocketProtocol):
    """`response.create` starts a turn. `response.steer` may start one, with the settings of the steered response."""

    def plan_turns(self, client_event: JsonObject) -> list[Turn]:
        event_type = client_event.get("type")
        if event_type == "response.create":
            return [Turn(endpoint=_ENDPOINT, body=client_event, stream_id=_get_stream_id(client_event))]
        if event_type == "response.steer":
            for turn in self.turns:
                if turn.response_id == client_event.get("previous_response_id"):
                    waiting_turn = self._find_waiting_turn(turn.stream_id)
                    if not (waiting_turn and waiting_turn.is_speculative):
                        body = turn.body | client_event
                        return [Turn(endpoint=_ENDPOINT, body=body, stream_id=turn.stream_id, is_speculative=True)]
        return []

    def find_turn(self, server_event: JsonObject) -> Turn | None:
        event_type = server_event.get("type", "")
        stream_id = _get_stream_id(server_event)
        if event_type == "response.created":
            response = server_event["response"]
            turn = self._find_waiting_turn(stream_id)
            turn = turn or Turn(endpoint=_ENDPOINT, body={"model": response.get("model")}, stream_id=stream_id)
            turn.is_started = True
            turn.response_id = response.get("id", "")
            return turn
        if event_type in _UNUSED_STEERING_EVENT_TYPES:
            return _finish_turn(
                next((turn for turn in self.turns if turn.is_speculative and not turn.is_started), None)
            )
        if event_type.startswith("response.steer.") or "buffer" in event_type:
            return None
        active_turn = self._find_started_turn(stream_id) or self._find_waiting_turn(stream_id)
        if event_type != "error":
            if active_turn:
                active_turn.is_started = True
            return active_turn
        is_buffer_error = "buffer" in str((server_event.get("error") or {}).get("code"))
        return None if is_buffer_error else _finish_turn(active_turn)


def _get_stream_id(event: JsonObject) -> str:
    return str(event.get("stream_id") or "")


def _finish_turn(turn: Turn | None) -> Turn | None:
    if turn:
        turn.is_over = True
    return turn
