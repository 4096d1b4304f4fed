"""Recognizes a connection to a model, and its protocol, from the URL and headers of a WebSocket handshake."""

from urllib.parse import parse_qs, urlsplit

from runtab.core.providers import unreadable
from runtab.core.providers.endpoints import UNREADABLE_FORMAT, Endpoint
from runtab.core.providers.gemini_live import GeminiLiveProtocol
from runtab.core.providers.json_utils import JsonObject
from runtab.core.providers.openai_realtime import RealtimeProtocol
from runtab.core.providers.openai_responses_websocket import ResponsesProtocol
from runtab.core.providers.websocket_protocol import Turn, WebSocketProtocol


class _UnreadableProtocol(WebSocketProtocol):
    """Makes a whole connection one unpriced step, when its first message is sent."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._turn: Turn | None = None

    def plan_turns(self, client_event: JsonObject) -> list[Turn]:
        if self._turn and self._turn.is_started:
            return []
        self._turn = Turn(endpoint=self._endpoint, is_over=True)
        return [self._turn]

    def find_turn(self, server_event: JsonObject) -> Turn | None:
        return None


def create_protocol(url: str, user_agent: str) -> WebSocketProtocol | None:
    """Return the protocol for a new connection to `url`, or None if it does not lead to a model."""
    parts = urlsplit(url)
    path = parts.path.rstrip("/")
    query = parse_qs(parts.query)
    provider = unreadable.find_default_provider(parts.hostname or "", user_agent)
    if path.endswith("/responses"):
        return ResponsesProtocol()
    if path.endswith("/realtime") and (provider or not query.keys().isdisjoint(("model", "deployment", "intent"))):
        return RealtimeProtocol(query.get("model", query.get("deployment", ["unknown"]))[0])
    if path.endswith(("BidiGenerateContent", "BidiGenerateContentConstrained")):
        return GeminiLiveProtocol()
    if provider is None:
        return None
    return _UnreadableProtocol(Endpoint(UNREADABLE_FORMAT, provider, unreadable.build_endpoint_name("WebSocket", path)))
