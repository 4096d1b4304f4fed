"""Lists conversations, and reads the turns of one. A turn is one of its runs."""

import re
from typing import Any, Literal, NamedTuple

from django.db.models import BigIntegerField, Case, ExpressionWrapper, F, OuterRef, Q, QuerySet, Subquery, When
from pydantic import BaseModel, Field

from runtab.core.names import normalize_name
from runtab.core.protocol import MAX_TIME_US
from tracker.accounts.project_lock import ProjectState
from tracker.common.schemas import Name
from tracker.db.planner_hints import force_row_filter, match_ids, suppress_index
from tracker.runs.content import load_steps_content
from tracker.runs.models import Conversation, Kind, Run, Step
from tracker.runs.search import MAX_INDEX_SCAN_ROWS
from tracker.runs.time_range import InvalidQueryError, TimeRangeParams

_CURSOR = re.compile(r"(?P<field>[a-z_]+)\.(?P<value>[0-9]{1,18})\.(?P<id>[0-9]{1,18})")
_SORT_FIELDS = {"active": "active_us", "cost": "cost_nanos"}


class ConversationSearchParams(TimeRangeParams):
    """The filters, sort order and page of the conversation list. A time range applies to the latest activity."""

    q: Name = Field(default="", description="A substring of the conversation's id")
    agent: Name = Field(default="", description="The agent of the latest turn")
    user: Name = Field(default="", description="The end user of the latest turn")
    sort: Literal["active", "cost"] = Field(default="active", description="The order is descending")
    limit: int = Field(default=50, ge=1, le=500)
    cursor: str = Field(default="", description="The `next` value of the previous page")


class TurnPageParams(BaseModel):
    order: Literal["asc", "desc"] = Field(default="asc", description="By start time")
    limit: int = Field(default=20, ge=1, le=100)
    cursor: str = Field(default="", description="The `next` value of the previous page")


class Turn(NamedTuple):
    """A run, with what it was asked and what it replied. Each is a list of messages, empty if no content is stored."""

    run: Run
    number: int  # from 1
    input: list[dict[str, Any]]
    output: list[dict[str, Any]]


class KeysetPage[T](NamedTuple):
    results: list[T]
    next: str | None


def search_conversations(project: ProjectState, params: ConversationSearchParams) -> KeysetPage[Conversation]:
    """Return one page of the conversations that match `params`."""
    since_us, until_us = params.get_bounds_us(project.zone)
    filters = {
        "name__icontains": params.q,
        "agent": params.agent,
        "user": params.user,
        "active_us__gte": since_us,
        "active_us__lt": until_us,
    }
    condition = Q(**{lookup: value for lookup, value in filters.items() if value not in ("", None)})
    conversations = Conversation.objects.filter(project=project.id)
    if params.sort == "active" or not condition:
        return _get_page(
            conversations.filter(condition), _SORT_FIELDS[params.sort], "desc", params.cursor, params.limit
        )

    # Scanning the cost index causes random I/O, so only its start is tried. If that has too few matches, all matches
    # are read in order of time, and then sorted.
    costliest_ids = conversations.order_by("-cost_nanos", "-id").values("id")[:MAX_INDEX_SCAN_ROWS]
    cost_key = ExpressionWrapper(suppress_index(F("cost_nanos")), BigIntegerField())
    rows: QuerySet[Any] = Conversation.objects.annotate(cost_key=cost_key)
    candidates = rows.filter(match_ids(costliest_ids), force_row_filter(condition))
    page = _get_page(candidates, "cost_key", "desc", params.cursor, params.limit)
    if page.next:
        return page
    matches = rows.filter(condition, project=project.id, active_us__range=(0, MAX_TIME_US))
    return _get_page(matches, "cost_key", "desc", params.cursor, params.limit)


def find_conversation(project_id: int, name: str) -> Conversation | None:
    conversations = Conversation.objects.alias(unindexed_project_id=suppress_index(F("project_id")))
    return conversations.filter(name=normalize_name(name), unindexed_project_id=project_id).first()


def load_turns(conversation: Conversation, params: TurnPageParams) -> KeysetPage[Turn]:
    """Return one page of the conversation's turns."""
    runs = Run.objects.filter(~Q(conversation=""), project=conversation.project_id, conversation=conversation.name)
    page = _get_page(runs.filter_visible(), "started_us", params.order, params.cursor, params.limit)
    if not page.results:
        return KeysetPage([], None)
    first_run = page.results[0]
    skipped_count = 0
    if params.cursor:
        opposite_order = "desc" if params.order == "asc" else "asc"
        skipped_runs = runs.filter(
            _build_keyset_filter("started_us", opposite_order, first_run.started_us, first_run.id)
        )
        skipped_count = skipped_runs.filter_visible().count()
    messages_by_run_id = _load_messages([run.id for run in page.results])
    turns = [
        Turn(run, index + 1 if params.order == "asc" else conversation.run_count - index, *messages_by_run_id[run.id])
        for index, run in enumerate(page.results, start=skipped_count)
    ]
    return KeysetPage(turns, page.next)


def _get_page[M: Run | Conversation](
    rows: QuerySet[M], field: str, order: str, cursor: str, limit: int
) -> KeysetPage[M]:
    """Return the `limit` rows after `cursor`, in order of the integer `field` and then of id."""
    if cursor:
        match = _CURSOR.fullmatch(cursor)
        if not match or match["field"] != field:
            raise InvalidQueryError(f"`cursor` must be the `next` of a page with the same sort, got {cursor[:50]!r}.")
        rows = rows.filter(_build_keyset_filter(field, order, int(match["value"]), int(match["id"])))
    sign = "-" if order == "desc" else ""
    results = list(rows.order_by(f"{sign}{field}", f"{sign}id")[: limit + 1])
    if len(results) <= limit:
        return KeysetPage(results, None)
    last_row = results[limit - 1]
    return KeysetPage(results[:limit], f"{field}.{getattr(last_row, field)}.{last_row.id}")


def _build_keyset_filter(field: str, order: str, value: int, row_id: int) -> Q:
    """Match the rows that follow the row with `value` and `row_id` in `order`."""
    lookup = "lt" if order == "desc" else "gt"
    return Q((f"{field}__{lookup}e", value)) & (Q((f"{field}__{lookup}", value)) | Q((f"id__{lookup}", row_id)))


def _load_messages(run_ids: list[int]) -> dict[int, tuple[list[dict[str, Any]], list[dict[str, Any]]]]:
    """Return each run's input and output messages, from its outermost agent step and its first and last model call."""
    steps = Step.objects.filter(run=OuterRef("id"), content_key__gt=0).values("id")
    own_agent_first = Case(When(agent=OuterRef("agent"), then=0), default=1)
    calls = steps.filter(kind=Kind.MODEL).alias(priority=own_agent_first)
    rows = Run.objects.filter(id__in=run_ids).values_list(
        "id",
        Subquery(steps.filter(kind=Kind.AGENT, agent=OuterRef("agent")).order_by("started_us", "-ended_us")[:1]),
        Subquery(calls.order_by("priority", "started_us", "id")[:1]),
        Subquery(calls.filter(status="ok").order_by("priority", "-started_us", "-id")[:1]),
    )
    step_ids_by_run_id = {run_id: step_ids for run_id, *step_ids in rows}
    all_step_ids = {step_id for step_ids in step_ids_by_run_id.values() for step_id in step_ids if step_id}
    content = load_steps_content(Step.objects.filter(id__in=all_step_ids).only("run", "span_id", "content_key"))
    messages_by_run_id = {}
    for run_id, step_ids in step_ids_by_run_id.items():
        root, first_call, last_call = (content.get(step_id, {}) for step_id in step_ids)
        messages_by_run_id[run_id] = (
            _get_new_input(_choose_messages(root.get("input"), first_call.get("input"), "user")),
            _get_reply(_choose_messages(root.get("output"), last_call.get("output"), "assistant")),
        )
    return messages_by_run_id


def _choose_messages(agent_value: Any, call_value: Any, role: str) -> list[dict[str, Any]]:
    """Return the agent's own value if it is text or messages, else the model call's, else the agent's as JSON."""
    if isinstance(agent_value, str) and agent_value:
        return [{"role": role, "content": agent_value}]
    if messages := _filter_messages(agent_value) or _filter_messages(call_value):
        return messages
    value = agent_value or call_value
    return [{"role": role, "content": value}] if value else []


def _filter_messages(value: Any) -> list[dict[str, Any]]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict) and isinstance(item.get("role"), str)]


def _get_new_input(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the messages after the last reply, which an earlier turn shows, without the system prompt."""
    start = max((index + 1 for index, message in enumerate(messages) if _is_reply(message)), default=0)
    return [message for message in messages[start:] if message["role"] not in ("system", "developer")]


def _get_reply(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the last reply, because an agent may return its whole history."""
    return [message for message in messages if _is_reply(message)][-1:] or messages[-1:]


def _is_reply(message: dict[str, Any]) -> bool:
    return message["role"] in ("assistant", "model", "ai")
