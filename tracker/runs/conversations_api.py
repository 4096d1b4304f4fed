"""The HTTP endpoints that read conversations."""

from typing import Any

import orjson
from django.http import HttpResponse
from ninja import Query, Router
from ninja.errors import HttpError
from pydantic import BaseModel, Field

from runtab.core.names import normalize_name
from tracker.accounts.api_keys import ApiRequest, read_key
from tracker.common.http import build_json_response
from tracker.common.schemas import Timestamp
from tracker.common.timestamps import to_datetime
from tracker.runs.api import handle_read_query
from tracker.runs.conversations import (
    ConversationSearchParams,
    Turn,
    TurnPageParams,
    find_conversation,
    load_turns,
    search_conversations,
)
from tracker.runs.models import Conversation
from tracker.runs.schemas import RunOut, UsageOut, serialize_run, serialize_usage

router = Router(tags=["conversations"], auth=read_key)


class ConversationOut(UsageOut):
    """A conversation. Its usage is the sum of all of its runs."""

    id: str
    agent: str = Field(description="The agent of the latest turn")
    user: str = Field(description="The end user of the latest turn")
    turn_count: int
    active_at: Timestamp = Field(description="The time of the latest activity")


class ConversationPageOut(BaseModel):
    results: list[ConversationOut]
    next: str | None = Field(description="The `cursor` of the next page")


class TurnOut(RunOut):
    """A run, with the messages that it received and its reply."""

    number: int
    input: list[dict[str, Any]]
    output: list[dict[str, Any]]


class ConversationDetailOut(ConversationOut):
    turns: list[TurnOut]
    next: str | None = Field(description="The `cursor` of the next page of turns")


@router.get("/conversations", response=ConversationPageOut)
def list_conversations(request: ApiRequest, params: Query[ConversationSearchParams]) -> HttpResponse:
    """List the conversations that match every filter. The default order is most recently active first."""
    with handle_read_query():
        page = search_conversations(request.auth.project, params)
    return build_json_response({"results": list(map(_serialize_conversation, page.results)), "next": page.next})


@router.get("/conversations/{path:conversation_id}", response=ConversationDetailOut)
def get_conversation(request: ApiRequest, conversation_id: str, params: Query[TurnPageParams]) -> HttpResponse:
    """Get one conversation, with a page of its turns."""
    with handle_read_query():
        conversation = find_conversation(request.auth.project.id, conversation_id)
        if conversation is None:
            raise HttpError(404, f"This project has no conversation with id {normalize_name(conversation_id)!r}.")
        page = load_turns(conversation, params)
    turns = list(map(_serialize_turn, page.results))
    return build_json_response({**_serialize_conversation(conversation), "turns": turns, "next": page.next})


def _serialize_conversation(conversation: Conversation) -> dict[str, Any]:
    return {
        "id": conversation.name,
        "agent": conversation.agent,
        "user": conversation.user,
        "turn_count": conversation.run_count,
        "active_at": to_datetime(conversation.active_us),
        **serialize_usage(conversation.totals),
    }


def _serialize_turn(turn: Turn) -> dict[str, Any]:
    return {
        **serialize_run(turn.run),
        "number": turn.number,
        # Serialized separately, because content alone may reach orjson's nesting limit.
        "input": orjson.Fragment(orjson.dumps(turn.input)),
        "output": orjson.Fragment(orjson.dumps(turn.output)),
    }
