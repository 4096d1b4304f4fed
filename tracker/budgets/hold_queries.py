"""Reads for hold decisions, and the sums of held amounts. Written in SQL because every paid call waits for them."""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import NamedTuple
from zoneinfo import ZoneInfo

from django.db.models import QuerySet

from runtab.core.budget import BudgetBalance, HoldAmount, split_tag
from runtab.core.protocol import MAX_LIMIT, MAX_TIME_US, HoldRequest
from runtab.core.tags import Tags, decode_tags, encode_tag, merge_tags
from tracker.accounts.project_lock import ProjectState
from tracker.budgets import counters
from tracker.budgets.hold_waiters import build_precedence_query
from tracker.budgets.models import Budget, Hold
from tracker.budgets.partitions import BudgetPartition, get_reset_time_us
from tracker.budgets.run_partitions import query_run_totals
from tracker.db import bulk, sql
from tracker.db.planner_hints import build_lookup_join, build_prefix_match
from tracker.runs.enclosing_agents import decode_agents, encode_search_text
from tracker.runs.models import Run, Step
from tracker.runs.totals import ZERO_TOTALS

_HOLD_COLUMN_BY_UNIT = {"usd": "cost_nanos", "tokens": "tokens"}

# Whether a hold counts in a partition. The placeholders take the fields of _HoldFilter, as parameters or as columns.
_HOLD_IN_PARTITION_SQL = (
    "{} IN ('', \"user\") AND billed_us >= {} AND billed_us < {} "
    "AND ({} IN ('', agent) OR REPLACE(enclosing_agents, {}, '') <> enclosing_agents) AND {} IN ('', trace_id)"
)


class _HoldFilter(NamedTuple):
    """The holds of one partition. An empty string matches any value."""

    user: str
    since_us: int
    until_us: int
    agent: str
    enclosing_agent_text: str  # also matches the holds whose `enclosing_agents` contain this, unless it is empty
    trace_id: str


class HoldContext(NamedTuple):
    """The stored state of a requested call. A field is None if its hold, step or run does not exist."""

    agent_exists: bool
    hold_cost_nanos: int | None = None
    hold_tokens: int | None = None
    step_status: str | None = None
    step_billed_us: int | None = None
    run_agent: str | None = None
    run_user: str | None = None
    run_cost_nanos: int | None = None
    run_tokens: int | None = None


class HeldIncrement(NamedTuple):
    """The state of a partition, in its budget's unit, counting only the holds after some id."""

    has_waiter: bool
    spent: int
    held: int
    last_hold_id: int  # the highest id of the project's holds that were read, or 0


def load_hold_contexts(project: ProjectState, requests: Sequence[HoldRequest]) -> list[HoldContext]:
    """Load the agent, hold, step and run that each of `requests` refers to, in one statement."""
    columns = ("id", "project_id", "agent", "trace_id", "span_id")
    inputs = [
        (index, project.id, request["agent"], request["trace_id"], request["id"])
        for index, request in enumerate(requests)
    ]
    outputs = (
        "column1, a.id IS NOT NULL, h.cost_nanos, h.tokens, s.status, s.billed_us, "
        'r.agent, r."user", r.cost_nanos, r.input_tokens + r.output_tokens'
    )
    rows = bulk.select_from_rows(Hold, columns, inputs, outputs, _build_context_joins())
    return [HoldContext._make(row[1:]) for row in sorted(rows)]


def query_ancestor_agents(project: ProjectState, request: HoldRequest) -> set[str]:
    """Return the agents and the enclosing agents of the request's stored `ancestors`."""
    steps = _filter_ancestors(project, request).filter(agent_origin__gt=0)
    rows = steps.values_list("agent", "enclosing_agents")
    return {name for agent, enclosing_agents in rows for name in (agent, *decode_agents(enclosing_agents))}


def query_ancestor_tags(project: ProjectState, request: HoldRequest) -> Tags:
    """Return the tags of the request's stored `ancestors`. For each key, the one that started last has precedence."""
    steps = _filter_ancestors(project, request)
    return decode_tags(reduce(merge_tags, (tags for _, tags in sorted(steps.values_list("started_us", "tags"))), ""))


def query_ancestor_user(project: ProjectState, request: HoldRequest) -> str:
    """Return the end user of the last to start of the request's stored `ancestors` that have one, or ""."""
    rows = _filter_ancestors(project, request).exclude(user="").values_list("started_us", "user")
    _, user = max(rows, default=(0, ""))
    return user


def query_balance(
    project: ProjectState, budget: Budget, partition: BudgetPartition, request: HoldRequest, context: HoldContext
) -> BudgetBalance:
    """Return the partition's balance relative to `request`, in one statement. Its limit excludes grants."""
    is_usd = budget.unit == Budget.Unit.USD
    hold_column = _HOLD_COLUMN_BY_UNIT[budget.unit]
    conditions, condition_params = _build_partition_condition(budget, partition, project.zone)

    spent_params: list[object]
    if budget.period == Budget.Period.RUN:
        spent_sql = "%s"
        spent_params = [(context.run_cost_nanos if is_usd else context.run_tokens) or 0]
        if partition.is_part_of_run:
            spent_params = [budget.get_spent(query_run_totals(project.id, [partition]).get(partition, ZERO_TOTALS))]
        # Implied by the other conditions, but lets the planner use the unique index.
        conditions += " AND trace_id = %s"
        condition_params.append(partition.trace_id)
    else:
        spent_sql, spent_params = build_spent_query(project, budget, partition)

    # Holds that the call cannot wait for count as spent: those of its ancestors and of its caller's open streams. So do
    # those of other tools, because a tool's fixed price is never released and it may be waiting for an ancestor.
    committed_conditions = []
    committed_params: list[object] = []
    if ancestor_ids := request["ancestors"]:
        is_ancestor = f"trace_id = %s AND span_id IN ({sql.repeat_placeholder(len(ancestor_ids))})"
        committed_conditions.append(f"({is_ancestor}) OR (kind = %s AND tokens = 0)")
        committed_params += [request["trace_id"], *ancestor_ids, Hold.Kind.TOOL.value]
    if stream_ids := request["open_streams"]:
        committed_conditions.append(f"span_id IN ({sql.repeat_placeholder(len(stream_ids))})")
        committed_params += stream_ids
    committed_sql = "0"
    if committed_conditions:
        committed_sql = f"SUM({hold_column}) FILTER (WHERE {' OR '.join(committed_conditions)})"

    precedence_sql, precedence_params = build_precedence_query(budget, partition, request["waited_s"], request["id"])
    [row] = sql.run_prepared_query(
        f"SELECT ({precedence_sql}), ({spent_sql}), {committed_sql}, SUM({hold_column}) FROM budgets_hold "
        f"WHERE project_id = %s AND {conditions}",
        [*precedence_params, *spent_params, *committed_params, project.id, *condition_params],
    )
    is_preceded, spent, committed, held = (int(value or 0) for value in row)
    return BudgetBalance(
        unit=budget.unit,
        limit=budget.limit,
        spent=spent + committed,
        held=MAX_LIMIT if is_preceded else held - committed,  # whatever is free is kept for the older call
        can_pause=budget.action == Budget.Action.PAUSE,
    )


def queue_held_increment(
    project: ProjectState, budget: Budget, partition: BudgetPartition, after_hold_id: int
) -> Callable[[], HeldIncrement]:
    """Queue a read of the partition of a budget that has counters, and of only the holds after `after_hold_id`."""
    waiter_sql, waiter_params = build_precedence_query(budget, partition, waited_s=0, span_id="")
    spent_sql, spent_params = build_spent_query(project, budget, partition)
    conditions, condition_params = _build_partition_condition(budget, partition, project.zone)
    get_rows = sql.queue_query(
        f"SELECT ({waiter_sql}), ({spent_sql}), SUM({_HOLD_COLUMN_BY_UNIT[budget.unit]}) FILTER (WHERE {conditions}), "
        "MAX(id) FROM budgets_hold WHERE id > %s AND project_id + 0 = %s",
        [*waiter_params, *spent_params, *condition_params, after_hold_id, project.id],
    )

    def get_increment() -> HeldIncrement:
        [row] = get_rows()
        has_waiter, spent, held, last_hold_id = (int(value or 0) for value in row)
        return HeldIncrement(bool(has_waiter), spent, held, last_hold_id)

    return get_increment


def build_spent_query(project: ProjectState, budget: Budget, partition: BudgetPartition) -> sql.Fragment:
    """Return a scalar subquery for the spend of a period's partition or of a whole run, in the budget's unit."""
    column = "cost_nanos" if budget.unit == Budget.Unit.USD else "input_tokens + output_tokens"
    if trace_id := partition.trace_id:
        return f"SELECT {column} FROM runs_run WHERE project_id + 0 = %s AND trace_id = %s", [project.id, trace_id]
    counter_key = sql.quote_columns(counters.KEY_COLUMNS)
    return (
        f"SELECT {column} FROM budgets_counter WHERE ({counter_key}) = (%s, %s, %s, %s, %s)",
        [budget.counter_set_id, partition.start_us, partition.agent, partition.user, partition.tag],
    )


def build_held_query(
    project: ProjectState, budget: Budget, partition: BudgetPartition, after_hold_id: int
) -> sql.Fragment:
    """Return a scalar subquery for the sum of a run's holds, or of a period's holds after `after_hold_id`."""
    conditions, params = _build_partition_condition(budget, partition, project.zone)
    select_sql = f"SELECT SUM({_HOLD_COLUMN_BY_UNIT[budget.unit]}) FROM budgets_hold WHERE {conditions}"
    if partition.trace_id:
        return f"{select_sql} AND project_id = %s AND trace_id = %s", [*params, project.id, partition.trace_id]
    return f"{select_sql} AND project_id + 0 = %s AND id > %s", [*params, project.id, after_hold_id]


def query_held_amounts(partitions: Sequence[tuple[Budget, BudgetPartition]], zone: ZoneInfo) -> list[int]:
    """Return the amount held in each partition, in its budget's unit. All budgets must belong to one project."""
    filter_rows = [
        (index, *_build_hold_filter(budget, partition, zone), _encode_partition_tag(partition))
        for index, (budget, partition) in enumerate(partitions)
        if budget.period != Budget.Period.RUN or partition.trace_id
    ]
    if not filter_rows:
        return [0] * len(partitions)
    first_budget, _ = partitions[0]
    row_sql = f"({sql.repeat_placeholder(2 + len(_HoldFilter._fields))})"
    conditions = _HOLD_IN_PARTITION_SQL.format("column2", "column3", "column4", "column5", "column6", "column7")
    conditions += " AND (column8 = '' OR REPLACE(tags, column8, '') <> tags)"
    rows = sql.run_query(
        "SELECT column1, SUM(cost_nanos), SUM(tokens) "
        f"FROM budgets_hold CROSS JOIN (VALUES {', '.join([row_sql] * len(filter_rows))}) AS filters "
        f"WHERE project_id = %s AND {conditions} GROUP BY column1",
        [*(value for filter_row in filter_rows for value in filter_row), first_budget.project_id],
    )
    amounts = {index: HoldAmount(int(cost_nanos), int(tokens)) for index, cost_nanos, tokens in rows}
    return [amounts.get(index, HoldAmount()).get_in_unit(budget.unit) for index, (budget, _) in enumerate(partitions)]


@cache
def _build_context_joins() -> str:
    """Return the joins of `load_hold_contexts`. `+ 0` selects the index on trace ids, not one of the project's."""
    joins = (
        ("runs_agent", "a", "a.project_id = column2 AND a.name = column3"),
        ("budgets_hold", "h", "h.project_id = column2 AND h.trace_id = column4 AND h.span_id = column5"),
        ("runs_run", "r", "r.project_id + 0 = column2 AND r.trace_id = column4"),
        ("runs_step", "s", f"{build_prefix_match('s.run_id', 'r.id')} AND s.span_id = column5"),
    )
    return " ".join(build_lookup_join(*join) for join in joins)


def _build_partition_condition(budget: Budget, partition: BudgetPartition, zone: ZoneInfo) -> sql.Fragment:
    """Return the SQL condition that a hold counts in the partition, and its parameters."""
    condition = _HOLD_IN_PARTITION_SQL.format(*["%s"] * len(_HoldFilter._fields))
    params: list[object] = [*_build_hold_filter(budget, partition, zone)]
    if partition.tag:
        condition += " AND REPLACE(tags, %s, '') <> tags"
        params.append(_encode_partition_tag(partition))
    return condition, params


def _filter_ancestors(project: ProjectState, request: HoldRequest) -> QuerySet[Step]:
    run_ids = Run.objects.filter_by_trace_ids(project.id, request["trace_id"]).values("id")
    return Step.objects.filter(run_id__in=run_ids, span_id__in=request["ancestors"])


def _encode_partition_tag(partition: BudgetPartition) -> str:
    """Return the text that the `tags` of the partition's holds contain."""
    return partition.tag and encode_tag(*split_tag(partition.tag))


def _build_hold_filter(budget: Budget, partition: BudgetPartition, zone: ZoneInfo) -> _HoldFilter:
    return _HoldFilter(
        since_us=partition.start_us,
        until_us=get_reset_time_us(budget, partition, zone) or MAX_TIME_US,
        agent=partition.agent,
        enclosing_agent_text=encode_search_text(partition.agent) if budget.sub_agents else "",
        user=partition.user,
        trace_id=partition.trace_id,
    )
