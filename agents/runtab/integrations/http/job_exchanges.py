"""The HTTP requests that create a batch, and those that fetch the results of a job."""

from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

from runtab.client import get_client
from runtab.core.providers.batch_requests import BatchCreationParser, BatchedCall, BatchInput, parse_openai_input_file
from runtab.core.providers.endpoints import BatchEndpoint, Endpoint, ResultsEndpoint, build_fixed_endpoint
from runtab.core.providers.json_utils import JsonObject, parse_json
from runtab.core.providers.provider_detection import detect_provider_id
from runtab.core.providers.response import ModelResponse, ResponseParser
from runtab.core.providers.stream_decoders import JsonLinesDecoder
from runtab.core.providers.url_context import parse_url_context
from runtab.errors import BudgetExceeded
from runtab.integrations.batch_bounds import build_batch_request
from runtab.integrations.http.channel import Channel
from runtab.integrations.http.observer import ResponseObserver
from runtab.integrations.http.request import HttpRequest
from runtab.integrations.http.sender import AsyncSender, BaseSender, HttpResponse, Sender
from runtab.integrations.job_recorder import JobRecorder
from runtab.integrations.streaming import OpenStreams
from runtab.internal_errors import suppress_internal_errors
from runtab.tracing.step import create_default_scope, get_parent_step


class BatchResolver:
    """Finds the calls of a new batch, and returns the endpoint that holds their total."""

    def __init__(self, endpoint: BatchEndpoint, request: HttpRequest) -> None:
        self._endpoint = endpoint
        self._request = request
        self._path = urlsplit(request.url).path
        self._batch: BatchInput | None = BatchInput([])
        with suppress_internal_errors:
            self._batch = endpoint.batch_format.parse_batch(request.parse_body() or {}, endpoint.model)

    def resolve_endpoint(self, sender: Sender) -> Endpoint | None:
        """Return None if the request belongs to another API. Raises the HTTP library's own errors."""
        if self._batch is None:
            return None
        calls = self._batch.calls
        if download := self._build_download_request(self._batch):
            response = Channel(sender, self._request, None).send(download)
            calls = parse_openai_input_file(sender.read_response_body(response))
        return self._build_endpoint(calls)

    async def resolve_endpoint_async(self, sender: AsyncSender) -> Endpoint | None:
        if self._batch is None:
            return None
        budgets = get_client().budgets
        await budgets.refresh_policy_async()
        calls = self._batch.calls
        if download := self._build_download_request(self._batch):
            response = await Channel(sender, self._request, None).send_async(download)
            calls = parse_openai_input_file(await sender.read_response_body(response))
        endpoint: Endpoint = await budgets.io_driver.run_operation_async(partial(self._build_endpoint, calls))
        return endpoint

    def _build_download_request(self, batch: BatchInput) -> HttpRequest | None:
        """Return the request for the batch's input file, which can be large, only if a budget needs its calls."""
        if not batch.input_file_id or self._request.is_signed or not _is_spend_limited():
            return None
        path = f"{self._path.removesuffix('/batches')}/files/{quote(batch.input_file_id, safe='')}/content"
        omitted_headers = ("content-type", "content-encoding", "idempotency-key")
        headers = {name: value for name, value in self._request.headers.items() if name not in omitted_headers}
        return HttpRequest("GET", urlsplit(self._request.url)._replace(path=path).geturl(), headers).replace_body(b"")

    def _build_endpoint(self, calls: list[BatchedCall]) -> Endpoint:
        url = self._request.url
        provider = detect_provider_id(url, self._endpoint.provider)
        request = build_batch_request([], self._path, provider, {})
        with suppress_internal_errors:
            request = build_batch_request(calls, self._path, provider, parse_url_context(url))
        return build_fixed_endpoint(request, BatchCreationParser, provider)


def observe_results(
    sender: BaseSender, response: HttpResponse, endpoint: ResultsEndpoint, open_streams: OpenStreams
) -> Any:
    """Return the library's `response`, with any job results in it recorded as the caller reads them."""
    with suppress_internal_errors:
        if response.status == 200:
            url = sender.request.url
            reader = endpoint.results_format.reader_class(endpoint.job_id)
            recorder = JobRecorder(reader, detect_provider_id(url, endpoint.provider), parse_url_context(url))
            create_observer = partial(
                ResponseObserver,
                attempt=_ResultsFetch(recorder),
                status=response.status,
                content_type=response.headers.get("content-type", ""),
                open_streams=open_streams,
                decoder=JsonLinesDecoder() if reader.is_json_lines else None,
            )
            return sender.attach_observer(response, create_observer)
    return response.native


class _NoParser(ResponseParser):
    def parse_non_json_frame(self, frame: bytes) -> None:
        """A file can contain the end marker of a stream."""

    def _parse_body(self, body: JsonObject) -> None:
        pass


class _ResultsFetch:
    """Takes the place of an attempt for a `ResponseObserver`. The fetch itself is free, and is not a step."""

    def __init__(self, recorder: JobRecorder) -> None:
        self.is_stream = False
        self.is_being_read = False
        self.parser: ResponseParser = _NoParser()
        self.check_response: Callable[[ModelResponse], BudgetExceeded | None] | None = None
        self._recorder = recorder
        self._has_whole_body = False

    def parse_body(self, body: bytes) -> None:
        if isinstance(document := parse_json(body), dict):
            self._recorder.record_document(document)
            self._has_whole_body = True

    def register_read(self) -> None:
        pass

    def parse_event(self, event: JsonObject) -> None:
        self._recorder.record_document(event)

    def end(self, error: BaseException | None = None) -> None:
        with suppress_internal_errors:
            if error is None:
                self._recorder.finish()

    def end_abandoned(self) -> None:
        if self._has_whole_body:
            self.end()

    def end_with_http_error(self, status_code: int, body: bytes) -> None:
        pass


def _is_spend_limited() -> bool:
    """Return whether a limit in code or a blocking budget covers a call from the current context."""
    client = get_client()
    parent = get_parent_step()
    scope = parent.scope if parent else create_default_scope("")
    if scope.limits and scope.limits.spend_limits:
        return True
    policy = client.budgets.policy_poller.get_fresh_policy()
    is_policy_unknown = client.transport is not None and not policy.version
    return is_policy_unknown or bool(policy.find_budgets(scope, uses_tokens=True))
