"""One model call over HTTP, from admission to the headers of its response."""

from time import monotonic
from typing import TYPE_CHECKING, Any

from runtab.core.providers.json_utils import JsonObject
from runtab.integrations.attempt import Attempt
from runtab.integrations.http.channel import Channel
from runtab.integrations.http.observer import ResponseObserver
from runtab.integrations.http.request import HttpRequest, set_json_fields
from runtab.integrations.http.sender import AsyncSender, BaseSender, HttpResponse, Sender
from runtab.integrations.http.usage_option import UsageOption
from runtab.integrations.streaming import OpenStreams
from runtab.internal_errors import suppress_internal_errors

if TYPE_CHECKING:
    from runtab.integrations.http.replay import CheckpointedRequest

MAX_SIGNATURE_AGE_S = 60  # AWS rejects a signature after 5 minutes, and admission can wait longer


class Exchange:
    """Admits `attempt`, sends its request, and hands the response to an observer, which ends the attempt."""

    def __init__(
        self,
        attempt: Attempt,
        channel: Channel,
        document: JsonObject,
        usage_option: UsageOption | None,
        open_streams: OpenStreams,
    ) -> None:
        self._attempt = attempt
        self._channel = channel
        self._document = document
        self._usage_option = usage_option
        self._open_streams = open_streams
        self._created_at = monotonic()
        if channel.request.headers.get("x-stainless-raw-response") == "stream":  # sent by `with_streaming_response`
            attempt.reserve_as_stream()

    def run(self, sender: Sender, checkpointed: CheckpointedRequest | None) -> Any:
        """Return the library's response. Raise BudgetExceeded if the request may not be sent."""
        if checkpointed:
            checkpointed.bind_attempt(self._attempt)
        self._attempt.begin()
        try:
            response = self._channel.send(self._build_replacement())
            if self._usage_option and self._usage_option.withdraw_if_rejected(response.status):
                sender.read_response_body(response)
                response = self._channel.send(self._build_replacement())
        except BaseException as error:
            self._attempt.end_without_response(error)
            raise
        return self._observe_response(sender, response, checkpointed)

    async def run_async(self, sender: AsyncSender, checkpointed: CheckpointedRequest | None) -> Any:
        if checkpointed:
            checkpointed.bind_attempt(self._attempt)
        await self._attempt.begin_async()
        try:
            response = await self._channel.send_async(self._build_replacement())
            if self._usage_option and self._usage_option.withdraw_if_rejected(response.status):
                await sender.read_response_body(response)
                response = await self._channel.send_async(self._build_replacement())
        except BaseException as error:
            self._attempt.end_without_response(error)
            raise
        return self._observe_response(sender, response, checkpointed)

    def _build_replacement(self) -> HttpRequest | None:
        """Return the request to send in place of the caller's, or None to send that unchanged."""
        request = self._channel.request
        fields = self._attempt.body_overrides | (self._usage_option.body_fields if self._usage_option else {})
        if fields:
            return request.replace_body(set_json_fields(request.body, self._document, fields))
        if self._channel.signer and monotonic() - self._created_at > MAX_SIGNATURE_AGE_S:
            return request.replace_body(request.body)
        return None

    def _observe_response(
        self, sender: BaseSender, response: HttpResponse, checkpointed: CheckpointedRequest | None
    ) -> Any:
        # The attempt outlives this exchange, and a sender can refer to the response, whose finalization ends it.
        self._attempt.channel = None
        with suppress_internal_errors:
            if 300 <= response.status < 400:
                self._attempt.end_with_redirect(response.status)
                return response.native
            if response.status < 300:
                self._attempt.parser.parse_headers(response.headers)
                if self._attempt.parser.is_stream_done and not checkpointed:  # its body has no usage
                    self._attempt.end()
                    return response.native
            self._attempt.register_unread_response()
            status = response.status
            content_type = response.headers.get("content-type", "")
            is_hidden = self._usage_option.record_status(status) if self._usage_option else None
            observer_class = checkpointed.get_observer_class(response) if checkpointed else ResponseObserver
            return sender.attach_observer(
                response,
                lambda owner: observer_class(owner, self._attempt, status, content_type, self._open_streams, is_hidden),
            )
        self._attempt.end()
        return response.native
