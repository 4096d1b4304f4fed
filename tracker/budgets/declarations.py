"""Makes a project's named budgets match a declaration, in one transaction."""

from collections.abc import Mapping
from copy import copy
from typing import Any, Literal, NamedTuple

from tracker.accounts.models import Project
from tracker.accounts.project_lock import LockedProject, get_project_state, lock_project_for_policy_change
from tracker.budgets import services, validation
from tracker.budgets.counter_staging import StagedCounters, stage_counters
from tracker.budgets.models import Budget
from tracker.db.transactions import read_snapshot

# The fields of each budget by its name, as `services.set_fields` takes them, with none omitted.
type Declaration = Mapping[str, Mapping[str, Any]]


class Change(NamedTuple):
    operation: Literal["create", "update", "delete"]
    budget: Budget
    original: Budget  # a copy with the stored values, or with the defaults of a new budget

    @property
    def needs_counters(self) -> bool:
        return self.operation == "create" or self.original.counter_definition != self.budget.counter_definition


class Plan(NamedTuple):
    changes: list[Change]
    unchanged_names: list[str]
    undeclared_names: list[str]  # of the budgets that pruning would delete


def apply_declaration(project_id: int, actor: str, declaration: Declaration, *, prune: bool, dry_run: bool) -> Plan:
    """Create and update the declared budgets and, with `prune`, delete the other named ones.

    Raises the errors of `validation` before anything is changed. Budgets with no name are never deleted.
    """
    with read_snapshot():
        plan = _build_plan(project_id, declaration, prune)
    if dry_run or not plan.changes:
        return plan
    drafts = [change.budget for change in plan.changes if change.needs_counters]
    project = get_project_state(Project.all_objects.get(id=project_id))
    with (
        stage_counters(project, drafts) as staged,
        lock_project_for_policy_change(project_id) as locked_project,
    ):
        plan = _build_plan(project_id, declaration, prune)  # the budgets may have changed before the lock
        _save_changes(locked_project, plan.changes, actor, staged)
    return plan


def _build_plan(project_id: int, declaration: Declaration, prune: bool) -> Plan:
    stored_budgets = services.load_budgets(project_id)
    stored_by_name = {budget.name: budget for budget in stored_budgets if budget.name}
    declared = [stored_by_name.get(name) or services.build_budget(project_id, name=name) for name in declaration]
    undeclared = [budget for name, budget in stored_by_name.items() if name not in declaration]
    pruned = undeclared if prune else []
    budgets = [*declared, *(budget for budget in stored_budgets if not budget.name), *([] if prune else undeclared)]

    originals = list(map(copy, declared))
    problems: list[validation.Problem] = []
    for budget in declared:
        try:
            services.set_fields(budget, declaration[budget.name], budgets)
        except validation.InvalidBudgetError as error:
            problems += error.problems
    if problems:
        raise validation.InvalidBudgetError(problems)
    validation.validate_budgets(budgets)

    changes = []
    unchanged_names = []
    for budget, original in zip(declared, originals, strict=True):
        if budget.name not in stored_by_name:
            changes.append(Change("create", budget, original))
        elif _has_changed(original, budget):
            changes.append(Change("update", budget, original))
        else:
            unchanged_names.append(budget.name)
    changes += [Change("delete", budget, budget) for budget in pruned]
    return Plan(changes, unchanged_names, [] if prune else [budget.name for budget in undeclared])


def _has_changed(original: Budget, budget: Budget) -> bool:
    # The defaults are compared by identity, because a new one has no id yet.
    return original.overrides is not budget.overrides or bool(services.list_changed_fields(original, budget))


def _save_changes(project: LockedProject, changes: list[Change], actor: str, staged: list[StagedCounters]) -> None:
    """Save each default before its exceptions, and delete last."""
    for change in sorted(
        changes, key=lambda item: (item.operation == "delete", validation.count_defaults(item.budget))
    ):
        if change.operation == "create":
            services.save_new_budget(project, change.budget, actor, staged)
        elif change.operation == "update":
            services.save_changed_budget(project, change.original, change.budget, actor, staged)
        else:  # deleting its default may have changed it
            services.save_deleted_budget(project, Budget.objects.get(id=change.budget.id), actor)
