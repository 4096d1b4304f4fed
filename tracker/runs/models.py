"""Agents, conversations, runs, steps and step content. The ledger writes conversations, runs and steps.
Other apps write through `services` and `content_deletion`.

The foreign keys of runs and steps have no database constraint and no index of their own. Both would slow down every
insert, and these rows are never deleted.
"""

from typing import TYPE_CHECKING

import orjson
from django.db import models
from django.db.models import F, Q
from django.db.models.expressions import RawSQL

from runtab.core.names import MAX_NAME_LENGTH
from tracker.accounts.models import Project
from tracker.common.timestamps import HOUR_US, now_us
from tracker.db.planner_hints import suppress_index
from tracker.runs.labels import LabelKind, LabelSetField
from tracker.runs.totals import TOTALS_COLUMNS, Totals

if TYPE_CHECKING:
    from runtab.core.protocol import Call

SDK_SOURCE = "runtab"  # the `Step.source` of steps that the SDK reported
# The sources of a coding agent's steps, in ascending order of preference. They may all report the same call.
CODING_AGENT_SPAN_SOURCE = "coding-agent/spans"
CODING_AGENT_FAILURE_SOURCE = "coding-agent/failures"  # a separate span for the failure of a tool call
CODING_AGENT_LOG_SOURCE = "coding-agent/logs"
CODING_AGENT_SOURCES = (CODING_AGENT_SPAN_SOURCE, CODING_AGENT_FAILURE_SOURCE, CODING_AGENT_LOG_SOURCE)
HOSTED_SEARCH_NAME = "web search"  # of the logged step that has only the fee of a provider's search
HANDOFF_TIMEOUT_US = HOUR_US  # a `traceparent` may have been taken only to be logged
HAS_ERROR_SQL = "(error_type <> '' OR error_message <> '')"  # a condition on steps
TOTAL_TOKENS = F("input_tokens") + F("output_tokens")


class Status(models.TextChoices):
    RUNNING = "running"
    OK = "ok"
    ERROR = "error"
    CANCELLED = "cancelled"
    STOPPED = "stopped"  # rejected by a budget, a limit or a user
    ABANDONED = "abandoned"  # its process stopped reporting


class Kind(models.TextChoices):
    AGENT = "agent"
    MODEL = "model"
    TOOL = "tool"
    OTHER = "other"


class TotalsModel(models.Model):
    """One column for each field of `Totals`."""

    model_calls = models.BigIntegerField(default=0)
    input_tokens = models.BigIntegerField(default=0)
    cache_read_tokens = models.BigIntegerField(default=0)
    cache_write_tokens = models.BigIntegerField(default=0)
    output_tokens = models.BigIntegerField(default=0)
    tool_calls = models.BigIntegerField(default=0)
    tool_failures = models.BigIntegerField(default=0)
    unpriced_calls = models.BigIntegerField(default=0)
    estimated_calls = models.BigIntegerField(default=0)
    unenforced_calls = models.BigIntegerField(default=0)
    cost_nanos = models.BigIntegerField(default=0)
    cache_saved_nanos = models.BigIntegerField(default=0)
    definition_nanos = models.BigIntegerField(default=0)

    class Meta:
        abstract = True

    @property
    def totals(self) -> Totals:
        return Totals.from_columns(getattr(self, column) for column in TOTALS_COLUMNS)


class Agent(models.Model):
    """An agent's name and controls. The row is created when the name is first reported."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="agents")
    name = models.CharField(max_length=MAX_NAME_LENGTH)
    suspended = models.BooleanField(db_default=False)
    stop_loops = models.BooleanField(db_default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "name"], name="one_agent")]

    def __str__(self) -> str:
        return self.name


# Few runs satisfy this, so they have a partial index. SQLite uses it only if a query repeats the condition exactly.
IS_FLAGGED_OR_NOT_OK = Q(
    RawSQL(
        "(status <> 'ok' OR overrun OR looping OR unpriced_calls > 0 OR estimated_calls > 0)", [], models.BooleanField()
    )
)


class RunQuerySet(models.QuerySet["Run"]):
    def filter_visible(self) -> RunQuerySet:
        """Exclude the traces that have no agent, tool or model step, other than duplicates."""
        return self.filter(visible_step_count__gt=0)

    def filter_by_trace_ids(self, project_id: int, *trace_ids: str) -> RunQuerySet:
        """Select runs through the trace id index. With stale statistics, PostgreSQL would scan the project's runs."""
        runs = self.alias(unindexed_project_id=suppress_index(F("project_id")))
        return runs.filter(unindexed_project_id=project_id, trace_id__in=trace_ids)


class Run(TotalsModel):
    """One trace. Its totals include those of its sub-agents."""

    project = models.ForeignKey(Project, models.DO_NOTHING, db_constraint=False, db_index=False)
    trace_id = models.CharField(max_length=32)
    name = models.TextField()
    agent = models.TextField()  # the agent that started the run
    user = models.TextField(blank=True)
    conversation = models.TextField(blank=True)
    labels = LabelSetField()
    status = models.TextField(choices=Status)  # `running` until every step has ended, and then `outcome`
    outcome = models.TextField(db_default="running")  # the root step's status, or `stopped` if any call was rejected
    open_step_count = models.IntegerField(db_default=0)  # the steps whose status is `running`
    started_us = models.BigIntegerField()
    duration_us = models.BigIntegerField()
    expires_us = models.BigIntegerField()  # when the run becomes abandoned; 0 unless it is running
    limit_nanos = models.BigIntegerField()  # the limit set in the agent's code, or 0
    step_count = models.IntegerField()
    visible_step_count = models.IntegerField()
    looping = models.BooleanField()
    recent_tool_hashes = models.TextField()  # the state of `ledger.loop_detection`
    # The ranks of the steps that supplied `agent`, and `name` and `outcome`. A step with a lower rank replaces them.
    agent_rank = models.BigIntegerField()
    root_rank = models.BigIntegerField()
    activity_rank = models.BigIntegerField(db_default=0)  # see `ledger.run_row`

    checkpoint = models.TextField(blank=True, db_default="")  # its name; its content is never on the tracker
    attempt_count = models.IntegerField(db_default=1)
    resumed_us = models.BigIntegerField(db_default=0)  # when the latest attempt began, unless it is the first
    replayed_calls = models.BigIntegerField(db_default=0)
    replay_saved_nanos = models.BigIntegerField(db_default=0)

    overrun = models.BooleanField(db_default=False)

    objects = RunQuerySet.as_manager()

    class Meta:
        # The trace id is the first column, so that `filter_by_trace_ids` can rule out every other index.
        constraints = [models.UniqueConstraint(fields=["trace_id", "project"], name="one_run_per_trace")]
        indexes = [
            models.Index("project", "started_us", name="run_by_time"),
            models.Index("project", "agent", "started_us", name="run_by_agent"),
            # The id breaks ties, since many runs may have a cost of zero.
            models.Index("project", "cost_nanos", "id", name="run_by_cost"),
            models.Index("project", TOTAL_TOKENS, "id", name="run_by_tokens"),
            models.Index("project", "duration_us", name="run_by_duration"),
            models.Index("project", "user", "started_us", name="run_by_user"),
            models.Index(
                "project", "conversation", "started_us", name="run_by_conversation", condition=~Q(conversation="")
            ),
            models.Index("project", "started_us", name="run_unusual", condition=IS_FLAGGED_OR_NOT_OK),
            models.Index("expires_us", name="run_by_expiry", condition=Q(expires_us__gt=0)),
        ]

    @property
    def finished_us(self) -> int | None:
        return None if self.status == Status.RUNNING else self.started_us + self.duration_us

    @property
    def elapsed_us(self) -> int:
        """The duration or, while the run is running, the time since it started."""
        if self.status == Status.RUNNING:
            return max(self.duration_us, now_us() - self.started_us)
        return self.duration_us

    @property
    def is_awaiting_worker(self) -> bool:
        """Whether it ended well and recently, but gave out a `traceparent` from which no process has continued it."""
        if self.status != Status.OK or not LabelSetField.count_labels(self.labels, "handoff"):
            return False
        is_continued = set(self.get_labels("handoff")) <= set(self.get_labels("continued"))
        return not is_continued and now_us() < self.started_us + self.duration_us + HANDOFF_TIMEOUT_US

    def get_labels(self, kind: LabelKind) -> list[str]:
        return LabelSetField.get_values(self.labels, kind)

    def has_label(self, kind: LabelKind, value: str) -> bool:
        return LabelSetField.has_label(self.labels, kind, value)


class RunUser(models.Model):
    """An end user that a step names, and that may differ from its run's. Most runs have no such row."""

    project = models.ForeignKey(Project, models.DO_NOTHING, db_constraint=False, db_index=False)
    user = models.TextField()
    run = models.ForeignKey(Run, models.DO_NOTHING, db_constraint=False, db_index=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "user", "run"], name="one_run_user")]


class Conversation(TotalsModel):
    """The visible runs that have the same `Run.conversation`, and the sum of their totals."""

    project = models.ForeignKey(Project, models.DO_NOTHING, db_constraint=False, db_index=False)
    name = models.TextField()
    # The agent, end user and end time of the run that was active last.
    agent = models.TextField()
    user = models.TextField(blank=True)
    active_us = models.BigIntegerField()
    run_count = models.IntegerField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["name", "project"], name="one_conversation")]
        indexes = [
            models.Index("project", "active_us", "id", name="conversation_by_time"),
            models.Index("project", "cost_nanos", "id", name="conversation_by_cost"),
        ]


class Step(TotalsModel):
    """One span. Its totals are what it adds to its run's, so they are zero if it duplicates another step."""

    class Origin(models.IntegerChoices):
        """Where the step's `agent` or `user` came from."""

        NONE = 0  # the agent is the service's name, or there is no user
        INHERITED = 1
        OWN = 2

    class DuplicateKind(models.TextChoices):
        CHILDREN = "children"  # it reports the sum of its descendants' usage
        COPY = "copy"  # another source reported the same call

    project = models.ForeignKey(Project, models.DO_NOTHING, db_constraint=False, db_index=False)
    run = models.ForeignKey(Run, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="steps")

    # As reported.
    span_id = models.CharField(max_length=16)
    parent_id = models.CharField(max_length=16, blank=True)
    kind = models.TextField(choices=Kind)
    name = models.TextField()
    status = models.TextField(choices=Status)
    started_us = models.BigIntegerField()
    ended_us = models.BigIntegerField()
    billed_us = models.BigIntegerField()
    # The start by the sender's clock, if it was too far in the future to be `started_us`. Otherwise 0.
    reported_start_us = models.BigIntegerField(db_default=0)
    source = models.TextField()  # the SDK, an instrumentation scope, or one of CODING_AGENT_SOURCES
    service = models.TextField(blank=True, db_default="")  # only for a model call that arrived by OTLP
    model = models.TextField(blank=True)
    provider = models.TextField(blank=True, db_default="")  # as `providers` names it
    call_json = models.TextField(blank=True)
    error_type = models.TextField(blank=True)
    error_message = models.TextField(blank=True)
    content_key = models.BigIntegerField()
    # Hashes of a model call's response id and token counts, for finding duplicates. Otherwise 0.
    id_key = models.BigIntegerField()
    usage_key = models.BigIntegerField()

    # Derived. These change when an ancestor, a descendant, a duplicate or a new price arrives.
    agent = models.TextField()
    agent_origin = models.SmallIntegerField(choices=Origin)
    enclosing_agents = models.TextField(blank=True, db_default="")  # as `enclosing_agents` encodes them
    user = models.TextField(blank=True)
    user_origin = models.SmallIntegerField(choices=Origin)
    tags = models.TextField(blank=True, db_default="")  # its own and inherited ones, as `runtab.core.tags` encodes them
    own_tags = models.TextField(blank=True, db_default="")  # empty if it has inherited none
    has_descendant_usage = models.SmallIntegerField()  # 0 or 1: SQLite binds a bool slowly
    repeats = models.TextField(choices=DuplicateKind, blank=True)
    preferred_call_json = models.TextField(blank=True)  # a more reliable duplicate's call, billed instead
    price_source = models.TextField(blank=True)
    priced_as = models.TextField(blank=True)
    missing_json = models.TextField(blank=True, db_default="")  # `Price.missing`, unless it is empty

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "span_id"], name="one_step_per_span")]
        indexes = [
            models.Index("run", "parent_id", name="step_by_parent"),
            models.Index("project", "billed_us", name="step_by_time"),
            models.Index("id_key", "ended_us", name="step_by_response", condition=Q(id_key__gt=0)),
            models.Index("usage_key", "ended_us", name="step_by_usage", condition=Q(usage_key__gt=0)),
            models.Index("reported_start_us", name="step_by_reported_start", condition=Q(reported_start_us__gt=0)),
            models.Index("project", "name", "billed_us", name="step_failures", condition=Q(tool_failures=1)),
            models.Index("project", "billed_us", name="step_with_message", condition=Q(error_message__gt="")),
        ]

    @property
    def call(self) -> Call:
        """The reported call from which this step's totals are computed."""
        call: Call = orjson.loads(self.preferred_call_json or self.call_json or "{}")
        return call


class Content(models.Model):
    """A compressed chunk of the inputs and outputs of one run's steps. Unlike runs and steps, it can expire."""

    project = models.ForeignKey(Project, models.DO_NOTHING, db_constraint=False, db_index=False)
    run = models.ForeignKey(Run, models.DO_NOTHING, db_constraint=False, db_index=False)
    key = models.BigIntegerField()
    ended_us = models.BigIntegerField()  # of its step that ended first, and so expires first
    size = models.IntegerField()
    data = models.BinaryField()

    class Meta:
        indexes = [
            models.Index("run", "key", name="content_by_run"),
            models.Index("project", "ended_us", "size", name="content_by_age"),
        ]


class RunChange(models.Model):
    """A queue entry: runs that have changed since the alert rules last evaluated them."""

    project = models.ForeignKey(Project, models.CASCADE, db_constraint=False, db_index=False)
    run_ids = models.TextField()  # a JSON array, encoded and decoded by `services`


class SearchQueueEntry(models.Model):
    """Runs that have text which no valid `SearchSegment` has. Every search reads these runs."""

    project = models.ForeignKey(Project, models.CASCADE, db_constraint=False, db_index=False)
    since_us = models.BigIntegerField()  # the text of steps that ended earlier is indexed, or in another entry
    weight = models.BigIntegerField()  # the work of reading the text, in bytes of compressed content
    due_us = models.BigIntegerField()  # it is not indexed before this time
    run_ids = models.TextField()  # a JSON array


class SearchSegment(models.Model):
    """A part of the search index: see `search_index.signatures`."""

    project = models.ForeignKey(Project, models.CASCADE, db_index=False)
    is_valid = models.BooleanField(default=True)  # False once any of its text has been erased
    min_run_id = models.BigIntegerField()
    max_run_id = models.BigIntegerField()
    content_size = models.BigIntegerField()  # compressed
    run_ids_by_window = models.TextField()  # a JSON array of arrays


class SearchSlices(models.Model):
    """Consecutive bit slices of one segment."""

    segment = models.ForeignKey(SearchSegment, models.CASCADE, db_constraint=False, db_index=False)
    number = models.SmallIntegerField()
    data = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["segment", "number"], name="one_search_slices")]
