"""Ingests the concurrent small batches of one API key together, with one key lookup, one thread and one transaction."""

from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import orjson
from granian.rsgi import Scope
from ninja.errors import HttpError

from tracker.accounts.api_keys import ingest_key
from tracker.common.http import DATABASE_UNAVAILABLE_ERRORS, build_database_unavailable_response
from tracker.db import sql
from tracker.db.group_commit import GroupCommit
from tracker.ingest.native.steps import build_steps_response, parse_raw_steps
from tracker.ingest.otlp.records import InvalidRecordError, SourcedStep
from tracker.ingest.otlp.signals import JSON, PROTOBUF, convert_valid_spans
from tracker.ingest.pipeline import ingest_steps
from tracker.ledger.writer import MAX_GROUP_DELAY_S, MAX_GROUP_SIZE
from tracker.runs.models import SDK_SOURCE
from tracker.server.fast_path import RawResponse, Responder, get_bearer_token
from tracker.server.middleware import close_stale_connection

MAX_BODY_BYTES = 32 * 1024

# The responses to an export without a rejected span.
_PROTOBUF_RESPONSE = RawResponse(b"", [("content-type", PROTOBUF), ("x-content-type-options", "nosniff")])
_JSON_RESPONSE = RawResponse(b"{}")

type _Decoder = Callable[[bytes], tuple[list[SourcedStep], RawResponse]]


class RawBatch(NamedTuple):
    path: str
    content_type: str
    body: bytes


class IngestFastPath:
    """Passes the batches that arrive during one transaction to the next, in the threads of `executor`."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._responder = Responder()
        self._groups = GroupCommit(ingest_group, MAX_GROUP_SIZE, MAX_GROUP_DELAY_S)

    async def try_respond(self, scope: Scope, body: bytes, protocol: Any) -> bool:
        """Send the response through `protocol`, or return False if the application must handle the request."""
        batch = RawBatch(scope.path, scope.headers.get("content-type", ""), body)
        if len(body) > MAX_BODY_BYTES or (batch.path, batch.content_type) not in _DECODERS:
            return False
        if not (token := get_bearer_token(scope)):
            return False
        try:
            future = self._groups.submit(token, batch, self._executor)
            return await self._responder.try_send_response(future, protocol)
        except Exception:  # the view raises it again, and Django logs it
            return False


def ingest_group(token: str, batches: list[RawBatch]) -> list[RawResponse | None]:
    """Commit the valid steps of `batches`. Return the response to each, or None if its view must report an error."""
    try:
        close_stale_connection()
        return _ingest_batches(token, batches)
    except HttpError:  # the key has another scope
        return [None] * len(batches)
    except DATABASE_UNAVAILABLE_ERRORS as error:  # the view would wait for the same timeout again
        sql.get_connection().close()
        response = build_database_unavailable_response(error)
        return [RawResponse(response.content, list(response.items()), response.status_code)] * len(batches)


def _ingest_batches(token: str, batches: list[RawBatch]) -> list[RawResponse | None]:
    responses: list[RawResponse | None] = [None] * len(batches)
    if not (caller := ingest_key.authenticate_token(token)):
        return responses
    steps: list[SourcedStep] = []
    batch_indexes: list[int] = []  # by step index
    for index, (path, content_type, body) in enumerate(batches):
        with suppress(HttpError, InvalidRecordError):
            batch_steps, responses[index] = _DECODERS[path, content_type](body)
            steps += batch_steps
            batch_indexes += [index] * len(batch_steps)
    for rejection in ingest_steps(caller.project, steps, caller.binding):
        responses[batch_indexes[rejection.step_index]] = None
    return responses


def _decode_native(body: bytes) -> tuple[list[SourcedStep], RawResponse]:
    steps = [(step, SDK_SOURCE) for step in parse_raw_steps(body)]
    return steps, RawResponse(orjson.dumps(build_steps_response(len(steps), rejections=[])))


def _decode_otlp(content_type: str, response: RawResponse, body: bytes) -> tuple[list[SourcedStep], RawResponse]:
    return convert_valid_spans(content_type, body), response


# By path and content type. Each returns the steps of a body, and the response if all of them are accepted.
_DECODERS: dict[tuple[str, str], _Decoder] = {
    ("/api/v1/steps", JSON): _decode_native,
    ("/v1/traces", PROTOBUF): partial(_decode_otlp, PROTOBUF, _PROTOBUF_RESPONSE),
    ("/v1/traces", JSON): partial(_decode_otlp, JSON, _JSON_RESPONSE),
}
