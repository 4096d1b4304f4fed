"""Usage rollups, the deltas that have not been merged into them yet, and the tags that they are grouped by."""

from django.db import models

from tracker.accounts.models import Project
from tracker.db.indexes import SqliteCoveringIndex
from tracker.runs.models import TotalsModel


class UsageModel(TotalsModel):
    """The usage in one time bucket that has the same values in every key column."""

    class Dimension(models.TextChoices):
        # MODEL and TOOL together count every step exactly once.
        MODEL = "model"
        TOOL = "tool"  # has a histogram of durations, in microseconds
        # The sum of those two, in a cuboid that does not distinguish them.
        STEP = "step"
        # Counts a sub-agent's steps again for each enclosing agent. Budget counters are rebuilt from it.
        DELEGATED = "delegated"
        # Whole runs, by start time and outcome. Has a histogram of run costs.
        RUN = "run"

    project = models.ForeignKey(Project, models.DO_NOTHING, db_constraint=False, db_index=False)
    dimension = models.TextField(choices=Dimension)
    start_us = models.BigIntegerField()
    agent = models.TextField()
    name = models.TextField()  # the model, the tool or the run's outcome
    provider = models.TextField(blank=True, db_default="")
    user = models.TextField(blank=True, db_default="")
    tags = models.TextField(blank=True, db_default="")  # as `runtab.core.tags` encodes them
    runs = models.BigIntegerField()
    histogram = models.TextField(blank=True)

    class Meta:
        abstract = True


class UsageDelta(UsageModel):
    """A signed change to one slot. The ledger appends it, and a worker merges it into the rollups.

    Queries read deltas as well as rollups, so results are exact however far the workers lag.
    """

    class Meta:
        indexes = [models.Index("project", "id", name="usage_delta_by_project")]


class Rollup(UsageModel):
    """The merged usage of one slot, day or month. The key columns that its cuboid omits are empty."""

    class Grain(models.IntegerChoices):
        SLOT = 1
        # Days and months follow the project's time zone.
        DAY = 2
        MONTH = 3

    grain = models.SmallIntegerField(choices=Grain)
    cuboid = models.SmallIntegerField(db_default=0)  # the id of one of `cuboids.CUBOIDS`
    # Stands for the name, provider, user and tags in the index, since they may exceed PostgreSQL's limit on an entry.
    key_hash = models.IntegerField(db_default=0)

    class Meta:
        indexes = [
            SqliteCoveringIndex(
                fields=["project", "cuboid", "grain", "dimension", "start_us", "agent", "key_hash"],
                covered_fields=["name", "provider", "user", "tags", "cost_nanos", "model_calls", "tool_calls"],
                name="rollup_by_key",
            )
        ]


class TagKey(models.Model):
    """A tag key that the project's steps have had. Plain tags count as the values of the empty key."""

    project = models.ForeignKey(Project, models.CASCADE, db_index=False)
    key = models.TextField(blank=True)
    day = models.IntegerField()  # when it was first seen, in days since the epoch
    value_count = models.IntegerField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "key"], name="one_tag_key")]


class TagValue(models.Model):
    project = models.ForeignKey(Project, models.DO_NOTHING, db_constraint=False, db_index=False)
    key = models.TextField(blank=True)
    value = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "key", "value"], name="one_tag_value")]
