"""Conditions under which a budget protects nothing, or blocks calls, for the budget pages and the API."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import Literal, NamedTuple

from django.db.models import Exists, OuterRef

from runtab.core.budget import ALL, EACH, covers_sub_agent_runs, matches_agent, split_tag
from tracker.accounts.project_lock import ProjectState
from tracker.budgets import approvals, models
from tracker.budgets.policy import get_stops
from tracker.budgets.status import BudgetStatus
from tracker.common.timestamps import DAY_US, get_period_bounds, now_us
from tracker.db import bulk
from tracker.runs.models import Agent, Run
from tracker.usage.models import TagValue
from tracker.usage.queries import UsageFilter, query_frame
from tracker.usage.row_source import TAG_PREFIX
from tracker.usage.tags import list_tag_keys

UNENFORCED_LOOKBACK_DAYS = 7
MAX_SUGGESTIONS = 20  # per request, because each compares every agent's name
MAX_LISTED_NAMES = 3
MAX_COMPARED_TAG_VALUES = 1000

type ConditionCode = Literal["no_agent", "no_user", "no_tag", "no_run", "not_enforced", "suspended", "paused", "denied"]


class Condition(NamedTuple):
    code: ConditionCode
    message: str
    suggested_agent: str | None = None


def find_conditions(statuses: Sequence[BudgetStatus], project: ProjectState) -> dict[int, list[Condition]]:
    """Return the conditions of the budget of each of `statuses`, by its id, in a constant number of queries."""
    budgets = [budget_status.budget for budget_status in statuses]
    conditions: dict[int, list[Condition]] = {budget.id: [] for budget in budgets}
    if budgets:
        for budget_id, condition in (
            *_find_unmatched_agents(budgets, project),
            *_find_unmatched_users(budgets),
            *_find_unmatched_tags(budgets, project),
            *_find_unmatched_runs(budgets, project),
            *_find_unenforced(statuses, project),
            *_find_suspended(budgets, project),
            *_find_blocked(project),
        ):
            if budget_id in conditions:
                conditions[budget_id].append(condition)
    return conditions


def suggest_agent(budget: models.Budget, agent_names: Iterable[str]) -> str | None:
    """Return the name or prefix pattern that is most similar to the budget's, ignoring letter case, or None."""
    if budget.matches_prefix:
        agent_names = {name[: len(budget.agent) - len(EACH)] + EACH for name in agent_names}
    return _find_similar_name(budget.agent, agent_names)


def _find_similar_name(name: str, candidates: Iterable[str]) -> str | None:
    names_by_folded_name = {candidate.casefold(): candidate for candidate in sorted(candidates)}
    matches = get_close_matches(name.casefold(), names_by_folded_name, n=1, cutoff=0.75)
    return names_by_folded_name[matches[0]] if matches else None


def _find_unmatched_agents(budgets: Sequence[models.Budget], project: ProjectState) -> Iterator[tuple[int, Condition]]:
    named_budgets = [budget for budget in budgets if budget.agent not in (ALL, EACH)]
    if not named_budgets:
        return
    agent_names = set(Agent.objects.filter(project_id=project.id).values_list("name", flat=True))
    unmatched_budgets = [budget for budget in named_budgets if not _match_agents(budget, agent_names)]
    for index, budget in enumerate(unmatched_budgets):
        suggestion = suggest_agent(budget, agent_names) if index < MAX_SUGGESTIONS else None
        message = f"No agent named {budget.agent} has reported."
        if suggestion:
            message += f" Did you mean {suggestion}?"
        yield budget.id, Condition("no_agent", message, suggestion)


def _find_unmatched_users(budgets: Sequence[models.Budget]) -> Iterator[tuple[int, Condition]]:
    """Yield the budgets on end users that no run has named. A sub-agent's own end user has only a counter."""
    uncounted_budgets = models.Budget.objects.annotate(set_id=models.COUNTER_SET_ID).filter(
        ~Exists(models.Counter.objects.filter(budget_id=OuterRef("set_id"))),
        id__in=[budget.id for budget in budgets if budget.user],
    )
    runs = Run.objects.filter(project_id=OuterRef("project_id"))
    for budget in uncounted_budgets.filter(~Exists(runs.filter(user__gt="")), user=EACH):
        yield budget.id, Condition("no_user", "No run has named an end user.")
    for budget in uncounted_budgets.filter(~Exists(runs.filter(user=OuterRef("user")))).exclude(user=EACH):
        yield budget.id, Condition("no_user", f"No run has named the end user {budget.user}.")


def _find_unmatched_tags(budgets: Sequence[models.Budget], project: ProjectState) -> Iterator[tuple[int, Condition]]:
    tags_by_budget = {budget: split_tag(budget.tag) for budget in budgets if budget.tag}
    if not tags_by_budget:
        return
    keys = set(list_tag_keys(project.id))
    rows = {(project.id, *tag) for tag in tags_by_budget.values()}
    stored_tags = set(bulk.select_by_keys(TagValue, ("key", "value"), ("project_id", "key", "value"), rows))
    unmatched = [
        (budget, key, value)
        for budget, (key, value) in tags_by_budget.items()
        if key not in keys or (value != EACH and (key, value) not in stored_tags)
    ]
    for index, (budget, key, value) in enumerate(unmatched):
        message = f"No call has a tag with the key {key}." if value == EACH else f"No call has the tag {budget.tag}."
        if index < MAX_SUGGESTIONS and (suggestion := _suggest_tag(project, key, value, keys)):
            message += f" Did you mean {suggestion}?"
        yield budget.id, Condition("no_tag", message)


def _suggest_tag(project: ProjectState, key: str, value: str, keys: set[str]) -> str | None:
    if key not in keys:
        similar_key = _find_similar_name(key, keys)
        return similar_key and f"{similar_key}:{value}"
    values = TagValue.objects.filter(project_id=project.id, key=key).values_list("value", flat=True)
    similar_value = _find_similar_name(value, values[:MAX_COMPARED_TAG_VALUES])
    return similar_value and f"{key}:{similar_value}"


def _find_unmatched_runs(budgets: Sequence[models.Budget], project: ProjectState) -> Iterator[tuple[int, Condition]]:
    """Yield the `run` budgets that apply only to the runs that their agents start, if those have started none."""
    candidates = [
        budget
        for budget in budgets
        if budget.period == "run" and budget.agent not in (ALL, EACH) and not covers_sub_agent_runs(budget)
    ]
    if not candidates:
        return
    agents = Agent.objects.filter(project_id=project.id)
    runs = Run.objects.filter(project_id=project.id, agent=OuterRef("name"))
    has_runs_by_name = dict(agents.values_list("name", Exists(runs)))
    agent_names = set(has_runs_by_name)
    for budget in candidates:
        names = _match_agents(budget, agent_names)
        if names and not any(has_runs_by_name[name] for name in names):
            message = f"No run was started by {_format_names(names)}. Turn on sub_agents to limit it inside other runs."
            yield budget.id, Condition("no_run", message)


def _find_unenforced(statuses: Sequence[BudgetStatus], project: ProjectState) -> Iterator[tuple[int, Condition]]:
    """Yield the blocking budgets that count OTLP calls, or whose agents have recently reported some."""
    since_us, _ = get_period_bounds("day", now_us() - UNENFORCED_LOOKBACK_DAYS * DAY_US, project.zone)
    otlp_agents = set(query_frame(project, since_us, None, ["agent"], ["unenforced_calls"]).decode_field("agent"))
    blocking_statuses = [budget_status for budget_status in statuses if budget_status.budget.is_blocking]
    tag_keys = {split_tag(item.budget.tag)[0] for item in blocking_statuses if item.budget.tag}
    otlp_agents_by_tag = {ALL: otlp_agents} | _query_otlp_agents_by_tag(project, since_us, tag_keys, otlp_agents)
    for budget_status in blocking_statuses:
        budget = budget_status.budget
        agents = _match_agents(budget, otlp_agents_by_tag.get(budget.tag, set())) if budget.user in (ALL, EACH) else []
        if agents or budget_status.totals.unenforced_calls:
            calls = f"Calls of {_format_names(agents)}" if agents else "Some of its calls"
            message = f"{calls} arrive by OpenTelemetry after they are made, so they count but cannot be stopped."
            yield budget.id, Condition("not_enforced", message)


def _query_otlp_agents_by_tag(
    project: ProjectState, since_us: int, tag_keys: Iterable[str], otlp_agents: set[str]
) -> dict[str, set[str]]:
    """Return those of `otlp_agents` that have reported OTLP calls with each `key:value`, and with each `key:*`."""
    agents_by_tag = defaultdict(set)
    filters = UsageFilter(value_sets={"agent": otlp_agents})
    for key in tag_keys if otlp_agents else ():
        usage = query_frame(project, since_us, None, ["agent", TAG_PREFIX + key], ["unenforced_calls"], filters=filters)
        for agent, value, _ in usage.iterate_rows():
            if value:
                agents_by_tag[f"{key}:{value}"].add(agent)
                agents_by_tag[f"{key}:{EACH}"].add(agent)
    return agents_by_tag


def _find_suspended(budgets: Sequence[models.Budget], project: ProjectState) -> Iterator[tuple[int, Condition]]:
    suspended_agents = set(get_stops(project).suspended_agents)
    for budget in budgets:
        if budget.agent != ALL and (agents := _match_agents(budget, suspended_agents)):
            verb = "is" if len(agents) == 1 else "are"
            yield budget.id, Condition("suspended", f"{_format_names(agents)} {verb} suspended.")


def _find_blocked(project: ProjectState) -> Iterator[tuple[int, Condition]]:
    pending_counts = Counter(approval.budget_id for approval in approvals.list_pending_approvals(project.id))
    for budget_id, count in pending_counts.items():
        yield budget_id, Condition("paused", f"{_format_request_count(count)} waiting for a decision.")
    denial_counts = Counter(approval.budget_id for approval in approvals.list_active_denials(project))
    for budget_id, count in denial_counts.items():
        message = f"{_format_request_count(count)} denied, so calls over the limit are refused."
        yield budget_id, Condition("denied", message)


def _match_agents(budget: models.Budget, agent_names: set[str]) -> list[str]:
    """Return those of `agent_names` that are in the scope of `budget`, sorted."""
    if budget.agent in (ALL, EACH) or budget.matches_prefix:
        return sorted(name for name in agent_names if matches_agent(budget, name))
    return [budget.agent] if budget.agent in agent_names else []


def _format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def _format_request_count(count: int) -> str:
    return "1 request is" if count == 1 else f"{count:,} requests are"
