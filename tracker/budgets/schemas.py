"""Request and response schemas of the budgets API, and the functions that build the responses."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PlainValidator, model_validator

from runtab.core import protocol
from runtab.core.budget import ALL
from runtab.core.money import to_usd
from runtab.core.names import MAX_NAME_LENGTH, normalize_name
from tracker.budgets import approvals, services, validation
from tracker.budgets.conditions import Condition, ConditionCode
from tracker.budgets.models import DEFAULT_PAUSE_TIMEOUT_S, Approval, Budget, default_thresholds
from tracker.budgets.status import BudgetStatus
from tracker.common import schemas
from tracker.common.amount_parser import serialize_amount
from tracker.common.timestamps import to_datetime

_normalize_choice = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)

Period = Annotated[protocol.BudgetPeriod, _normalize_choice]
Action = Annotated[Literal["alert", "stop", "pause"], _normalize_choice]
OnOutage = Annotated[protocol.OnOutage, _normalize_choice]
Thresholds = Annotated[
    list[Annotated[int, Field(ge=1, le=services.MAX_THRESHOLD_PERCENT)]],
    Field(max_length=services.MAX_THRESHOLD_COUNT, description="Percentages of the limit that raise an alert"),
    AfterValidator(lambda percentages: sorted(set(percentages))),
]
Tag = Annotated[str, Field(max_length=MAX_NAME_LENGTH), AfterValidator(validation.normalize_budget_tag)]
# In the budget's unit: dollars as a decimal string, or tokens as an integer.
Amount = str | int

_LIMIT_FIELDS = {"limit_usd", "limit_tokens"}


def _parse_budget_reference(value: object) -> str | int | None:
    if isinstance(value, str):
        return normalize_name(value)
    if value is None or type(value) is int:
        return value
    raise ValueError(f"Expected the name or the id of a budget, got {type(value).__name__}.")


BudgetReference = Annotated[
    str | int | None, PlainValidator(_parse_budget_reference, json_schema_input_type=str | int | None)
]


class BudgetPatch(schemas.Strict):
    name: schemas.BoundedName | None = Field(None, description="Unique in the project")
    agent: schemas.BoundedName | None = Field(
        None,
        description='An agent\'s name; "*" for each agent; "name-*" for each with that prefix; null for the project',
    )
    sub_agents: bool = Field(True, description="Whether an agent is also charged for the calls of its sub-agents")
    user: schemas.BoundedName | None = Field(
        None, description='An end user; "*" for each end user; null for all end users together'
    )
    tag: Tag | None = Field(None, description='A tag, such as "team:core"; "team:*" for each value of that key')
    overrides: BudgetReference = Field(
        None, description="The name or id of the default budget that this one replaces within its scope"
    )
    period: Period = "day"
    limit_usd: schemas.Nanos = None
    limit_tokens: schemas.Tokens = None
    action: Action = "alert"
    on_outage: OnOutage = "stop"
    thresholds: Thresholds = default_thresholds()
    pause_timeout_s: int = Field(DEFAULT_PAUSE_TIMEOUT_S, ge=1, le=services.MAX_PAUSE_TIMEOUT_S)

    @model_validator(mode="after")
    def _validate_single_limit(self) -> Self:
        if self._is_limit_required() and (self.limit_usd is None) == (self.limit_tokens is None):
            raise ValueError("Set either limit_usd or limit_tokens. To limit both, create two budgets.")
        return self

    def _is_limit_required(self) -> bool:
        return bool(_LIMIT_FIELDS & self.model_fields_set)

    def to_model_fields(self, *, exclude_unset: bool = True) -> dict[str, Any]:
        """Return the values that the request set, or all of them, as `services.set_fields` takes them."""
        fields = self.model_dump(exclude_unset=exclude_unset, exclude=_LIMIT_FIELDS)
        if self.limit_usd:
            fields.update(limit=self.limit_usd, unit=Budget.Unit.USD)
        elif self.limit_tokens:
            fields.update(limit=self.limit_tokens, unit=Budget.Unit.TOKENS)
        return {name: ALL if value is None else value for name, value in fields.items()}


class BudgetIn(BudgetPatch):
    period: Period

    def _is_limit_required(self) -> bool:
        return True


class BudgetStatusOut(BaseModel):
    spent: Amount
    held: Amount
    granted: Amount
    left: Amount
    resets_at: datetime | None
    unenforced_calls: int
    unpriced_calls: int


class ConditionOut(BaseModel):
    code: ConditionCode
    message: str
    suggested_agent: str | None


class BudgetOut(BudgetStatusOut):
    """If the limit applies to each agent, end user, tag or run, the amounts are those of the highest spender."""

    id: int
    name: str = Field(description="The name that was set, or else `description`")
    description: str
    agent: str | None
    sub_agents: bool
    user: str | None
    tag: str | None
    overrides: str | int | None = Field(description="The name of the default budget, or its id if it has none")
    period: str
    unit: str
    limit_usd: str | None
    limit_tokens: int | None
    action: str
    on_outage: str
    thresholds: list[int]
    pause_timeout_s: int
    created_at: datetime
    conditions: list[ConditionOut] = Field(description="Why the budget protects nothing, or is blocking calls")


class PeriodOut(BudgetStatusOut):
    period: str
    unit: str
    limit: Amount | None = Field(description="Without grants. Null if it had an exception, or predates the budget.")
    overridden_by: int | None = Field(description="The id of the exception that applied instead")
    starts_at: datetime | None
    agent: str | None
    user: str | None
    tag: str | None
    run_id: str | None


class ApprovalOut(BaseModel):
    id: int
    budget_id: int
    budget: str
    status: str
    agent: str
    user: str | None
    tag: str | None
    run_id: str
    call: str
    unit: str
    limit: Amount
    spent: Amount
    needed: Amount
    minimum_grant: Amount | None = Field(description="While it is pending, a grant that lets the call proceed")
    granted: Amount
    created_at: datetime
    expires_at: datetime
    decided_by: str | None
    decided_at: datetime | None


def serialize_budget(status: BudgetStatus, conditions: Sequence[Condition], zone: ZoneInfo) -> BudgetOut:
    budget = status.budget
    return BudgetOut(
        id=budget.id,
        name=budget.name or budget.description,
        description=budget.description,
        unit=budget.unit,
        created_at=budget.created_at,
        conditions=[ConditionOut(**condition._asdict()) for condition in conditions],
        **serialize_settings(budget),
        **_serialize_status(status, zone),
    )


def serialize_settings(budget: Budget) -> dict[str, Any]:
    """Return the fields of `BudgetIn`, other than `name`."""
    default = budget.overrides
    return {
        "agent": budget.agent or None,
        "sub_agents": budget.sub_agents,
        "user": budget.user or None,
        "tag": budget.tag or None,
        "overrides": (default.name or default.id) if default else None,
        "period": budget.period or None,
        "limit_usd": to_usd(budget.limit) if budget.unit == Budget.Unit.USD else None,
        "limit_tokens": budget.limit if budget.unit == Budget.Unit.TOKENS else None,
        "action": budget.action,
        "on_outage": budget.on_outage,
        "thresholds": budget.thresholds,
        "pause_timeout_s": budget.pause_timeout_s,
    }


def serialize_period(status: BudgetStatus, zone: ZoneInfo) -> PeriodOut:
    partition = status.partition
    budget = status.budget
    return PeriodOut(
        period=budget.period,
        unit=budget.unit,
        limit=serialize_amount(budget.limit, budget.unit) if status.has_limit else None,
        overridden_by=status.overridden_by.id if status.overridden_by else None,
        starts_at=_to_optional_datetime(partition.start_us, zone),
        agent=partition.agent or None,
        user=partition.user or None,
        tag=partition.tag or None,
        run_id=partition.trace_id or None,
        **_serialize_status(status, zone),
    )


def serialize_approvals(rows: Sequence[Approval], zone: ZoneInfo) -> list[ApprovalOut]:
    pending = [approval for approval in rows if approval.status == Approval.Status.PENDING]
    minimum_grants = dict(zip(pending, approvals.compute_minimum_grants(pending, zone), strict=True))
    return [_serialize_approval(approval, minimum_grants.get(approval), zone) for approval in rows]


def _serialize_approval(approval: Approval, minimum_grant: int | None, zone: ZoneInfo) -> ApprovalOut:
    budget = approval.requested_budget
    unit = budget.unit
    return ApprovalOut(
        id=approval.id,
        budget_id=approval.budget_id,
        budget=str(budget),
        status=approval.status,
        agent=approval.call_agent,
        user=approval.end_user or None,
        tag=approval.tag or None,
        run_id=approval.call_trace_id,
        call=approval.call_name,
        unit=unit,
        limit=serialize_amount(approval.limit, unit),
        spent=serialize_amount(approval.spent, unit),
        needed=serialize_amount(approval.needed, unit),
        minimum_grant=serialize_amount(minimum_grant, unit) if minimum_grant else None,
        granted=serialize_amount(approval.granted, unit),
        created_at=to_datetime(approval.created_us, zone),
        expires_at=to_datetime(approval.expires_us, zone),
        decided_by=approval.decided_by or None,
        decided_at=_to_optional_datetime(approval.decided_us, zone),
    )


def _serialize_status(status: BudgetStatus, zone: ZoneInfo) -> dict[str, Any]:
    """Return the fields of `BudgetStatusOut`."""
    unit = status.budget.unit
    return {
        "spent": serialize_amount(status.spent, unit),
        "held": serialize_amount(status.held, unit),
        "granted": serialize_amount(status.granted, unit),
        "left": serialize_amount(status.remaining, unit),
        "resets_at": _to_optional_datetime(status.resets_us, zone),
        "unenforced_calls": status.totals.unenforced_calls,
        "unpriced_calls": status.totals.unpriced_calls,
    }


def _to_optional_datetime(timestamp_us: int | None, zone: ZoneInfo) -> datetime | None:
    return to_datetime(timestamp_us, zone) if timestamp_us else None
