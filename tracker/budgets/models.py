"""Budgets and their versions, counters, holds, approvals and stopped runs."""

from copy import copy

from django.db import models
from django.db.models import F, Q
from django.db.models.functions import Coalesce

from runtab.core.budget import ALL, EACH, split_tag
from runtab.core.money import format_amount
from runtab.core.names import MAX_NAME_LENGTH
from tracker.accounts.models import Project
from tracker.runs.models import TOTAL_TOKENS, TotalsModel
from tracker.runs.totals import Totals

DEFAULT_PAUSE_TIMEOUT_S = 600
COUNTER_SET_ID = Coalesce("counter_owner_id", "id", output_field=models.BigIntegerField())  # `Budget.counter_set_id`


def default_thresholds() -> list[int]:
    return [80, 100]


class UndeletedBudgetManager(models.Manager["Budget"]):
    def get_queryset(self) -> models.QuerySet[Budget]:
        return super().get_queryset().filter(deleted_at=None)


class Budget(models.Model):
    """A limit in dollars or tokens per period, and the action to take when it is reached.

    `agent`, `user` and `tag` define its scope. The first two are a name, `ALL` or `EACH`. `tag` is `ALL`, or a key and
    a value, which may be `EACH`.
    """

    class Period(models.TextChoices):
        RUN = "run"
        HOUR = "hour"
        DAY = "day"
        WEEK = "week"
        MONTH = "month"
        TOTAL = "total"

    class Unit(models.TextChoices):
        USD = "usd"
        TOKENS = "tokens"

    class Action(models.TextChoices):
        ALERT = "alert"
        STOP = "stop"
        PAUSE = "pause"

    class OnOutage(models.TextChoices):
        STOP = "stop"
        CONTINUE = "continue"

    # The fields that determine which spend is counted, and in which partitions.
    COUNTER_FIELDS = ("agent", "user", "tag", "sub_agents", "matches_prefix", "period")
    # The fields whose earlier values are kept, for the periods and runs that finished under them.
    VERSIONED_FIELDS = (*COUNTER_FIELDS, "unit", "limit", "action", "overrides_id")

    IS_PLACEHOLDER = Q(deleted_at__isnull=False, versions=None)  # see `counter_staging`

    is_earlier_version = False  # set on the copies that `BudgetVersion` builds

    project = models.ForeignKey(Project, models.CASCADE, related_name="budgets")
    name = models.CharField(max_length=MAX_NAME_LENGTH, blank=True, default="")  # unique in the project, if it is set
    agent = models.CharField(max_length=MAX_NAME_LENGTH, blank=True)
    user = models.CharField(max_length=MAX_NAME_LENGTH, blank=True)
    tag = models.TextField(blank=True, default="")
    # The default budget that does not apply within this one's scope. Its counters still include that spend.
    overrides = models.ForeignKey("self", models.SET_NULL, null=True, blank=True, related_name="+")
    # The defaults are the meaning of a budget that was stored without these fields. `services` sets them.
    sub_agents = models.BooleanField(default=False)  # an agent is also charged for the calls of its sub-agents
    matches_prefix = models.BooleanField(default=False)  # `agent` is a prefix followed by `EACH`
    period = models.CharField(max_length=10, choices=Period)
    unit = models.CharField(max_length=10, choices=Unit)
    limit = models.BigIntegerField()  # nanodollars or tokens
    action = models.CharField(max_length=10, choices=Action, default=Action.ALERT)
    on_outage = models.CharField(max_length=10, choices=OnOutage, default=OnOutage.STOP)
    thresholds = models.JSONField(default=default_thresholds)  # percentages of the limit that raise an alert
    pause_timeout_s = models.IntegerField(default=DEFAULT_PAUSE_TIMEOUT_S)
    # The placeholder under which its counters were staged, if they were.
    counter_owner = models.ForeignKey("self", models.SET_NULL, null=True, blank=True, related_name="+")
    counters_since_us = models.BigIntegerField(db_default=0, default=0)  # an earlier period has no counters
    created_at = models.DateTimeField(auto_now_add=True)
    deleted_at = models.DateTimeField(null=True, blank=True)  # the row remains, for its history and for links to it

    objects = UndeletedBudgetManager()
    with_deleted = models.Manager()  # noqa: DJ012 (a manager, which the rule takes for a field)

    def __str__(self) -> str:
        return f"{self.description} ({self.name})" if self.name else self.description

    @property
    def description(self) -> str:
        return f"{self.format_amount(self.limit)} {self.period_label} for {self.scope_label}"

    @property
    def period_label(self) -> str:
        return "in total" if self.period == self.Period.TOTAL else f"per {self.period}"

    @property
    def scope_label(self) -> str:
        agent = {ALL: "the project", EACH: "each agent"}.get(self.agent, self.agent)
        if self.matches_prefix:
            agent = f"each agent named {agent}"
        user_suffix = {ALL: "", EACH: ", each end user"}.get(self.user, f", end user {self.user}")
        if not self.tag:
            return agent + user_suffix
        key, value = split_tag(self.tag)
        tag = f"each {key}" if value == EACH else f"tag {self.tag}"
        return (tag if self.agent == ALL else f"{agent}, {tag}") + user_suffix

    @property
    def is_partitioned(self) -> bool:
        """Whether the limit applies separately to several agents, end users or tag values."""
        return self.matches_prefix or EACH in (self.agent, self.user, split_tag(self.tag)[1])

    @property
    def allows_exceptions(self) -> bool:
        return self.is_partitioned or self.period == self.Period.RUN

    @property
    def is_blocking(self) -> bool:
        return self.action != self.Action.ALERT

    @property
    def counter_definition(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in self.COUNTER_FIELDS)

    @property
    def counter_set_id(self) -> int:
        """The `Counter.budget_id` of its counters."""
        return self.counter_owner_id or self.id

    @property
    def counters(self) -> models.QuerySet[Counter]:
        return Counter.objects.filter(budget_id=self.counter_set_id)

    def find_threshold(self, spent: int, limit: int) -> int:
        """Return the highest threshold, in percent of `limit`, that `spent` has reached, or 0."""
        return max((percent for percent in self.thresholds if 100 * spent >= percent * limit), default=0)

    def format_amount(self, amount: int) -> str:
        """Format `amount`, which is in this budget's unit, for display."""
        return format_amount(amount, self.unit)

    def get_spent(self, totals: Totals) -> int:
        """Return the amount of `totals` in this budget's unit."""
        return totals.cost_nanos if self.unit == self.Unit.USD else totals.tokens


class BudgetVersion(models.Model):
    """The values that a budget's `VERSIONED_FIELDS` had, from the end of its previous version up to `until_us`."""

    budget = models.ForeignKey(Budget, models.CASCADE, related_name="versions")
    values = models.JSONField()
    exists = models.BooleanField()  # False for the time before the budget was created
    until_us = models.BigIntegerField()
    last_run_id = models.BigIntegerField()  # the highest run id at `until_us`

    class Meta:
        ordering = ["id"]

    def build_budget(self, current: Budget) -> Budget:
        """Return a copy of `current`, its budget, with this version's values. The copy must not be saved."""
        budget = copy(current)
        budget.is_earlier_version = True
        budget.tag = ALL  # `values` omits these two if it was stored without them
        budget.overrides_id = None
        for name, value in self.values.items():
            setattr(budget, name, value)
        return budget


class Counter(TotalsModel):
    """The totals of one budget partition: a period, with an agent, end user and tag if the budget is scoped by them.

    A `run` budget has no counters: it reads the run's totals.
    """

    budget = models.ForeignKey(Budget, models.CASCADE, related_name="+", db_index=False)  # or its `counter_owner`
    start_us = models.BigIntegerField()
    agent = models.TextField(blank=True)
    user = models.TextField(blank=True)
    tag = models.TextField(blank=True, default="")
    # The number of updates since alert rules were last evaluated for this counter.
    unevaluated_change_count = models.BigIntegerField(default=0)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["budget", "start_us", "agent", "user", "tag"], name="one_counter")
        ]
        indexes = [
            models.Index("id", name="counter_unevaluated", condition=Q(unevaluated_change_count__gt=0)),
            # Only a budget for each end user has so many counters in a period that sorting them is slow.
            *(
                models.Index("budget", F("start_us").desc(), spent.desc(), "id", name=name, condition=Q(user__gt=""))
                for name, spent in (("counter_by_cost", F("cost_nanos")), ("counter_by_tokens", TOTAL_TOKENS))
            ),
        ]


class Hold(models.Model):
    """Money and tokens reserved for one call in flight, identified by the trace id and span id of its step."""

    class Kind(models.TextChoices):
        MODEL = "model"
        TOOL = "tool"

    project = models.ForeignKey(Project, models.CASCADE, db_constraint=False, db_index=False)
    trace_id = models.CharField(max_length=32)
    span_id = models.CharField(max_length=16)
    kind = models.CharField(max_length=10, choices=Kind, default=Kind.MODEL)
    agent = models.TextField()
    enclosing_agents = models.TextField(blank=True, default="")  # as `runs.enclosing_agents` encodes them
    user = models.TextField(blank=True)
    tags = models.TextField(blank=True, db_default="")  # as `core.tags` encodes them
    limit_ids = models.TextField(blank=True, default="")  # of the shared limits that it counts in, separated by spaces
    cost_nanos = models.BigIntegerField()
    tokens = models.BigIntegerField()
    billed_us = models.BigIntegerField()
    expires_us = models.BigIntegerField()
    ttl_us = models.BigIntegerField()  # a renewal sets `expires_us` to the current time plus this
    step_json = models.TextField()  # the step to record, with the held usage as an estimate, if the hold expires

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "trace_id", "span_id"], name="one_hold")]


class OldestWaiter(models.Model):
    """The call that has waited longest for other holds in one budget partition."""

    budget = models.ForeignKey(Budget, models.CASCADE, db_index=False)
    partition_key = models.TextField()
    span_id = models.CharField(max_length=16)
    since_us = models.BigIntegerField()
    expires_us = models.BigIntegerField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["budget", "partition_key"], name="one_oldest_waiter")]


class SharedLimitCounter(models.Model):
    """The settled calls under one limit in code, since it was shared with another process."""

    project = models.ForeignKey(Project, models.CASCADE, db_constraint=False, db_index=False)
    trace_id = models.CharField(max_length=32)
    limit_id = models.CharField(max_length=16)
    cost_nanos = models.BigIntegerField()
    tokens = models.BigIntegerField()
    steps = models.BigIntegerField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "trace_id", "limit_id"], name="one_limit_counter")]


class PublishedContext(models.Model):
    """The `RunContext` of a step whose `traceparent` was read, for the processes that continue the run from it."""

    project = models.ForeignKey(Project, models.CASCADE, db_constraint=False, db_index=False)
    trace_id = models.CharField(max_length=32)
    span_id = models.CharField(max_length=16)
    context_json = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "trace_id", "span_id"], name="one_context")]


class ServerHeartbeat(models.Model):
    """A single row: the latest continuous time range in which a hold could have been renewed."""

    since_us = models.BigIntegerField()
    until_us = models.BigIntegerField()


class Approval(models.Model):
    """A request to raise the limit of one partition of a `pause` budget, shared by all calls paused in it."""

    class Status(models.TextChoices):
        PENDING = "pending"
        GRANTED = "granted"
        DENIED = "denied"
        EXPIRED = "expired"  # not decided before `expires_us`
        WITHDRAWN = "withdrawn"  # its call no longer waits for it
        UNDONE = "undone"  # it was granted or denied, and that decision was reversed

    project = models.ForeignKey(Project, models.CASCADE, related_name="approvals")
    budget = models.ForeignKey(Budget, models.CASCADE, related_name="approvals", db_index=False)
    # The version of the budget under which it was requested, or None for the current one.
    version = models.ForeignKey(BudgetVersion, models.CASCADE, null=True, related_name="+")
    # The fields of the exhausted `BudgetPartition`, whose limit a grant raises.
    start_us = models.BigIntegerField()
    agent = models.TextField(blank=True)
    user = models.TextField(blank=True)
    trace_id = models.CharField(max_length=32, blank=True)
    tag = models.TextField(blank=True, default="")

    # The first call that was paused, and the balance at that time in the budget's unit.
    call_agent = models.TextField()
    call_user = models.TextField(blank=True, default="")
    call_trace_id = models.CharField(max_length=32)
    call_name = models.TextField()
    limit = models.BigIntegerField()
    spent = models.BigIntegerField()
    needed = models.BigIntegerField()
    created_us = models.BigIntegerField()
    expires_us = models.BigIntegerField()

    status = models.CharField(max_length=10, choices=Status, default=Status.PENDING)
    granted = models.BigIntegerField(default=0)
    decided_by = models.TextField(blank=True)
    decided_us = models.BigIntegerField(null=True)

    class Meta:
        indexes = [
            models.Index("budget", "start_us", "agent", "user", "trace_id", name="approval_by_partition"),
            models.Index("expires_us", name="approval_pending", condition=Q(status="pending")),
        ]

    @property
    def shortfall(self) -> int:
        """The amount that the first paused call lacked when it was paused."""
        return self.spent + self.needed - self.limit

    @property
    def end_user(self) -> str:
        return self.user or self.call_user

    @property
    def requested_budget(self) -> Budget:
        """The budget with the values that it had at the time of the request, including the unit of the amounts."""
        return self.version.build_budget(self.budget) if self.version else self.budget


class StoppedRun(models.Model):
    """A run whose next model or tool call is rejected."""

    class Reason(models.TextChoices):
        STOPPED = "stopped"  # by a user or an API key
        LOOP = "loop"  # by loop detection

    project = models.ForeignKey(Project, models.CASCADE, related_name="stopped_runs", db_index=False)
    trace_id = models.CharField(max_length=32)
    reason = models.CharField(max_length=10, choices=Reason, default=Reason.STOPPED)
    stopped_by = models.TextField()
    stopped_us = models.BigIntegerField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "trace_id"], name="one_stop")]
