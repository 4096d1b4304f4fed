"""The endpoint behind `runtab budgets apply`."""

from typing import Any, Literal

from ninja import Router, Schema
from ninja.errors import HttpError, ValidationError
from pydantic import Field

from runtab.core.names import MAX_NAME_LENGTH, normalize_name
from tracker.accounts.api_keys import ApiRequest, admin_key
from tracker.budgets import declarations, validation
from tracker.budgets.schemas import BudgetIn, serialize_settings
from tracker.common.schemas import Strict

router = Router(tags=["budgets"], auth=admin_key)


class DeclarationIn(Strict):
    budgets: dict[str, BudgetIn] = Field(description="By name. An omitted field has its default value.")
    dry_run: bool = Field(False, description="Return the changes without making them")
    prune: bool = Field(False, description="Delete the named budgets that `budgets` omits")


class FieldChangeOut(Schema):
    old: Any
    new: Any


class ChangeOut(Schema):
    operation: Literal["create", "update", "delete"]
    name: str
    description: str
    fields: dict[str, FieldChangeOut] = Field(description="For a new budget, those that differ from the defaults")


class PlanOut(Schema):
    dry_run: bool
    changes: list[ChangeOut]
    unchanged: list[str]
    undeclared: list[str] = Field(description="The named budgets that `prune` would delete")


@router.post("/budgets/apply", response=PlanOut)
def apply_budgets(request: ApiRequest, body: DeclarationIn) -> PlanOut:
    """Make the named budgets match `budgets`. Either every change is made or none, and a repeat changes nothing."""
    _validate_names(body)
    declaration = {
        name: budget.to_model_fields(exclude_unset=False) | {"name": name} for name, budget in body.budgets.items()
    }
    try:
        plan = declarations.apply_declaration(
            request.auth.project.id, request.auth.name, declaration, prune=body.prune, dry_run=body.dry_run
        )
    except validation.TooManyBudgetsError as error:
        raise HttpError(409, str(error)) from error
    except validation.InvalidBudgetError as error:
        raise ValidationError([_serialize_problem(problem, body) for problem in error.problems]) from error
    return PlanOut(
        dry_run=body.dry_run,
        changes=list(map(_serialize_change, plan.changes)),
        unchanged=plan.unchanged_names,
        undeclared=plan.undeclared_names,
    )


def _validate_names(body: DeclarationIn) -> None:
    for name, budget in body.budgets.items():
        if not name or name != normalize_name(name):
            message = f"A name must have 1 to {MAX_NAME_LENGTH} characters, with no space at either end, got {name!r}."
            raise ValidationError([_build_error([name], message)])
        if budget.name not in (None, name):
            raise ValidationError([_build_error([name, "name"], f"Expected {name!r} or nothing, got {budget.name!r}.")])


def _serialize_problem(problem: validation.Problem, body: DeclarationIn) -> dict[str, Any]:
    if problem.budget.name in body.budgets:
        return _build_error([problem.budget.name, problem.field], problem.message)
    return _build_error([], f"The stored exception of {problem.budget} would be invalid: {problem.message}")


def _build_error(keys: list[str], message: str) -> dict[str, Any]:
    """Return an item of a 422 response, in the format that schema validation uses."""
    return {"type": "value_error", "loc": ["body", "body", "budgets", *keys], "msg": message}


def _serialize_change(change: declarations.Change) -> ChangeOut:
    old_settings = serialize_settings(change.original)
    return ChangeOut(
        operation=change.operation,
        name=change.budget.name,
        description=change.budget.description,
        fields={
            field: FieldChangeOut(old=old_settings[field], new=value)
            for field, value in serialize_settings(change.budget).items()
            if value != old_settings[field]
        },
    )
