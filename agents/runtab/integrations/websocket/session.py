"""One WebSocket connection to a model. Each response on it is an attempt, held before the frame that starts it."""

import threading
from collections import deque
from contextvars import copy_context
from typing import NamedTuple

from runtab.core.providers.json_utils import JsonObject, parse_json
from runtab.core.providers.provider_detection import detect_provider_id
from runtab.core.providers.websocket_protocol import Turn, WebSocketProtocol
from runtab.errors import BudgetExceeded
from runtab.integrations.attempt import Attempt
from runtab.integrations.http.request import set_json_fields
from runtab.integrations.request_channel import RequestChannel, SideResponse
from runtab.integrations.streaming import OpenStreams
from runtab.internal_errors import suppress_internal_errors

type Message = str | bytes


class _PlannedTurn(NamedTuple):
    turn: Turn
    attempt: Attempt


class _Rejection(NamedTuple):
    """An error that the caller receives in place of `message`."""

    message: bytes
    error: BudgetExceeded


class _FrameChannel(RequestChannel):
    """A frame can be rewritten, but has no credentials for a side request."""

    def __init__(self, url: str, is_request_body: bool) -> None:
        self._url = url
        self._is_request_body = is_request_body

    @property
    def url(self) -> str:
        return self._url

    @property
    def can_sign(self) -> bool:
        return False

    @property
    def can_rewrite_body(self) -> bool:
        return self._is_request_body

    def post_json(self, path: str, document: JsonObject) -> SideResponse:
        raise NotImplementedError

    async def post_json_async(self, path: str, document: JsonObject) -> SideResponse:
        raise NotImplementedError


class Session:
    """Call `admit_message` before each send, `observe_message` as each message arrives, and `close` at the end.

    Messages are observed on arrival rather than when the caller reads them, so that a response is settled even if the
    caller stops reading, or sends its next request first.
    """

    def __init__(self, protocol: WebSocketProtocol, url: str, connection: object, open_streams: OpenStreams) -> None:
        self._protocol = protocol
        self._url = url
        self._attempts: dict[Turn, Attempt] = {}
        self._rejections: deque[_Rejection] = deque()
        self._sender_context = copy_context()  # a response that the server starts belongs to the last sender's run
        self._lock = threading.RLock()  # a synchronous connection receives on a thread of its own
        self._is_closed = False
        self._open_streams = open_streams
        open_streams.add_observer(self, connection)

    def admit_message(self, message: Message) -> Message:
        """Wait for the holds of the responses that `message` may start. Return the message to send in its place."""
        for planned in self._plan_turns(message):
            planned.attempt.begin()
            message = self._open_turn(planned, message)
        return message

    async def admit_message_async(self, message: Message) -> Message:
        for planned in self._plan_turns(message):
            await planned.attempt.begin_async()
            message = self._open_turn(planned, message)
        return message

    def observe_message(self, message: bytes) -> None:
        if not isinstance(event := parse_json(message), dict):
            return
        with self._lock:
            turn = self._protocol.find_turn(event)
            if turn is None:
                return
            attempt = self._attempts.get(turn) or self._sender_context.run(self._open_turn_without_hold, turn)
            attempt.parse_event(event)
            error = attempt.check_response and attempt.check_response(attempt.parser.response)
            if not (turn.is_over or attempt.parser.is_stream_done):
                return
            self._remove_turn(turn)
            if error:
                self._rejections.append(_Rejection(message, error))
            if turn.is_speculative and not turn.is_started:
                attempt.end_unused()
            else:
                attempt.end(error, is_billable=turn.is_started)

    def check_received_message(self, message: Message) -> None:
        """Raise BudgetExceeded if `message` ends a response that the caller must not take as complete."""
        if self._rejections and self._rejections[0].message == _encode_message(message):
            raise self._rejections.popleft().error

    def close(self) -> None:
        self._open_streams.end_once(self, self.end_abandoned)

    def end_abandoned(self) -> None:
        """End every open turn. Called by `OpenStreams`, at most once."""
        with self._lock:
            self._is_closed = True
            for turn in list(self._attempts):
                attempt = self._remove_turn(turn)
                if turn.is_speculative and not turn.is_started:
                    attempt.end_unused()
                else:
                    attempt.end_abandoned()

    def _plan_turns(self, message: Message) -> list[_PlannedTurn]:
        planned_turns = []
        with suppress_internal_errors, self._lock:
            if self._is_closed:  # the library raises its own error
                return []
            self._sender_context = copy_context()
            event = parse_json(message)
            event = event if isinstance(event, dict) else {}
            for turn in self._protocol.plan_turns(event):
                if turn.replaces:
                    self._remove_turn(turn.replaces).end_unused()
                    turn.replaces = None
                attempt = self._create_attempt(turn, is_request_body=turn.body is event)
                if not attempt.is_covered_by_block:
                    planned_turns.append(_PlannedTurn(turn, attempt))
        return planned_turns

    def _open_turn(self, planned: _PlannedTurn, message: Message) -> Message:
        """Register an admitted turn. Return `message` with any fields that its admission has set."""
        turn, attempt = planned
        with self._lock:
            if self._is_closed:  # during the admission
                attempt.end_unused()
                return message
            if turn.is_over:  # nothing that follows can be read
                turn.is_started = True
                attempt.parser.parse_headers({})
                attempt.end()
                return message
            self._add_turn(turn, attempt)
        if not attempt.body_overrides:
            return message
        rewritten = set_json_fields(_encode_message(message), turn.body, attempt.body_overrides)
        return rewritten.decode() if isinstance(message, str) else rewritten

    def _open_turn_without_hold(self, turn: Turn) -> Attempt:
        attempt = self._create_attempt(turn, is_request_body=False)
        if not attempt.is_covered_by_block:
            attempt.begin_without_hold()
        self._add_turn(turn, attempt)
        return attempt

    def _create_attempt(self, turn: Turn, *, is_request_body: bool) -> Attempt:
        provider = detect_provider_id(self._url, turn.endpoint.provider)
        return Attempt(turn.endpoint, turn.body, provider, _FrameChannel(self._url, is_request_body))

    def _add_turn(self, turn: Turn, attempt: Attempt) -> None:
        self._attempts[turn] = attempt
        self._protocol.turns.append(turn)

    def _remove_turn(self, turn: Turn) -> Attempt:
        self._protocol.turns.remove(turn)
        return self._attempts.pop(turn)


def _encode_message(message: Message) -> bytes:
    return message.encode(errors="replace") if isinstance(message, str) else message
