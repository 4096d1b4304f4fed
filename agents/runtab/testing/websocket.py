"""Serves a WebSocket connection of the fake provider, with the websockets package that its clients also need."""

import json
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from runtab.testing.formats.gemini_live import LiveSession
from runtab.testing.formats.openai_realtime import RealtimeSession
from runtab.testing.formats.openai_responses_websocket import ResponsesSession
from runtab.testing.script import JsonObject, Request, ScriptedExchange

_RECEIVE_BYTES = 65_536


class Session(Protocol):
    """The state of one connection."""

    def generate_opening_events(self) -> Iterator[JsonObject]: ...

    def handle_event(self, event: JsonObject) -> Iterator[JsonObject]:
        """Yield the server's events in reply to the client's `event`."""


def create_session(target: str, run_script: Callable[[Request], ScriptedExchange]) -> Session | None:
    """Return the session for the request `target`, which is a path and a query, or None if it is not served."""
    path = target.partition("?")[0]
    if path.endswith("/responses"):
        return ResponsesSession(path, run_script)
    if path.endswith("/realtime"):
        return RealtimeSession(target, run_script)
    return LiveSession(run_script) if path.endswith("BidiGenerateContent") else None


def serve_session(connection: socket.socket, handshake: bytes, session: Session) -> None:
    """Accept the HTTP request `handshake`, and exchange events until `connection` is closed."""
    from websockets.frames import DATA_OPCODES, Frame
    from websockets.server import ServerProtocol

    protocol = ServerProtocol(max_size=None)

    def send_events(events: Iterable[JsonObject]) -> None:
        connection.sendall(b"".join(protocol.data_to_send()))
        for event in events:
            protocol.send_text(json.dumps(event).encode())
            connection.sendall(b"".join(protocol.data_to_send()))

    protocol.receive_data(handshake)
    [request] = protocol.events_received()
    assert not isinstance(request, Frame)
    protocol.send_response(protocol.accept(request))  # type: ignore[arg-type]
    send_events(session.generate_opening_events())
    message = b""
    while not protocol.close_expected() and (data := connection.recv(_RECEIVE_BYTES)):
        protocol.receive_data(data)
        for frame in protocol.events_received():
            if isinstance(frame, Frame) and frame.opcode in DATA_OPCODES:
                message += frame.data
                if frame.fin:
                    events = list(session.handle_event(json.loads(message)))  # billed even if the client has closed
                    send_events([] if protocol.close_expected() else events)
                    message = b""
        send_events([])
