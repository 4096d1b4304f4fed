"""The spend in each partition of a budget, computed from stored usage and not from its counters."""

from collections.abc import Iterator, Sequence
from functools import partial

from runtab.core.budget import ALL, EACH, BudgetIndex, matches_agent, split_tag
from tracker.accounts.project_lock import ProjectState
from tracker.budgets.models import Budget
from tracker.budgets.partitions import BudgetPartition
from tracker.columnar.arrays import Array, np
from tracker.columnar.cache import ColumnCache, get_cache
from tracker.runs.totals import TOTALS_COLUMNS, Totals
from tracker.usage.frames import NameSearch, UsageFrame, concatenate_frames
from tracker.usage.queries import STEP_DIMENSIONS, UsageFilter, query_frame
from tracker.usage.row_source import TAG_PREFIX

SPENT_COLUMNS = {"usd": ("cost_nanos",), "tokens": ("input_tokens", "output_tokens")}  # by budget unit


def query_partition_usage(
    budget: Budget,
    project: ProjectState,
    since_us: int | None = None,
    until_us: int | None = None,
    amount_columns: Sequence[str] = TOTALS_COLUMNS,
    *,
    search_text: str = "",
    cache: ColumnCache | None = None,
) -> UsageFrame:
    """Return a row for each partition of `budget` that has usage. It may be unsaved, but not a `run` budget.

    The frame has the field of the budget's period, unless that is `total`, and each field that it is scoped by.
    `search_text` must be part of a partition's agent, end user or tag, in any letter case.
    """
    tag_key, tag_value = split_tag(budget.tag)
    scope = {"agent": budget.agent, "user": budget.user, TAG_PREFIX + tag_key: tag_value}
    scope = {field: value for field, value in scope.items() if value != ALL}
    patterns = {
        field for field, value in scope.items() if value == EACH or (field == "agent" and budget.matches_prefix)
    }
    filters = UsageFilter(value_sets={field: [value] for field, value in scope.items() if field not in patterns})
    fields = [*scope] if budget.period == Budget.Period.TOTAL else [budget.period, *scope]
    cache = cache or get_cache()
    search = NameSearch(search_text, includes_tag_keys=True)

    def query_dimensions(dimensions: Sequence[str]) -> UsageFrame:
        bounds = (since_us, until_us)
        return query_frame(
            project, *bounds, fields, amount_columns, dimensions=dimensions, filters=filters, search=search, cache=cache
        )

    usage = query_dimensions(STEP_DIMENSIONS)
    if search_text and not scope:  # its partitions have no names
        return usage.select(slice(0))
    if BudgetIndex([budget]).covers_sub_agents and len(delegated := query_dimensions(["delegated"])):
        usage = concatenate_frames([usage, delegated]).sum_groups()
    for field in patterns:
        codes = usage.keys[field]
        if field == "agent":
            usage = usage.select(cache.get_dictionary(field).match_predicate(codes, partial(matches_agent, budget)))
        else:
            usage = usage.select(codes != 0)  # spend with no end user, or no such tag, is outside the budget
    return usage


def compute_spent(budget: Budget, usage: UsageFrame) -> Array:
    """Return each row's amount in the budget's unit."""
    spent: Array = np.sum([usage.amounts[column] for column in SPENT_COLUMNS[budget.unit]], axis=0)
    return spent


def iterate_partitions(budget: Budget, usage: UsageFrame) -> Iterator[tuple[BudgetPartition, Totals]]:
    """Yield each row of a `query_partition_usage` that has every column of the totals."""
    tag_key, _ = split_tag(budget.tag)
    key_length = len(usage.keys)
    for row in usage.iterate_rows():
        keys = dict(zip(usage.keys, row, strict=False))
        tag = tag_key and f"{tag_key}:{keys[TAG_PREFIX + tag_key]}"
        partition = BudgetPartition(keys.get(budget.period, 0), keys.get("agent", ""), keys.get("user", ""), tag=tag)
        yield partition, Totals.from_columns(row[key_length:])
