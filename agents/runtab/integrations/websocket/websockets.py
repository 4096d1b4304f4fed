"""The integration of websockets, which openai, OpenAI Agents, google-genai and Pydantic AI connect with."""

from typing import Any

from runtab.core.providers.websocket_endpoints import create_protocol
from runtab.integrations.base import Integration
from runtab.integrations.patching import Args, Kwargs, Method, wrap_on_import
from runtab.integrations.streaming import OpenStreams
from runtab.integrations.websocket.session import Session
from runtab.internal_errors import suppress_internal_errors

_DATA_OPCODES = (0, 1, 2)  # continuation, text and binary


class WebsocketsIntegration(Integration):
    """Patches the client connections only. One that does not lead to a model has None as its `_runtab_session`."""

    name = "websockets"

    def __init__(self) -> None:
        super().__init__()
        self._open_streams = OpenStreams()

    def install(self) -> None:
        for method_name, wrapper in (
            ("send", self._send),
            ("recv", self._receive),
            ("process_event", self._process_event),
            ("close_socket", self._close),
        ):
            wrap_on_import("websockets.sync.client", f"ClientConnection.{method_name}", wrapper)
        for method_name, wrapper in (
            ("send", self._send_async),
            ("recv", self._receive_async),
            ("process_event", self._process_event),
            ("connection_lost", self._close),
        ):
            wrap_on_import("websockets.asyncio.client", f"ClientConnection.{method_name}", wrapper)

    def reset_after_fork(self) -> None:
        self._open_streams.reset_after_fork()

    def _send(self, method: Method, connection: Any, args: Args, kwargs: Kwargs) -> Any:
        session = self._get_session(connection)
        if session is None or not isinstance(message := _get_message(args, kwargs), str | bytes):
            return method(*args, **kwargs)
        return method(session.admit_message(message), *args[1:], **_omit_message(kwargs))

    def _send_async(self, method: Method, connection: Any, args: Args, kwargs: Kwargs) -> Any:
        session = self._get_session(connection)
        if session is None or not isinstance(message := _get_message(args, kwargs), str | bytes):
            return method(*args, **kwargs)

        async def admit_and_send() -> Any:
            return await method(await session.admit_message_async(message), *args[1:], **_omit_message(kwargs))

        return admit_and_send()

    def _receive(self, method: Method, connection: Any, args: Args, kwargs: Kwargs) -> Any:
        message = method(*args, **kwargs)
        if session := self._get_session(connection):
            session.check_received_message(message)
        return message

    def _receive_async(self, method: Method, connection: Any, args: Args, kwargs: Kwargs) -> Any:
        session = self._get_session(connection)
        if session is None:
            return method(*args, **kwargs)

        async def receive_and_check() -> Any:
            message = await method(*args, **kwargs)
            session.check_received_message(message)
            return message

        return receive_and_check()

    def _process_event(self, method: Method, connection: Any, args: Args, kwargs: Kwargs) -> Any:
        """Observe each complete message. The first event of a connection is the handshake's response, not a frame."""
        frame = args[0]
        if getattr(frame, "opcode", None) in _DATA_OPCODES and (session := self._get_session(connection)):
            with suppress_internal_errors:
                fragments = connection._runtab_fragments
                fragments.append(bytes(frame.data))
                if frame.fin:
                    connection._runtab_fragments = []
                    session.observe_message(b"".join(fragments))
        return method(*args, **kwargs)

    def _close(self, method: Method, connection: Any, args: Args, kwargs: Kwargs) -> Any:
        if session := getattr(connection, "_runtab_session", None):
            with suppress_internal_errors:
                session.close()
        return method(*args, **kwargs)

    def _get_session(self, connection: Any) -> Session | None:
        attributes = vars(connection)
        if "_runtab_session" not in attributes and self.is_enabled and connection.request is not None:
            attributes.setdefault("_runtab_fragments", [])
            # The sending and the receiving thread may both get here, and must share one session.
            attributes.setdefault("_runtab_session", self._create_session(connection))
        session: Session | None = attributes.get("_runtab_session")
        return session

    def _create_session(self, connection: Any) -> Session | None:
        with suppress_internal_errors:
            request = connection.request
            scheme = "https" if connection.protocol.uri.secure else "http"
            url = f"{scheme}://{request.headers.get_all('Host')[0]}{request.path}"
            if protocol := create_protocol(url, " ".join(request.headers.get_all("User-Agent"))):
                return Session(protocol, url, connection, self._open_streams)
        return None


def _get_message(args: Args, kwargs: Kwargs) -> object:
    message = args[0] if args else kwargs.get("message")
    return bytes(message) if isinstance(message, bytearray | memoryview) else message


def _omit_message(kwargs: Kwargs) -> Kwargs:
    return {name: value for name, value in kwargs.items() if name != "message"}
