"""Reads a response body on its way to the caller, and ends the attempt exactly once, however the reading stops."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Protocol

from runtab.core.providers.json_utils import JsonObject
from runtab.core.providers.response import ModelResponse, ResponseParser
from runtab.core.providers.stream_decoders import StreamDecoder, create_stream_decoder
from runtab.errors import BudgetExceeded
from runtab.integrations.http.content_encoding import Decompress, create_decompressor
from runtab.integrations.streaming import OpenStreams
from runtab.internal_errors import suppress_internal_errors

MAX_DEFERRED_CHUNKS = 64

type EventFilter = Callable[[JsonObject], bool]  # True for an event with `usage` that the caller must not receive


class ObservedAttempt(Protocol):
    """What an observer requires of `attempt.Attempt`, which documents these members."""

    is_stream: bool
    is_being_read: bool
    parser: ResponseParser
    check_response: Callable[[ModelResponse], BudgetExceeded | None] | None

    def register_read(self) -> None: ...

    def parse_body(self, body: bytes) -> None: ...

    def parse_event(self, event: JsonObject) -> None: ...

    def end(self, error: BaseException | None = None) -> None: ...

    def end_abandoned(self) -> None: ...

    def end_with_http_error(self, status_code: int, body: bytes) -> None: ...


class ResponseObserver:
    """Call `feed` with each chunk, then `finish`, `fail` or `close`. `wrap_iterator` does that for an iterator.

    Many callers stop at a stream's last output event and leave it open. The call must be settled by then, so that
    event is withheld until the usage event after it has arrived. The attempt is abandoned when `owner` is finalized.

    Events that only add output are delivered at once, and parsed in batches, which is several times faster.
    """

    def __init__(
        self,
        owner: object,
        attempt: ObservedAttempt,
        status: int,
        content_type: str,
        open_streams: OpenStreams,
        is_hidden: EventFilter | None = None,
        decoder: StreamDecoder | None = None,
    ) -> None:
        self.attempt = attempt
        self.has_started = False
        self._status = status
        self._is_success = status < 300
        self._content_type = content_type
        self._is_hidden = is_hidden
        self._decompress: Decompress | None = None
        self._decoder = decoder  # if None, set by the first chunk, if the body is a stream of events
        self._body_chunks: list[bytes] = []  # of a body that is not a stream of events
        self._deferred_chunks: list[bytes] = []  # of whole events, which have been delivered but not parsed
        self._urgent_event_pattern: re.Pattern[bytes] | None = None  # set while chunks without a match can be deferred
        self._withheld_bytes = b""  # delivered when the response continues, ends or fails
        self._rejection: BudgetExceeded | None = None
        self._open_streams = open_streams
        open_streams.add_observer(self, owner)

    @property
    def edits_body(self) -> bool:
        """Whether the caller may receive fewer bytes than the server sent, provided that they are fed decoded."""
        return self._is_success and bool(self._is_hidden or self.attempt.check_response)

    def set_content_encoding(self, content_encoding: str) -> None:
        """Declare that the chunks are still in `content_encoding`. The caller then receives all of them."""
        with suppress_internal_errors:
            self._decompress = create_decompressor(content_encoding)

    def feed(self, chunk: bytes) -> bytes:
        """Observe `chunk`, and return the bytes for the caller. Raises what `attempt.check_response` returns."""
        if (pattern := self._urgent_event_pattern) and chunk.endswith(b"}\n\n") and not pattern.search(chunk):
            self.attempt.register_read()
            self._deferred_chunks.append(chunk)
            if len(self._deferred_chunks) >= MAX_DEFERRED_CHUNKS:
                self._observe_deferred_chunks()
            return chunk
        try:
            content = chunk if self._decompress is None else self._decompress(chunk)
            output = self._observe_events(self._decoder, content) if self._decoder else self._observe_chunk(content)
            if self._decompress is not None:
                self._withheld_bytes = b""
                output = b"" if self._rejection else chunk
        except Exception as error:
            suppress_internal_errors.log(error)
            return chunk
        if self._rejection and not output and self.attempt.parser.is_stream_done:
            raise self._rejection
        return output

    def finish(self) -> bytes:
        """End the attempt at the end of the body, and return the remaining bytes for the caller. Raises as `feed`."""
        try:
            self._observe_remainder()
        except Exception as error:
            suppress_internal_errors.log_or_raise(error)
        self._open_streams.end_once(self, self._end_completed)
        if self._rejection:
            raise self._rejection
        return self._take_withheld_bytes()

    def fail(self, error: BaseException) -> bytes:
        """End the attempt with the `error` of a read. Return the bytes that the caller should receive before it."""
        if isinstance(error, GeneratorExit) or not self._is_success:
            self._open_streams.end_once(self, self.end_abandoned)
        else:
            self._open_streams.end_once(self, partial(self._end_failed, error))
        return self._take_withheld_bytes() if isinstance(error, Exception) and not self._rejection else b""

    def close(self) -> None:
        """End the attempt as abandoned.

        A response also closes itself during a read that ends or fails. That read knows the outcome, and reports it.
        """
        if not self.attempt.is_being_read:
            self._open_streams.end_once(self, self.end_abandoned)

    def end_abandoned(self) -> None:
        """Called by `OpenStreams`, at most once."""
        self._observe_deferred_chunks()
        if not self._is_success or self._rejection:
            self._end_completed()
            return
        if self._body_chunks:  # the caller may have read all of it, without reading on to the end of the stream
            with suppress_internal_errors:
                self._parse_body()
        self.attempt.end_abandoned()

    def wrap_iterator(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Yield the bytes for the caller, and end the attempt when `chunks` is exhausted, raises or is closed."""
        try:
            self.has_started = True
            self.attempt.is_being_read = True
            for chunk in chunks:
                self.attempt.is_being_read = False
                if output := self.feed(chunk):
                    yield output
                self.attempt.is_being_read = True
        except BaseException as error:
            if output := self.fail(error):
                yield output
            raise
        if output := self.finish():
            yield output

    async def wrap_async_iterator(self, chunks: AsyncGenerator[bytes]) -> AsyncIterator[bytes]:
        try:
            self.has_started = True
            self.attempt.is_being_read = True
            async for chunk in chunks:
                self.attempt.is_being_read = False
                if output := self.feed(chunk):
                    yield output
                self.attempt.is_being_read = True
        except BaseException as error:
            output = self.fail(error)
            with suppress(RuntimeError):  # an event loop that shuts down closes all generators at once
                await chunks.aclose()
            if output:
                yield output
            raise
        if output := self.finish():
            yield output

    def _observe_chunk(self, chunk: bytes) -> bytes:
        """Observe a chunk of a body that is not yet known to be a stream of events."""
        if not self._body_chunks and self._starts_event_stream(chunk):
            self._decoder = create_stream_decoder(self._content_type)
            return self._observe_events(self._decoder, chunk)
        if chunk:
            self._body_chunks.append(chunk)
        if self._is_success and self.attempt.check_response:  # no part of a body that may be rejected is delivered
            return b""
        return chunk

    def _starts_event_stream(self, chunk: bytes) -> bool:
        """A server may answer a stream request with one JSON value, and may label either kind of body wrongly."""
        is_expected = self.attempt.is_stream or "event-stream" in self._content_type
        return self._is_success and is_expected and bool(chunk) and not chunk.lstrip().startswith((b"{", b"["))

    def _observe_events(self, decoder: StreamDecoder, chunk: bytes) -> bytes:
        self._observe_deferred_chunks()
        self._urgent_event_pattern = None
        visible_frames = [frame for frame in decoder.split_frames(chunk) if self._observe_frame(decoder, frame)]
        output = b"".join(visible_frames) if self._is_hidden or self.attempt.check_response else chunk
        parser = self.attempt.parser
        if parser.is_stream_done:
            self._open_streams.end_once(self, self._end_completed)
        elif parser.is_awaiting_usage and not self._rejection:
            self._withheld_bytes += output
            return b""
        elif parser.delta_count and not (decoder.has_partial_frame or self._decompress or self.attempt.check_response):
            self._urgent_event_pattern = parser.urgent_event_pattern  # not before the first token has been timed
        return self._take_withheld_bytes() + output if self._withheld_bytes else output

    def _observe_deferred_chunks(self) -> None:
        if (chunks := self._deferred_chunks) and (decoder := self._decoder):
            self._deferred_chunks = []
            for chunk in chunks:
                for frame in decoder.split_frames(chunk):
                    self._observe_frame(decoder, frame)

    def _observe_frame(self, decoder: StreamDecoder, frame: bytes) -> bool:
        """Pass the event in `frame` to the attempt. Return whether the caller should receive the frame."""
        try:
            if isinstance(event := decoder.decode_event(frame), dict):
                self.attempt.parse_event(event)
                if self.attempt.check_response:
                    self._check_response()
                if self._is_hidden and event.get("usage") and self._is_hidden(event):
                    return False
            else:
                self.attempt.parser.parse_non_json_frame(frame)
        except Exception as error:
            suppress_internal_errors.log(error)
        return self._rejection is None

    def _observe_remainder(self) -> None:
        if self._decoder is not None:
            self._observe_deferred_chunks()
            frame = self._decoder.get_final_frame()
            if frame and self._observe_frame(self._decoder, frame) and self.edits_body:
                self._withheld_bytes += frame
        elif self._is_success and self._body_chunks:
            if self.attempt.check_response:
                self._withheld_bytes = b"".join(self._body_chunks)
            self._parse_body()
            self._check_response()

    def _parse_body(self) -> None:
        body = b"".join(self._body_chunks)
        self._body_chunks = []
        self.attempt.parse_body(body)

    def _check_response(self) -> None:
        if self._rejection is None and self.attempt.check_response:
            self._rejection = self.attempt.check_response(self.attempt.parser.response)

    def _take_withheld_bytes(self) -> bytes:
        output = self._withheld_bytes
        self._withheld_bytes = b""
        return b"" if self._decompress else output

    def _end_failed(self, error: BaseException) -> None:
        self._observe_deferred_chunks()  # only inside `end_once`, which may end the attempt in another thread
        self.attempt.end(self._rejection or error)

    def _end_completed(self) -> None:
        if self._is_success:
            self.attempt.end(self._rejection)
        else:
            self.attempt.end_with_http_error(self._status, b"".join(self._body_chunks))
