"""Creates, updates and deletes budgets. `actor` is the name recorded in the audit log."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from typing import Any

from django.db.models import Q
from django.utils import timezone

from runtab.core.budget import EACH, has_prefix_pattern
from tracker.accounts.project_lock import LockedProject, get_project_state, lock_project, lock_project_for_policy_change
from tracker.audit.actions import Action
from tracker.audit.log import record_action
from tracker.budgets import counter_staging, counters, status, validation, versions
from tracker.budgets.counter_staging import StagedCounters
from tracker.budgets.models import Approval, Budget
from tracker.budgets.partitions import BudgetPartition, get_partition_start_us
from tracker.runs.services import enqueue_run_changes

MAX_PAUSE_TIMEOUT_S = 24 * 3600
MAX_THRESHOLD_COUNT = 10
MAX_THRESHOLD_PERCENT = 1000

_EDITABLE_FIELDS = (*Budget.VERSIONED_FIELDS, "name", "on_outage", "thresholds", "pause_timeout_s")
# The fields that appear in `str(budget)`.
_DESCRIPTION_FIELDS = {"name", "agent", "user", "tag", "period", "matches_prefix", "unit", "limit"}


def build_budget(project_id: int, *, agent: str = "", sub_agents: bool = True, **fields: Any) -> Budget:
    """Return an unsaved budget with the defaults of a new one."""
    matches_prefix = has_prefix_pattern(agent)
    return Budget(project_id=project_id, agent=agent, sub_agents=sub_agents, matches_prefix=matches_prefix, **fields)


def load_budgets(project_id: int) -> list[Budget]:
    """Return the project's budgets by id. The `overrides` of each is one of the returned instances, or None."""
    budgets_by_id = {budget.id: budget for budget in Budget.objects.filter(project_id=project_id).order_by("id")}
    for budget in budgets_by_id.values():
        budget.overrides = budgets_by_id[budget.overrides_id] if budget.overrides_id else None
    return list(budgets_by_id.values())


def set_fields(budget: Budget, fields: Mapping[str, Any], budgets: Sequence[Budget]) -> None:
    """Set validated `fields` without saving. `overrides` is empty, or the name or id of one of `budgets`."""
    for name, value in fields.items():
        if name == "overrides":
            budget.overrides = validation.find_default(budget, value, budgets) if value else None
        else:
            setattr(budget, name, value)
    if "agent" in fields:
        budget.matches_prefix = has_prefix_pattern(budget.agent)


def list_changed_fields(original: Budget, budget: Budget) -> list[str]:
    return [name for name in _EDITABLE_FIELDS if getattr(original, name) != getattr(budget, name)]


def create_budget(project_id: int, actor: str, **fields: Any) -> Budget:
    """Create a budget from `fields`, as `set_fields` takes them. Raises the errors of `validation`."""
    draft = _build_valid_budget(project_id, fields)
    with (
        counter_staging.stage_counters(get_project_state(draft.project), [draft]) as staged,
        lock_project_for_policy_change(project_id) as project,
    ):
        budget = _build_valid_budget(project_id, fields)  # the other budgets may have changed before the lock
        save_new_budget(project, budget, actor, staged)
    return budget


def _build_valid_budget(project_id: int, fields: Mapping[str, Any]) -> Budget:
    budgets = load_budgets(project_id)
    budget = build_budget(project_id)
    set_fields(budget, fields, budgets)
    validation.validate_budgets([*budgets, budget])
    return budget


def update_budget(
    budget: Budget, actor: str, outer_lock: AbstractContextManager[None] | None = None, /, **fields: Any
) -> Budget:
    """Apply `fields` and return the updated budget. Raises Budget.DoesNotExist, and the errors of `validation`.

    A caller that needs the project lock passes it as `outer_lock`, which is entered once the counters are staged.
    """
    original, draft = _build_valid_update(budget, fields)
    drafts = [draft] if draft.counter_definition != original.counter_definition else []
    with (
        counter_staging.stage_counters(get_project_state(draft.project), drafts) as staged,
        outer_lock or nullcontext(),
        lock_project_for_policy_change(budget.project_id) as project,
    ):
        original, budget = _build_valid_update(budget, fields)  # any budget may have changed before the lock
        save_changed_budget(project, original, budget, actor, staged)
    return budget


def _build_valid_update(budget: Budget, fields: Mapping[str, Any]) -> tuple[Budget, Budget]:
    """Return the stored version of `budget`, and an unsaved one with `fields`."""
    budgets = load_budgets(budget.project_id)
    if budget not in budgets:
        raise Budget.DoesNotExist("This budget has been deleted.")
    budget = budgets.pop(budgets.index(budget))
    budgets.append(budget)  # of two budgets with one name, the last has the problem
    original = copy(budget)
    set_fields(budget, fields, budgets)
    try:
        validation.validate_budgets(budgets)
    except validation.InvalidBudgetError as error:
        raise validation.InvalidBudgetError([_explain_problem(item, budget) for item in error.problems]) from None
    return original, budget


def delete_budget(budget: Budget, actor: str) -> None:
    with lock_project_for_policy_change(budget.project_id) as project:
        if stored := Budget.objects.filter(id=budget.id).first():
            save_deleted_budget(project, stored, actor)
    if stored:
        counter_staging.delete_counters(stored.counter_set_id)


def save_new_budget(project: LockedProject, budget: Budget, actor: str, staged: Sequence[StagedCounters] = ()) -> None:
    """Insert a validated budget. Its counters include the spend that is already recorded."""
    budget.save()
    counter_staging.replace_counters(project, budget, staged)
    versions.save_version(budget, exists=False)
    schedule_alert_evaluation(project, budget)
    summary = f"set a budget of {budget}, action {budget.action}"
    if budget.overrides:
        summary += f", which overrides {budget.overrides}"
    _record_budget_action(project, budget, actor, Action.BUDGET_CREATED, summary)
    _reevaluate_default(project, budget)


def save_changed_budget(
    project: LockedProject, original: Budget, budget: Budget, actor: str, staged: Sequence[StagedCounters] = ()
) -> None:
    """Store a validated `budget`, if it differs from `original`, which is a copy of it with the stored values."""
    budget.overrides = budget.overrides  # sets `overrides_id`, which a default that was unsaved did not have
    changed_fields = list_changed_fields(original, budget)
    if not changed_fields:
        return
    budget.save()
    if original.counter_definition != budget.counter_definition:
        counter_staging.replace_counters(project, budget, staged)
    if set(Budget.VERSIONED_FIELDS).intersection(changed_fields):
        _end_version(project, original)
    schedule_alert_evaluation(project, budget)
    summary = _describe_update(original, budget, changed_fields)
    _record_budget_action(project, budget, actor, Action.BUDGET_CHANGED, summary)
    _reevaluate_default(project, original)
    _reevaluate_default(project, budget)


def save_deleted_budget(project: LockedProject, budget: Budget, actor: str) -> None:
    """End the budget, so that calls paused under it proceed. Its versions, decisions and exceptions are kept."""
    for exception in Budget.objects.filter(overrides=budget).select_related("overrides"):
        original = copy(exception)
        exception.overrides = None
        save_changed_budget(project, original, exception, actor)
    budget.deleted_at = timezone.now()
    budget.save(update_fields=["deleted_at"])
    counters.delete_unevaluated_counters(project, budget)  # `counter_staging` deletes the others without the lock
    _end_version(project, budget)
    _record_budget_action(project, budget, actor, Action.BUDGET_DELETED, f"deleted the budget of {budget}")
    _reevaluate_default(project, budget)


def apply_time_zone_change(project_id: int) -> None:
    """Move counters and approvals to the periods of the project's stored time zone.

    Call this in the transaction that saves the time zone, after the daily rollups have been rebuilt.
    """
    # The caller's LockedProject has the previous time zone. Locking again reads the stored one.
    with lock_project(project_id) as project:
        for budget in Budget.objects.filter(project_id=project_id).exclude(period__in=["run", "total"]):
            counters.rebuild_counters(project, budget)
            schedule_alert_evaluation(project, budget)
        approvals = Approval.objects.filter(project_id=project_id, start_us__gt=0).select_related("budget", "version")
        for approval in approvals:
            approval.start_us = get_partition_start_us(approval.requested_budget, approval.created_us, project.zone)
            approval.save(update_fields=["start_us"])


def _end_version(project: LockedProject, budget: Budget) -> None:
    """Keep the values of `budget` for finished periods and runs, and end its pending requests and its denials."""
    version = versions.save_version(budget)
    budget.approvals.filter(status=Approval.Status.PENDING).update(status=Approval.Status.WITHDRAWN)
    budget.approvals.filter(version=None).update(version=version)
    if budget.period == Budget.Period.RUN:  # its runs in progress may no longer be covered
        schedule_alert_evaluation(project, budget)


def schedule_alert_evaluation(project: LockedProject, budget: Budget, partition: BudgetPartition | None = None) -> None:
    """Mark the current period or the runs in progress, or only `partition` of them, which may be past a threshold."""
    if budget.period == Budget.Period.RUN:
        runs = status.find_covered_running_runs(budget)
        if partition:
            runs = runs.filter(trace_id=partition.trace_id)
        enqueue_run_changes(project, list(runs.values_list("id", flat=True)))
    else:
        scope = Q(agent=partition.agent, user=partition.user, tag=partition.tag) if partition else Q()
        counters.mark_current_counters_changed(project, budget, scope)


def _reevaluate_default(project: LockedProject, exception: Budget) -> None:
    """Schedule alert evaluation for the part of a default that `exception` has begun or ceased to replace."""
    if default := exception.overrides:
        scope = {"agent": exception.agent, "user": exception.user, "tag": exception.tag}
        if default.period == Budget.Period.RUN:
            schedule_alert_evaluation(project, default)
        else:
            names = {field: name for field, name in scope.items() if name and not name.endswith(EACH)}
            counters.mark_current_counters_changed(project, default, Q(**names))


def _explain_problem(problem: validation.Problem, changed_budget: Budget) -> validation.Problem:
    """Name the budget of `problem` in its message, if that is an exception of `changed_budget`."""
    if problem.budget is changed_budget:
        return problem
    return problem._replace(message=f"The exception of {problem.budget} would be invalid: {problem.message}")


def _describe_update(original: Budget, updated: Budget, changed_fields: list[str]) -> str:
    changes = [f"to {updated}"] if str(original) != str(updated) else []
    changes += [
        f"{name} from {getattr(original, name)} to {getattr(updated, name)}"
        for name in (field.removesuffix("_id") for field in changed_fields)
        if name not in _DESCRIPTION_FIELDS
    ]
    # A change of the limit can be too small to show in the rounded description.
    return f"changed the budget of {original}: {'; '.join(changes) or 'its limit, slightly'}"


def _record_budget_action(project: LockedProject, budget: Budget, actor: str, action: Action, summary: str) -> None:
    record_action(project.id, actor, action, summary, budget_id=budget.id, agent=budget.agent)
