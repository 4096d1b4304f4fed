"""Stores and replays the responses of model calls, in a run that has a checkpoint."""

import re
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from runtab.checkpoints.checkpoint import Checkpoint, CheckpointCall, get_active_checkpoint
from runtab.checkpoints.prefix_hasher import PrefixHasher
from runtab.core.providers.json_utils import JsonObject, dump_json
from runtab.core.providers.stream_decoders import StreamDecoder
from runtab.integrations.attempt import Attempt
from runtab.integrations.http.observer import ResponseObserver
from runtab.integrations.http.request import HttpRequest
from runtab.integrations.http.sender import BaseSender, HttpResponse
from runtab.internal_errors import suppress_internal_errors
from runtab.tracing.model_call import ModelCall
from runtab.tracing.step import Step, get_parent_step

# The request headers that change a response. Credentials, dates and trace ids differ between attempts.
_SIGNIFICANT_HEADER_PATTERN = re.compile(r"accept$|anthropic-(beta|version)|openai-beta|x-amzn-bedrock-")
_CREDENTIAL_PARAMETER_PATTERN = re.compile(r"(key|api[-_]key|access_token|x-amz-[\w-]+)=", re.IGNORECASE)
_STORED_HEADER_PATTERN = re.compile(r"content-type|(x-|x-amzn-)?request-?id|x-amzn-bedrock-[\w-]+", re.IGNORECASE)
_CACHE_KEY_FIELD = "prompt_cache_key"  # OpenAI Agents generates one for each invocation


class CheckpointedRequest:
    """One request. If `is_stored`, return `build_stored_response`. Otherwise observe it with `get_observer_class`."""

    def __init__(self, checkpoint: Checkpoint, parent_step: Step, request: HttpRequest) -> None:
        self._checkpoint = checkpoint
        identity = _identify_request(request, checkpoint.body_hasher)
        self._call: CheckpointCall = checkpoint.reserve_call(parent_step, identity, is_tool=False)
        self.is_stored = self._call.stored is not None

    def build_stored_response(self, sender: BaseSender) -> Any:
        record = self._call.stored
        assert record
        body = self._checkpoint.read_result(record)
        with suppress_internal_errors:
            self._checkpoint.replay_call(self._call)
            ModelCall.register_replayed_call(record.fields["summary"])
        headers = record.fields["headers"] | {"content-length": str(len(body))}
        return sender.build_response(record.fields["status"], headers, body)

    def bind_attempt(self, attempt: Attempt) -> None:
        self._step = attempt.step
        self._checkpoint.bind_step(self._call, attempt.step)

    def get_observer_class(self, response: HttpResponse) -> partial[_RecordingObserver]:
        headers = {name.lower(): value for name, value in response.headers.items()}
        stored_headers = {name: value for name, value in headers.items() if _STORED_HEADER_PATTERN.fullmatch(name)}
        return partial(_RecordingObserver, save_body=partial(self._save_response, response.status, stored_headers))

    def _save_response(self, status: int, headers: dict[str, str], body: bytes) -> None:
        call = self._step.call or {}
        summary = {"model": self._step.name, "usage": call.get("usage", {})}
        self._checkpoint.save_result(self._call, body, status=status, headers=headers, summary=summary)


class _RecordingObserver(ResponseObserver):
    """Keeps the decoded bytes that the caller receives, and saves them before the caller has the last of them."""

    def __init__(self, *arguments: Any, save_body: partial[None]) -> None:
        super().__init__(*arguments)
        self._save_body = save_body
        self._recorded_chunks: list[bytes] = []
        self._is_unparsed = self.attempt.parser.is_stream_done  # so only the end of the body ends the response

    def end_abandoned(self) -> None:
        super().end_abandoned()
        if self.attempt.parser.response.has_final_usage and not self._is_unparsed:
            self._save_if_complete()

    def _starts_event_stream(self, chunk: bytes) -> bool:
        return not self._is_unparsed and super()._starts_event_stream(chunk)

    def _observe_frame(self, decoder: StreamDecoder, frame: bytes) -> bool:
        is_visible = super()._observe_frame(decoder, frame)
        if is_visible:
            self._recorded_chunks.append(frame)
        return is_visible

    def _parse_body(self) -> None:
        self._recorded_chunks = self._body_chunks
        super()._parse_body()

    def _end_completed(self) -> None:
        super()._end_completed()  # first, so that a call which is replayed has always been reported
        self._save_if_complete()

    def _save_if_complete(self) -> None:
        parser = self.attempt.parser
        is_complete = parser.is_stream_done or parser.response.is_finished
        if is_complete and self._is_success and not (self._rejection or parser.response.error):
            with suppress_internal_errors:
                self._save_body(b"".join(self._recorded_chunks))


def reserve_request(request: HttpRequest) -> CheckpointedRequest | None:
    """Return `request`, with its body, as a call of the current run's checkpoint, unless that attempt has ended."""
    with suppress_internal_errors:
        parent_step = get_parent_step()
        if parent_step and (checkpoint := get_active_checkpoint(parent_step)):
            return CheckpointedRequest(checkpoint, parent_step, request)
    return None


def _identify_request(request: HttpRequest, body_hasher: PrefixHasher) -> bytes:
    """Return bytes that are equal for two requests only if a response to one is a response to the other."""
    url = urlsplit(request.url)
    parameters = [parameter for parameter in url.query.split("&") if not _CREDENTIAL_PARAMETER_PATTERN.match(parameter)]
    headers = sorted(
        (name, sorted(value.replace(",", " ").split()))  # a client may build a list from a set
        for name, value in request.headers.items()
        if _SIGNIFICANT_HEADER_PATTERN.match(name)
    )
    body = request.decompress_body()  # a gzip header has the time
    if request.boundary:  # it is random. The parsed form would have only the last of the parts that share a name.
        body = body.replace(b"--" + request.boundary, b"--")
    elif b'"%b"' % _CACHE_KEY_FIELD.encode() in body:
        fields: JsonObject = request.parse_body() or {}
        body = body if fields.pop(_CACHE_KEY_FIELD, None) is None else dump_json(fields)
    return ascii((url.netloc.rpartition("@")[2], url.path, parameters, headers)).encode() + body_hasher.hash_body(body)
