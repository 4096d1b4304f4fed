"""Budget partitions: the units of spend to which a budget's limit applies separately."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from runtab.core.budget import split_tag
from runtab.core.tags import parse_tags
from tracker.budgets.models import Approval, Budget, BudgetVersion, Counter
from tracker.common.timestamps import SLOT_US, get_period_bounds, get_period_start
from tracker.db import bulk

parse_cached_tags = lru_cache(maxsize=4096)(parse_tags)  # its result must not be modified


class BudgetPartition(NamedTuple):
    """One period of a budget, with an agent, end user and tag if it is scoped by them; or one run of a `run` budget.

    A run with an `agent` or a `tag` stands for the steps of that sub-agent, or those with that tag.
    """

    start_us: int = 0
    agent: str = ""
    user: str = ""
    trace_id: str = ""
    tag: str = ""  # `key:value`

    @property
    def tags(self) -> Mapping[str, str]:
        return dict([split_tag(self.tag)]) if self.tag else {}

    @property
    def is_part_of_run(self) -> bool:
        return bool(self.trace_id and (self.agent or self.tag))


def get_partition_start_us(budget: Budget, at_us: int, zone: ZoneInfo) -> int:
    """Return the start of the budget's period that contains `at_us`, or 0 for a `run` or `total` budget."""
    if budget.period in ("run", "total"):
        return 0
    return get_period_start(budget.period, at_us // SLOT_US * SLOT_US, zone)


def get_partition(
    budget: Budget, at_us: int, agent: str, user: str, tags: Mapping[str, str], trace_id: str, zone: ZoneInfo
) -> BudgetPartition:
    """Return the partition of `budget` that counts a call billed at `at_us`, and charged to `agent`."""
    tag = budget.tag and select_tag(budget, tags)
    if budget.period == "run":
        return BudgetPartition(agent=agent, trace_id=trace_id, tag=tag)
    return BudgetPartition(
        start_us=get_partition_start_us(budget, at_us, zone),
        agent=agent if budget.agent else "",
        user=user if budget.user else "",
        tag=tag,
    )


def select_tag(budget: Budget, tags: Mapping[str, str]) -> str:
    """Return the one of `tags` that has the key of the budget's tag, or else the budget's tag."""
    key, _ = split_tag(budget.tag)
    return f"{key}:{tags[key]}" if key in tags else budget.tag


def get_reset_time_us(budget: Budget, partition: BudgetPartition, zone: ZoneInfo) -> int | None:
    """Return the end of the partition's period, or None for a `run` or `total` budget."""
    if budget.period in ("run", "total"):
        return None
    _, end_us = get_period_bounds(budget.period, partition.start_us, zone)
    return end_us


def get_approval_partition(approval: Approval) -> BudgetPartition:
    return BudgetPartition(approval.start_us, approval.agent, approval.user, approval.trace_id, approval.tag)


def get_counter_partition(counter: Counter) -> BudgetPartition:
    return BudgetPartition(counter.start_us, counter.agent, counter.user, tag=counter.tag)


def query_limits(partitions: Sequence[tuple[Budget, BudgetPartition]]) -> list[int]:
    """Return the limit of each partition, including the amounts granted for its budget's period and unit."""
    key_columns = ("budget_id", *BudgetPartition._fields)
    keys = [(budget.id, *partition) for budget, partition in partitions]
    rows = bulk.select_by_keys(Approval, ("granted", "version_id", *key_columns), key_columns, set(keys), "granted > 0")
    grants_by_key = defaultdict(list)
    for granted, version_id, *key_values in rows:
        grants_by_key[tuple(key_values)].append((granted, version_id))
    if not grants_by_key:
        return [budget.limit for budget, _ in partitions]

    versions = BudgetVersion.objects.in_bulk({version_id for _, version_id, *_ in rows if version_id})
    limits = []
    for (budget, _), key in zip(partitions, keys, strict=True):
        limit = budget.limit
        for granted, version_id in grants_by_key[key]:
            if _is_grant_applicable(budget, versions.get(version_id)):
                limit += granted
        limits.append(limit)
    return limits


def _is_grant_applicable(budget: Budget, version: BudgetVersion | None) -> bool:
    """Return whether a grant that was made under `version`, or under the current version, applies to `budget`."""
    if version is None:
        return not budget.is_earlier_version
    return (version.values["period"], version.values["unit"]) == (budget.period, budget.unit)
