"""The parameters of a run search, and the query conditions that they translate to."""

import re
from typing import Annotated, Literal

from django.db.models import BigIntegerField, ExpressionWrapper, F, OuterRef, Q, Value
from django.db.models.functions import StrIndex
from django.db.models.lookups import Exact, GreaterThan, GreaterThanOrEqual, LessThanOrEqual
from pydantic import AfterValidator, Field

from runtab.core.tags import encode_tags, parse_tags
from tracker.accounts.project_lock import ProjectState
from tracker.common.schemas import Name, NanosFilter
from tracker.db import sql
from tracker.db.planner_hints import check_exists_per_row, force_row_filter, match_ids, suppress_index
from tracker.db.transactions import cache_per_snapshot
from tracker.runs.dimension_filters import NO_VALUE, DimensionParams
from tracker.runs.labels import Label, LabelSetField
from tracker.runs.models import IS_FLAGGED_OR_NOT_OK, Kind, Run, RunUser, Status, Step
from tracker.runs.time_range import InvalidQueryError

PAGE_SIZE = 50
MAX_PAGE_SIZE = 500
MAX_SEARCH_TEXT_LENGTH = 1000
TRACE_ID_LENGTH = 32

# Conditions on a step: whether it has usage, and whether it lacks each field that a filter can be `NO_VALUE` for.
IS_CALL = Q(model_calls__gt=0) | Q(tool_calls__gt=0) | Q(cost_nanos__gt=0)
HAS_NO_VALUE = {
    "model": Q(model="") | Q(kind=Kind.TOOL),
    "provider": Q(provider=""),
    "tool": ~Q(kind=Kind.TOOL),
    "user": Q(user=""),
}

_TIME_AND_PAGE_PARAMS = {"period", "since", "until", "sort", "order", "limit", "cursor"}
_TRACE_ID_PREFIX = re.compile(r"[0-9a-f]{6,32}")

SearchText = Annotated[str, Field(max_length=MAX_SEARCH_TEXT_LENGTH), AfterValidator(str.strip)]


class RunSearchParams(DimensionParams):
    """The filters, sort order and page of a run search. A time range matches every run that overlaps it."""

    q: Name = Field(default="", description="A run's id, a prefix of its id, or a substring of its name")
    text: SearchText = Field(default="", description="A text in a step's content or error, in any letter case")
    agent: Name = Field(default="", description="The agent that started the run")
    involving: Name = Field(default="", description="An agent that started the run, or has a step in it")
    status: Status | None = None
    overrun: bool | None = None
    looping: bool | None = None
    unpriced: bool | None = Field(default=None, description="Whether the run has calls with no price")
    estimated: bool | None = Field(default=None, description="Whether the run has calls with estimated token counts")
    failed_tool: Name = Field(default="", description="A tool that failed in the run")
    error_type: Name = Field(default="", description="The class of error that `failed_tool` failed with")
    user: Name = Field(default="", description="The end user of the run, or of one of its steps")
    conversation: Name = ""
    min_cost_usd: NanosFilter = None
    max_cost_usd: NanosFilter = None
    sort: Literal["started", "cost", "tokens", "duration"] = "started"
    order: Literal["desc", "asc"] = "desc"
    limit: int = Field(default=PAGE_SIZE, ge=1, le=MAX_PAGE_SIZE)
    cursor: str = Field(default="", description="The `next` value of the previous page")

    def list_filters(self) -> set[str]:
        """Return the names of the filters that are set, other than those of the time range."""
        return self.model_dump(exclude_defaults=True).keys() - _TIME_AND_PAGE_PARAMS

    def list_labels(self) -> list[Label]:
        """Return the models, providers, tools and tags that a run must have."""
        labels: list[Label] = [("model", self.model), ("provider", self.provider), ("tool", self.tool)]
        labels += [("tag", tag) for tag in self.tag if not tag.endswith(f":{NO_VALUE}")]
        return [label for label in labels if label[1] not in ("", NO_VALUE)]

    def list_no_value_fields(self) -> list[str]:
        """Return the keys of `HAS_NO_VALUE`, and each `tag:KEY`, for which one of a run's calls must have no value."""
        fields = [name for name in HAS_NO_VALUE if getattr(self, name) == NO_VALUE]
        return fields + [f"tag:{tag.removesuffix(f':{NO_VALUE}')}" for tag in self.tag if tag.endswith(f":{NO_VALUE}")]


def normalize_trace_id(text: str) -> str:
    """Accept a trace id in upper case, or formatted as a UUID."""
    return text.lower().replace("-", "")


def is_trace_id_prefix(text: str) -> bool:
    return bool(_TRACE_ID_PREFIX.fullmatch(normalize_trace_id(text)))


def build_run_filter(project: ProjectState, params: RunSearchParams, *, is_for_few_runs: bool = False) -> Q:
    """Return the conjunction of all filters in `params` but `text`. It does not restrict the runs to the project.

    With `is_for_few_runs`, it reads the steps of each run that it is applied to, and not all failures of a tool.
    """
    since_us, until_us = params.get_bounds_us(project.zone)
    return (
        build_time_filter(project.id, since_us, until_us)
        & _build_column_filter(params)
        & _build_user_filter(project.id, "" if params.user == NO_VALUE else params.user)
        & _build_totals_filter(params)
        & _build_label_filter(params)
        & _build_no_value_filter(params)
        & _build_failed_tool_filter(project.id, params, since_us, is_for_few_runs)
        & _build_text_filter(params.q)
    )


def build_time_filter(project_id: int, since_us: int | None, until_us: int | None) -> Q:
    """Match the runs that overlap the range, since those are the runs that can have spent in it."""
    condition = Q() if until_us is None else Q(started_us__lt=until_us)
    if since_us is not None:
        ended_us = ExpressionWrapper(F("started_us") + F("duration_us"), BigIntegerField())
        earliest_start_us = find_earliest_start_us(project_id, since_us)
        condition &= Q(GreaterThanOrEqual(ended_us, since_us), started_us__gte=earliest_start_us)
    return condition


def match_start_time(start_us: int, end_us: int) -> Q:
    """Put this before a wider condition on `started_us`, because SQLite's index scan uses the first bounds."""
    return Q(started_us__gte=start_us, started_us__lt=end_us)


def find_earliest_start_us(project_id: int, since_us: int | None) -> int:
    """Return a lower bound on the start of the runs that last until `since_us`, so that an index can find them."""
    return 0 if since_us is None else since_us - _query_max_duration_us(project_id)


@cache_per_snapshot
def _query_max_duration_us(project_id: int) -> int:
    statement = "SELECT COALESCE(MAX(duration_us), 0) FROM runs_run WHERE project_id = %s"
    [(max_duration_us,)] = sql.run_query(statement, [project_id])
    return int(max_duration_us)


def _build_column_filter(params: RunSearchParams) -> Q:
    """Match columns by equality. SQLite uses a partial index only if the query repeats the index's condition."""
    values = {
        "agent": params.agent or None,
        "status": params.status,
        "overrun": params.overrun,
        "looping": params.looping,
    }
    condition = Q(**{column: value for column, value in values.items() if value is not None})
    has_unusual_status = params.status not in (None, Status.OK)
    if has_unusual_status or params.overrun or params.looping or params.unpriced or params.estimated:
        condition &= IS_FLAGGED_OR_NOT_OK
    if params.conversation:
        condition &= Q(conversation=params.conversation) & ~Q(conversation="")
    return condition


def _build_user_filter(project_id: int, user: str) -> Q:
    """Match the runs of `user`, and those in which a sub-agent or a step names `user`."""
    if not user:
        return Q()
    other_runs = RunUser.objects.filter(project=project_id, user=user)
    if not other_runs.exists():  # the common case, for which an index also gives the order
        return Q(user=user)
    own_runs = Run.objects.filter(project=project_id, user=user)
    return match_ids(own_runs.values("id").union(other_runs.values("run"), all=True))


def _build_totals_filter(params: RunSearchParams) -> Q:
    condition = Q()
    cost_nanos = suppress_index(F("cost_nanos"))
    if params.min_cost_usd is not None:
        condition &= Q(GreaterThanOrEqual(cost_nanos, params.min_cost_usd))
    if params.max_cost_usd is not None:
        condition &= Q(LessThanOrEqual(cost_nanos, params.max_cost_usd))
    if params.unpriced is not None:
        condition &= Q(unpriced_calls__gt=0) if params.unpriced else Q(unpriced_calls=0)
    if params.estimated is not None:
        condition &= Q(estimated_calls__gt=0) if params.estimated else Q(estimated_calls=0)
    return condition


def _build_label_filter(params: RunSearchParams) -> Q:
    """Match runs by their labels. A run whose label set is full is also matched by its steps."""
    condition = Q()
    is_full = LabelSetField.build_full_filter("labels")
    steps = Step.objects.filter(run=OuterRef("id"))
    for label in params.list_labels():
        has_step = check_exists_per_row(steps.filter(_build_step_label_filter(label)))
        condition &= LabelSetField.build_filter("labels", *label) | (is_full & has_step)
    if params.involving:
        # The label is fast to check, but may name a service whose steps were later attributed to an agent.
        has_label = LabelSetField.build_filter("labels", "agent", params.involving)
        has_step = check_exists_per_row(steps.filter(agent=params.involving))
        condition &= Q(agent=params.involving) | ((has_label | is_full) & has_step)
    return condition


def _build_step_label_filter(label: Label) -> Q:
    """Match the steps that give their run `label`, which is a model, a provider, a tool or a tag."""
    kind, value = label
    if kind == "tag":
        return Q(GreaterThan(StrIndex("tags", Value(encode_tags(parse_tags([value])))), 0))
    return Q(kind=Kind.TOOL, name=value) if kind == "tool" else Q((kind, value))


def _build_no_value_filter(params: RunSearchParams) -> Q:
    """Match the runs that have a call without a value for each filter that is `NO_VALUE`."""
    conditions = [
        HAS_NO_VALUE.get(field) or Q(Exact(StrIndex("tags", Value(f"\n{field.removeprefix('tag:')}:")), 0))
        for field in params.list_no_value_fields()
    ]
    if not conditions:
        return Q()
    return Q(check_exists_per_row(Step.objects.filter(IS_CALL, *conditions, run=OuterRef("id"))))


def _build_failed_tool_filter(
    project_id: int, params: RunSearchParams, since_us: int | None, is_for_few_runs: bool
) -> Q:
    if not params.failed_tool:
        if params.error_type:
            raise InvalidQueryError(f"`error_type` needs a `failed_tool`, got only error_type={params.error_type!r}.")
        return Q()
    is_failure = Q(tool_failures=1, name=params.failed_tool, billed_us__gte=since_us or 0)
    if params.error_type:
        is_failure &= Q(error_type=params.error_type)
    if is_for_few_runs:
        return check_exists_per_row(Step.objects.filter(force_row_filter(is_failure), run=OuterRef("id")))
    # A join stops once the page is full, but PostgreSQL plans it reliably only when there is no start time.
    run_ids = Step.objects.filter(is_failure, project=project_id).values("run")
    return match_ids(run_ids) if since_us else Q(id__in=run_ids)


def _build_text_filter(text: str) -> Q:
    """Match `text` as a trace id, a trace id prefix or a substring of the name."""
    trace_id = normalize_trace_id(text)
    if not is_trace_id_prefix(text):
        return Q(name__icontains=text) if text else Q()
    if len(trace_id) == TRACE_ID_LENGTH:
        return Q(trace_id=trace_id)
    return Q(trace_id__startswith=trace_id) | Q(name__icontains=text)
