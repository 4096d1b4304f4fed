"""Endpoints for budgets, their periods, burn-down series and limit suggestions."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated

from django.shortcuts import get_object_or_404
from ninja import Router, Schema, Status
from ninja.errors import HttpError
from pydantic import Field

from runtab.core.budget import ALL
from runtab.core.protocol import BudgetUnit
from tracker.accounts.api_keys import ApiRequest, admin_key, read_key
from tracker.budgets import forecast, search, services, status, validation
from tracker.budgets.api import controls, declarations
from tracker.budgets.conditions import find_conditions
from tracker.budgets.models import Budget
from tracker.budgets.period_history import list_period_statuses
from tracker.budgets.schemas import (
    Amount,
    BudgetIn,
    BudgetOut,
    BudgetPatch,
    Period,
    PeriodOut,
    Tag,
    serialize_budget,
    serialize_period,
)
from tracker.common.amount_parser import parse_amount, serialize_amount
from tracker.common.schemas import BoundedName
from tracker.common.timestamps import to_datetime
from tracker.db.transactions import read_snapshot

PAGE_SIZE = 100

router = Router(tags=["budgets"], auth=admin_key)
router.add_router("", controls.router)
router.add_router("", declarations.router)

Offset = Annotated[int, Field(ge=0, lt=2**31)]


class BudgetList(Schema):
    results: list[BudgetOut]
    next: int | None = Field(description="The `offset` of the next page")


class PeriodList(Schema):
    results: list[PeriodOut]
    next: int | None = Field(description="The `offset` of the next page")


class SpendPointOut(Schema):
    at: datetime
    spent: Amount


class BurnDownOut(Schema):
    points: list[SpendPointOut]
    forecast: Amount | None
    runs_out_at: datetime | None


class LimitSuggestionOut(Schema):
    samples: int = 0
    median: Amount | None = None
    peak: Amount | None = None
    suggested: Amount | None = None
    trips: int = 0


@router.get("/budgets", response=BudgetList, auth=read_key)
def list_budgets(
    request: ApiRequest,
    q: BoundedName = "",
    offset: Offset = 0,
    limit: Annotated[int, Field(ge=1, le=validation.MAX_BUDGETS)] = validation.MAX_BUDGETS,
) -> BudgetList:
    """List the budgets, oldest first. Each word of `q` must be in their name or scope."""
    with read_snapshot():
        budgets = search.filter_budgets(services.load_budgets(request.auth.project.id), q)
        end = offset + limit
        return BudgetList(
            results=_serialize_budgets(request, budgets[offset:end]), next=end if end < len(budgets) else None
        )


@router.post("/budgets", response={201: BudgetOut})
def create_budget(request: ApiRequest, body: BudgetIn) -> Status[BudgetOut]:
    """Create a budget. It counts the spend that is already recorded in its period."""
    try:
        budget = services.create_budget(request.auth.project.id, request.auth.name, **body.to_model_fields())
    except validation.TooManyBudgetsError as error:
        raise HttpError(409, str(error)) from error
    except validation.InvalidBudgetError as error:
        raise HttpError(422, str(error)) from error
    return Status(201, _build_budget_response(request, budget))


@router.get("/budgets/{int:budget_id}", response=BudgetOut, auth=read_key)
def get_budget(request: ApiRequest, budget_id: int) -> BudgetOut:
    with read_snapshot():
        return _build_budget_response(request, _get_budget_or_404(request, budget_id))


@router.patch("/budgets/{int:budget_id}", response=BudgetOut)
def update_budget(request: ApiRequest, budget_id: int, body: BudgetPatch) -> BudgetOut:
    """Update a budget. Omitted fields are unchanged."""
    budget = _get_budget_or_404(request, budget_id)
    try:
        budget = services.update_budget(budget, request.auth.name, **body.to_model_fields())
    except Budget.DoesNotExist as error:
        raise HttpError(404, f"The budget {budget_id} has been deleted.") from error
    except validation.InvalidBudgetError as error:
        raise HttpError(422, str(error)) from error
    return _build_budget_response(request, budget)


@router.delete("/budgets/{int:budget_id}", response={204: None})
def delete_budget(request: ApiRequest, budget_id: int) -> Status[None]:
    services.delete_budget(_get_budget_or_404(request, budget_id), request.auth.name)
    return Status(204, None)


@router.get("/budgets/{int:budget_id}/periods", response=PeriodList, auth=read_key)
def list_periods(request: ApiRequest, budget_id: int, offset: Offset = 0, q: BoundedName = "") -> PeriodList:
    """List the periods that have spend, newest first, per agent, end user, tag or run if the limit applies to each.

    `q` selects those whose agent, end user or tag contains it.
    """
    project = request.auth.project
    with read_snapshot():
        statuses = list_period_statuses(_get_budget_or_404(request, budget_id), project, PAGE_SIZE + 1, offset, q)
    return PeriodList(
        results=[serialize_period(period_status, project.zone) for period_status in statuses[:PAGE_SIZE]],
        next=offset + PAGE_SIZE if len(statuses) > PAGE_SIZE else None,
    )


@router.get("/budgets/{int:budget_id}/burn-down", response=BurnDownOut, auth=read_key)
def get_burn_down(request: ApiRequest, budget_id: int) -> BurnDownOut:
    """Return the current period's cumulative spend and forecast, for the agent or end user with the highest spend."""
    project = request.auth.project
    budget = _get_budget_or_404(request, budget_id)
    if budget.period == Budget.Period.RUN:
        raise HttpError(409, "A budget with period `run` has no burn-down. Each run lists the costs of its steps.")
    burn_down = forecast.build_burn_down(status.get_most_used_partition(budget, project.zone), project)
    return BurnDownOut(
        points=[
            SpendPointOut(at=to_datetime(point.at_us, project.zone), spent=serialize_amount(point.spent, budget.unit))
            for point in burn_down.points
        ],
        forecast=serialize_amount(burn_down.forecast, budget.unit) if burn_down.forecast else None,
        runs_out_at=to_datetime(burn_down.runs_out_us, project.zone) if burn_down.runs_out_us else None,
    )


@router.get("/budget-advice", response=LimitSuggestionOut, auth=read_key)
def get_limit_suggestion(
    request: ApiRequest,
    period: Period,
    agent: BoundedName = ALL,
    user: BoundedName = ALL,
    tag: Tag = ALL,
    unit: BudgetUnit = "usd",
    limit: str = "",
) -> LimitSuggestionOut:
    """Suggest a limit from past spend. `trips` counts the past runs or periods over it, or over `limit` if given."""
    project = request.auth.project
    try:
        limit_amount = parse_amount(limit, unit) if limit else 0
    except ValueError as error:
        raise HttpError(422, f"limit: {error}") from error
    draft = services.build_budget(
        project.id, agent=agent, user=user, tag=tag, period=period, unit=unit, limit=limit_amount
    )
    suggestion = forecast.suggest_limit(draft, project)
    if suggestion is None:
        return LimitSuggestionOut()
    return LimitSuggestionOut(
        samples=suggestion.samples,
        median=serialize_amount(suggestion.median, unit),
        peak=serialize_amount(suggestion.peak, unit),
        suggested=serialize_amount(suggestion.suggested, unit),
        trips=suggestion.trips,
    )


def _get_budget_or_404(request: ApiRequest, budget_id: int) -> Budget:
    return get_object_or_404(Budget, project_id=request.auth.project.id, id=budget_id)


def _build_budget_response(request: ApiRequest, budget: Budget) -> BudgetOut:
    return _serialize_budgets(request, [budget])[0]


def _serialize_budgets(request: ApiRequest, budgets: Iterable[Budget]) -> list[BudgetOut]:
    project = request.auth.project
    statuses = status.list_most_used_partitions(budgets, project.zone)
    conditions = find_conditions(statuses, project)
    return [serialize_budget(item, conditions[item.budget.id], project.zone) for item in statuses]
