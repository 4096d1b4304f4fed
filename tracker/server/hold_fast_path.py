"""Answers `POST /api/v1/holds` in groups, without Django's request handling, which takes longer than a hold does.

It never waits for a project's lock, and formats no error. It leaves such a request to the endpoint's view.
"""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from time import monotonic
from typing import Any, NamedTuple

import orjson
from granian.rsgi import Scope
from ninja.errors import HttpError

from runtab.core.protocol import HoldRequest
from tracker.accounts.api_keys import Caller, ingest_key
from tracker.accounts.project_lock import ProjectState
from tracker.budgets.hold_requests import MAX_GROUP_SIZE, try_request_holds
from tracker.common.http import DATABASE_UNAVAILABLE_ERRORS
from tracker.db import sql
from tracker.db.group_commit import GroupCommit
from tracker.db.transactions import WriteRefusedError, refuse_queued_writes
from tracker.ingest.native.holds import MAX_BODY_BYTES, parse_hold_request
from tracker.server.fast_path import RawResponse, Responder, get_bearer_token

HOLDS_PATH = "/api/v1/holds"
CALLER_TTL_S = 30  # a lookup also records the key's last use


class RawRequest(NamedTuple):
    token: str
    body: bytes


class _ParsedRequest(NamedTuple):
    position: int  # in its group
    key_id: int
    request: HoldRequest


class HoldFastPath:
    """Passes the hold requests that arrive during one transaction to the next, in a dedicated thread."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="hold-groups")
        self._responder = Responder()
        self._groups = GroupCommit[str, RawRequest, RawResponse | None](
            lambda _, group: answer_group(group), MAX_GROUP_SIZE
        )

    async def try_respond(self, scope: Scope, body: bytes, protocol: Any) -> bool:
        """Send a 200 response through `protocol`, or return False if the application must handle the request."""
        if scope.path != HOLDS_PATH or len(body) > MAX_BODY_BYTES or not (token := get_bearer_token(scope)):
            return False
        future = self._groups.submit(HOLDS_PATH, RawRequest(token, body), self._executor)
        return await self._responder.try_send_response(future, protocol)


def answer_group(raw_requests: list[RawRequest]) -> list[RawResponse | None]:
    """Return the JSON response to each request, or None if its view must answer it."""
    answers: list[RawResponse | None] = [None] * len(raw_requests)
    try:
        for project, parsed in _parse_requests(raw_requests).items():
            key_ids = {entry.key_id for entry in parsed}
            responses = try_request_holds(project, [entry.request for entry in parsed], key_ids)
            for entry, response in zip(parsed, responses, strict=True):
                if response:
                    answers[entry.position] = RawResponse(orjson.dumps(response, option=orjson.OPT_UTC_Z))
    except DATABASE_UNAVAILABLE_ERRORS:
        sql.get_connection().close()  # the server may have terminated it
    if None in answers:  # a cached caller may be the cause
        _authenticate_token.cache_clear()
    return answers


def _parse_requests(raw_requests: list[RawRequest]) -> dict[ProjectState, list[_ParsedRequest]]:
    """Return the valid requests by project."""
    cache_period = int(monotonic() // CALLER_TTL_S)
    requests_by_project: defaultdict[ProjectState, list[_ParsedRequest]] = defaultdict(list)
    with refuse_queued_writes():  # as when a request registers a new name or tag
        for position, (token, body) in enumerate(raw_requests):
            with suppress(HttpError, WriteRefusedError):
                if caller := _authenticate_token(token, cache_period):
                    request = parse_hold_request(caller, body)
                    requests_by_project[caller.project].append(_ParsedRequest(position, caller.key_id, request))
    return requests_by_project


@lru_cache(maxsize=1024)
def _authenticate_token(token: str, _cache_period: int) -> Caller | None:
    """The result may be outdated, so the hold's transaction checks its key and its policy version."""
    return ingest_key.authenticate_token(token)
