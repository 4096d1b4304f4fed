"""Budget counters: adding spend, rebuilding them from stored usage, and tracking which need alert evaluation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from zoneinfo import ZoneInfo

from django.db.models import F, Q

from runtab.core.budget import BudgetIndex
from runtab.core.tags import decode_tags
from tracker.accounts.project_lock import LockedProject, ProjectState
from tracker.budgets.models import COUNTER_SET_ID, Budget, Counter
from tracker.budgets.partition_usage import iterate_partitions, query_partition_usage
from tracker.budgets.partitions import get_partition, get_partition_start_us
from tracker.common.timestamps import HOUR_US, SLOT_US, now_us
from tracker.db import bulk
from tracker.db.planner_hints import NumericExpression
from tracker.runs.models import TOTAL_TOKENS
from tracker.runs.totals import TOTALS_COLUMNS, Totals, sum_totals
from tracker.usage.frames import Row, UsageFrame

# The expression for the amount spent, by budget unit, on any model with totals.
SPENT_EXPRESSIONS: dict[str, NumericExpression] = {"usd": F("cost_nanos"), "tokens": TOTAL_TOKENS}

# A budget with more partitions gets counters only for its recent periods, because inserting them takes long.
MAX_REBUILT_COUNTERS = 5000
_RECENT_SPEND_US = 2 * HOUR_US  # a period that ended within this time can still have calls in flight

KEY_COLUMNS = ("budget_id", "start_us", "agent", "user", "tag")
VALUE_COLUMNS = ("unevaluated_change_count", *TOTALS_COLUMNS)

# The ids of projects with a counter that needs alert evaluation, for use in a UNION. Reads only the partial index.
UNEVALUATED_PROJECT_IDS_SQL = (
    "SELECT (SELECT project_id FROM budgets_budget WHERE id = budget_id) "
    "FROM budgets_counter WHERE unevaluated_change_count > 0"
)

# The values of KEY_COLUMNS.
type CounterKey = tuple[int, int, str, str, str]
# The billing slot, agent, end user and encoded tags of some steps.
type SpendKey = tuple[int, str, str, str]
type Spend = Mapping[SpendKey, Iterable[Totals]]


@lru_cache(maxsize=64)
def get_budget_index(project: ProjectState) -> BudgetIndex[Budget]:
    """Return the project's budgets, cached per policy version."""
    return BudgetIndex(Budget.objects.filter(project_id=project.id))


def group_spend_by_counter(
    budgets: BudgetIndex[Budget], spend: Spend, delegated_spend: Spend, zone: ZoneInfo
) -> dict[CounterKey, Totals]:
    """Return the sum that each affected counter of `budgets` receives.

    `spend` is keyed by the agent that made the calls, and `delegated_spend` by each agent that enclosed it.
    """
    totals_by_key: defaultdict[CounterKey, list[Totals]] = defaultdict(list)
    sources = ((spend, budgets.find_covering), (delegated_spend, budgets.find_covering_sub_agents))
    for source, find_budgets in sources:
        for (slot_us, agent, user, encoded_tags), step_totals in source.items():
            tags = decode_tags(encoded_tags if budgets.tag_keys else "")
            covering_budgets = [budget for budget in find_budgets(agent, user, tags) if budget.period != "run"]
            if not covering_budgets:
                continue
            slot_totals = sum_totals(step_totals)
            for budget in covering_budgets:
                partition = get_partition(budget, slot_us, agent, user, tags, "", zone)
                if partition.start_us >= budget.counters_since_us:
                    key = (budget.counter_set_id, partition.start_us, partition.agent, partition.user, partition.tag)
                    totals_by_key[key].append(slot_totals)
    return {key: parts[0] if len(parts) == 1 else sum_totals(parts) for key, parts in totals_by_key.items()}


def add_spend(project: LockedProject, spend: Spend, delegated_spend: Spend) -> None:
    """Add the spend to the counters of every budget that covers it, and mark them for alert evaluation."""
    budgets = get_budget_index(project)
    if not budgets:
        return
    totals_by_key = group_spend_by_counter(budgets, spend, delegated_spend, project.zone)
    rows = [(*key, 1, *totals) for key, totals in totals_by_key.items() if any(totals)]
    bulk.increment_rows(Counter, KEY_COLUMNS, VALUE_COLUMNS, rows)


def rebuild_counters(project: LockedProject, budget: Budget) -> None:
    """Replace all of the budget's counters with values computed from the stored usage, and set `counters_since_us`."""
    budget.counters.delete()
    if budget.period == Budget.Period.RUN:
        return
    usage = query_partition_usage(budget, project)
    budget.counters_since_us, usage = select_counted_periods(budget, usage, project.zone)
    budget.save(update_fields=["counters_since_us"])
    bulk.insert_rows(Counter, (*KEY_COLUMNS, *VALUE_COLUMNS), list(iterate_counter_rows(budget, usage)))


def select_counted_periods(budget: Budget, usage: UsageFrame, zone: ZoneInfo) -> tuple[int, UsageFrame]:
    """Return the `counters_since_us` for a budget with this `usage`, and the rows that get a counter."""
    if budget.period == Budget.Period.TOTAL or len(usage) <= MAX_REBUILT_COUNTERS:
        return 0, usage
    since_us = get_partition_start_us(budget, now_us() - _RECENT_SPEND_US, zone)
    return since_us, usage.select(usage.keys[budget.period] >= since_us // SLOT_US)


def iterate_counter_rows(budget: Budget, usage: UsageFrame) -> Iterator[Row]:
    """Yield the `KEY_COLUMNS` and `VALUE_COLUMNS` of a counter for each row of `usage`."""
    for partition, totals in iterate_partitions(budget, usage):
        yield (budget.counter_set_id, partition.start_us, partition.agent, partition.user, partition.tag, 0, *totals)


def mark_current_counters_changed(project: LockedProject, budget: Budget, scope: Q) -> None:
    """Mark for alert evaluation the current period's counters that match `scope` and reach a threshold."""
    if not budget.thresholds:
        return
    counters = budget.counters.alias(spent=SPENT_EXPRESSIONS[budget.unit]).filter(
        scope,
        start_us=get_partition_start_us(budget, now_us(), project.zone),
        spent__gte=budget.limit * min(budget.thresholds) // 100,
    )
    counters.update(unevaluated_change_count=F("unevaluated_change_count") + 1)


def list_unevaluated_counters(project_id: int, max_count: int) -> list[Counter]:
    """Return up to `max_count` of the project's counters that need alert evaluation, with `budget` loaded."""
    # A subquery rather than a join, so that the planner starts from the partial index.
    counters = list(
        Counter.objects.raw(
            "SELECT * FROM budgets_counter WHERE unevaluated_change_count > 0 "
            "AND (SELECT project_id FROM budgets_budget WHERE id = budget_id) = %s LIMIT %s",
            [project_id, max_count],
        )
    )
    budgets = Budget.objects.alias(set_id=COUNTER_SET_ID).filter(
        project_id=project_id, set_id__in={counter.budget_id for counter in counters}
    )
    budgets_by_set_id = {budget.counter_set_id: budget for budget in budgets}
    for counter in counters:
        counter.budget = budgets_by_set_id[counter.budget_id]
    return counters


def delete_unevaluated_counters(project: LockedProject, budget: Budget) -> None:
    """Call this when `budget` stops using its counters, because alert evaluation requires a counter's budget."""
    budget.counters.filter(unevaluated_change_count__gt=0).delete()


def mark_counters_evaluated(project: LockedProject, counters: Iterable[Counter]) -> None:
    """Subtract the change count that each of `counters` was read with, so that later changes remain unevaluated."""
    ids_by_change_count: defaultdict[int, list[int]] = defaultdict(list)
    for counter in counters:
        ids_by_change_count[counter.unevaluated_change_count].append(counter.id)
    for change_count, counter_ids in ids_by_change_count.items():
        rows = Counter.objects.filter(id__in=counter_ids)
        rows.update(unevaluated_change_count=F("unevaluated_change_count") - change_count)
