"""The results of the savings analysis. They hold no content, and are replaced whenever their runs change."""

from django.db import models

from tracker.accounts.models import Project

ALL_AGENTS = ""  # the `agent` and `root_agent` of a `TokenUsage` that sums those of a whole project


class SavingKind(models.TextChoices):
    LOOPS = "loops"
    FAILED_RUNS = "failed_runs"
    OVERSIZED_RESULTS = "oversized_results"
    UNUSED_TOOLS = "unused_tools"
    UNREAD_CACHE_WRITES = "unread_cache_writes"
    UNCACHED_PREFIXES = "uncached_prefixes"


class ProjectDay(models.Model):
    """The sum of one local day's `AgentDay` rows."""

    project = models.ForeignKey(Project, models.CASCADE, db_index=False)
    day_us = models.BigIntegerField()
    fingerprint = models.TextField(blank=True)  # of the rollups of its runs, once every agent is up to date
    agent_count = models.IntegerField()
    analyzed_nanos = models.BigIntegerField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "day_us"], name="one_project_day")]


class DayRow(models.Model):
    """A row about the runs that `root_agent` started on one local day. Such runs are analyzed together."""

    project = models.ForeignKey(Project, models.CASCADE, db_index=False)
    day_us = models.BigIntegerField()
    root_agent = models.TextField(blank=True)

    class Meta:
        abstract = True


class AgentDay(DayRow):
    fingerprint = models.TextField()  # of the rollups of the runs, when they were analyzed
    analyzed_nanos = models.BigIntegerField()  # less than their cost, if they have too many steps
    repeat_after_us = models.BigIntegerField()  # the job does not analyze them again before this time

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "day_us", "root_agent"], name="one_agent_day")]


class AnalysisResult(DayRow):
    """A result about the steps of one agent: the root agent or a sub-agent."""

    agent = models.TextField(blank=True)

    class Meta:
        abstract = True
        indexes = [
            models.Index("project", "day_us", "root_agent", name="%(class)s_by_day"),
            models.Index("project", "agent", "day_us", name="%(class)s_by_agent"),
        ]


class Finding(AnalysisResult):
    """The sum of the `StepSaving` values with the same kind, subject and variant."""

    kind = models.TextField(choices=SavingKind)
    subject = models.TextField(blank=True)
    variant = models.TextField(blank=True)
    run_count = models.BigIntegerField()
    call_count = models.BigIntegerField()
    tokens = models.BigIntegerField()
    saving_nanos = models.BigIntegerField()  # if only this change is made
    fee_nanos = models.BigIntegerField()
    inferred_nanos = models.BigIntegerField()  # the part of `saving_nanos` that rests on no content
    marginal_nanos = models.BigIntegerField()  # what it adds to the kinds before it in `SavingKind`
    examples_json = models.TextField()  # the saving, trace id and span id of the runs that save the most
    top_example_nanos = models.BigIntegerField()


class ToolUse(AnalysisResult):
    """The tools that an agent called, which are therefore not unused in any period that includes this day."""

    names_json = models.TextField()


class TokenUsage(AnalysisResult):
    """An agent's analyzed spend on one model, in calls whose input sizes are in the same price tier."""

    model = models.TextField(blank=True)  # empty for spend that cannot be priced on another model
    size_class = models.SmallIntegerField()
    call_count = models.BigIntegerField(default=0)
    input_tokens = models.BigIntegerField(default=0)
    cache_read_tokens = models.BigIntegerField(default=0)
    cache_write_tokens = models.BigIntegerField(default=0)
    cache_write_1h_tokens = models.BigIntegerField(default=0)
    output_tokens = models.BigIntegerField(default=0)
    max_input_tokens = models.BigIntegerField(default=0)
    cost_nanos = models.BigIntegerField(default=0)


class StoredRanking(models.Model):
    """A project's recommendations for one period, which would take too long to rank in a request."""

    project = models.ForeignKey(Project, models.CASCADE, db_index=False)
    since_us = models.BigIntegerField()
    until_us = models.BigIntegerField()
    fingerprint = models.TextField()  # of the period's `ProjectDay` rows
    repeat_after_us = models.BigIntegerField()
    ranking_json = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "since_us", "until_us"], name="one_stored_ranking")]
