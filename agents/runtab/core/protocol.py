"""The schema of the native protocol: steps, holds, the policy and heartbeats.

The tracker validates requests against these types, including steps converted from OTLP, and publishes them in
its OpenAPI document. Validation fills in each `Field(default=...)`. The SDK writes the types as dict literals, and
imports this module only under TYPE_CHECKING because pydantic is slow to import.

Aliases are plain assignments: pydantic would publish a `type` alias as a separate named schema.
"""

from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Literal, NotRequired, Required, TypedDict, get_args

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints, with_config

from runtab.core.money import MAX_COST_USD, MAX_COUNT, to_nanos, to_usd
from runtab.core.names import normalize_name
from runtab.core.protocol_limits import (
    DEFAULT_HOLD_TTL_S,
    MAX_ANCESTORS,
    MAX_ENCLOSING_AGENTS,
    MAX_HEARTBEAT_RUNS,
    MAX_HOLD_BATCH_SIZE,
    MAX_HOLD_TTL_S,
)

MAX_TIME_US = 2**62
MAX_LIMIT = 2**63 - 1
MAX_KEYS = 100


def _normalize_usd(amount: Decimal) -> str:
    return to_usd(to_nanos(amount))


TraceId = Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{32}$", to_lower=True)]
SpanId = Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{16}$", to_lower=True)]
Name = Annotated[str, AfterValidator(normalize_name)]
OptionalName = Annotated[str | None, AfterValidator(normalize_name), Field(default=None)]
EnclosingAgents = Annotated[
    list[Name], Field(max_length=MAX_ENCLOSING_AGENTS, description="The agents that `agent` runs inside of")
]
Count = Annotated[int, Field(ge=0, le=MAX_COUNT)]
Microseconds = Annotated[int, Field(ge=0, le=MAX_TIME_US, description="Microseconds since the Unix epoch")]
UsageKey = Annotated[str, Field(max_length=100)]
Usage = Annotated[dict[UsageKey, Count], Field(max_length=MAX_KEYS, fail_fast=True)]
PricingContext = Annotated[dict[str, str], Field(max_length=MAX_KEYS, fail_fast=True)]
if TYPE_CHECKING:
    Usd = str
else:  # validated as a number, then stored as a string
    Usd = Annotated[Decimal, Field(ge=0, le=MAX_COST_USD), AfterValidator(_normalize_usd)]

_coerce_numbers_to_str = with_config(ConfigDict(coerce_numbers_to_str=True))


# POST /steps

StepKind = Literal["agent", "model", "tool", "other"]
StepStatus = Literal["running", "ok", "error", "cancelled", "stopped"]


@_coerce_numbers_to_str
class Call(TypedDict, total=False):
    """The usage and cost of a step."""

    model: str
    request_model: str
    provider: str
    response_id: str
    request_id: Annotated[str, Field(description="The provider's id of a coding agent's request")]
    session_id: Annotated[str, Field(description="The session of the coding agent that made the call")]
    proxied: Annotated[bool, Field(description="Whether a gateway recorded it, for a caller that may report it too")]
    job_id: Annotated[str, Field(description="A batch or background response, whose results replace this estimate")]
    usage: Annotated[Usage, Field(description="genai-prices' usage keys; totals are inclusive")]
    context: Annotated[PricingContext, Field(description="Price modifiers, such as service_tier, speed or region")]
    unreported: Annotated[
        list[UsageKey], Field(max_length=MAX_KEYS, description="Usage keys that the source omits or gets wrong")
    ]
    cost_usd: Annotated[Usd, Field(description="A cost stated by the caller, which overrides every price list")]
    reported_cost_usd: Annotated[Usd, Field(description="An instrumentor's cost, used if there is no other price")]
    estimated: Annotated[bool, Field(description="Whether `usage` is an estimate")]
    definition_tokens: Annotated[Count, Field(description="Input tokens spent on tool definitions")]
    first_token_us: Annotated[Microseconds, Field(description="Time from the start to the first token")]


class CheckpointReport(TypedDict, total=False):
    """The root step of each attempt of a run has `attempt`. A free step has the other two, for a series of replays."""

    name: Required[Name]
    attempt: Annotated[int, Field(ge=1, le=10**9, description="The run takes the status of its latest attempt")]
    replayed_calls: Annotated[int, Field(ge=0, le=10**9)]
    saved_usd: Annotated[Usd, Field(description="What the replayed calls cost when they were made")]


@_coerce_numbers_to_str
class Step(TypedDict, total=False):
    """One span of a run. Send it as `running` to show it early, then again when it has ended."""

    trace_id: Required[TraceId]
    id: Required[SpanId]
    parent_id: SpanId | None
    kind: Required[StepKind]
    name: Required[str]
    status: StepStatus
    start_us: Required[Microseconds]
    end_us: Microseconds | None
    agent: Annotated[str | None, Field(description="If omitted, inherited from the nearest ancestor that has one")]
    enclosing_agents: EnclosingAgents  # counted before the ancestors arrive, from which they are otherwise derived
    service: Annotated[str | None, Field(description="Used as the agent if no ancestor has one")]
    user: Annotated[str | None, Field(description="The end user; inherited like `agent`")]
    conversation: str | None
    tags: Annotated[
        Annotated[list[str], Field(fail_fast=True)] | None,
        Field(description="Each is `key:value` or a plain tag. The keys that it omits are inherited from its parent"),
    ]
    limit_usd: Annotated[Usd | None, Field(description="The run's in-process limit, shown on its timeline")]
    checkpoint: CheckpointReport | None
    has_handoff: Annotated[bool | None, Field(description="Its `traceparent` was taken, for another process")]
    is_continuation: Annotated[bool | None, Field(description="It continues its parent's run from a `traceparent`")]
    call: Call | None
    result_of: Annotated[str | None, Field(description="A `job_id`: the step is stored below the one that has it")]
    error_type: str | None
    error_message: str | None
    fingerprint: Annotated[
        str | None, Field(description="Equal for tool calls with equal input that both failed or have equal output")
    ]
    input: Any
    output: Any
    attributes: Any


class StepsRequest(TypedDict):
    steps: list[Step]


class RejectedStep(TypedDict):
    index: Annotated[int, Field(description="The step's index in the request")]
    reason: str


class StepsResponse(TypedDict):
    accepted: int
    rejected: list[RejectedStep]


# POST /holds, /holds/renew and /holds/release

HoldKind = Literal["model", "tool"]
LimitUnit = Literal["usd", "tokens", "steps"]
HoldStatus = Literal["granted", "wait", "paused", "refused"]


class HoldKey(TypedDict):
    trace_id: TraceId
    id: Annotated[SpanId, Field(description="The id of the step that will report the call")]


class OutputCap(TypedDict):
    """States that the caller can cap the call's output, and so can accept a hold for less than its maximum."""

    min_tokens: Annotated[Count, Field(description="The smallest cap that the provider accepts")]
    max_tokens: Annotated[Count, Field(description="The largest cap that the provider is known to accept")]
    typical_tokens: Annotated[Count, Field(description="A `pause` budget pauses the call if fewer are unspent")]
    preferred_tokens: Annotated[Count, Field(description="The call waits for other holds rather than take fewer")]
    leaves_room: Annotated[bool, Field(description="Leave a third of what is free, for calls made while it is open")]
    min_unspent_tokens: NotRequired[Annotated[Count, Field(description="The call is refused if fewer are unspent")]]


class SharedLimit(TypedDict):
    """A limit in code that several processes enforce. Its amounts are in nanodollars, tokens or steps."""

    id: Annotated[SpanId, Field(description="A random id, equal in every request under this limit")]
    agent: Name
    unit: LimitUnit
    amount: Annotated[int, Field(ge=0, le=MAX_LIMIT)]
    spent: Annotated[int, Field(ge=0, le=MAX_LIMIT, description="By the calls made before it was shared")]


class RunContext(TypedDict):
    """What a process that continues a run must know to enforce its budgets."""

    agents: EnclosingAgents
    user: NotRequired[Name]
    tags: NotRequired[Annotated[list[str], Field(description="The run's `key:value` tags")]]
    limits: Annotated[list[SharedLimit], Field(max_length=MAX_ANCESTORS)]


class HoldRequest(HoldKey, total=False):
    """A request to reserve the maximum cost of one call on every blocking budget that covers it."""

    parent_id: Annotated[SpanId | None, Field(default=None)]
    kind: Annotated[HoldKind, Field(default="model")]
    name: OptionalName
    agent: Required[Name]
    user: OptionalName
    tags: Annotated[
        list[str], Field(default_factory=list, fail_fast=True, description="As in the step, with those of its runs")
    ]
    call: Required[Annotated[Call, Field(description="As in the step, with its maximum `usage` or a `cost_usd`")]]
    least_usage: Annotated[
        Usage | None, Field(default=None, description="The minimum usage to hold if `usage` exceeds the unspent budget")
    ]
    output_cap: Annotated[OutputCap | None, Field(default=None)]
    is_provisional: Annotated[
        bool, Field(default=False, description="The caller can still reduce `call`, so a refusal asks for no approval")
    ]
    enclosing_agents: Annotated[EnclosingAgents, Field(default_factory=list)]
    limits: Annotated[list[SharedLimit], Field(default_factory=list, max_length=MAX_ANCESTORS)]
    run_agent: Annotated[OptionalName, Field(description="The agent that started the run, if it is not `agent`")]
    run_user: OptionalName
    joined: Annotated[
        bool, Field(default=False, description="The run began in another process: use its stored agent and user")
    ]
    ancestors: Annotated[
        list[SpanId],
        Field(default_factory=list, max_length=MAX_ANCESTORS, description="Ids of ancestor steps that have holds"),
    ]
    open_streams: Annotated[
        list[SpanId],
        Field(default_factory=list, max_length=MAX_ANCESTORS, description="Ids of streams that the caller has open"),
    ]
    waited_s: Annotated[
        float | None,
        Field(default=None, ge=0, le=10**9, description="If set, the call is ordered among waiting calls by this age"),
    ]
    approval_id: Annotated[
        int | None, Field(default=None, description="From the previous response, while the call is paused")
    ]
    ttl_s: Annotated[int, Field(default=DEFAULT_HOLD_TTL_S, ge=1, le=MAX_HOLD_TTL_S)]


class HoldResponse(TypedDict, total=False):
    """A granted hold has `cost_usd` and `tokens`. Fields from `reason` on explain another status, or a reduced output.

    Their amounts are in `unit`: dollars as a decimal string, or tokens as an integer.
    """

    status: Required[HoldStatus]
    cost_usd: str
    tokens: int
    output_tokens: Annotated[int, Field(description="With `output_cap`: the output that the amounts are for")]
    can_batch: Annotated[bool, Field(description="Little of each budget is held, so the step need not be sent at once")]
    reason: str
    message: str
    budget: str
    budget_id: int
    unit: str
    limit: str | int
    spent: str | int
    needed: str | int
    needed_for_output: str | int
    resets_at: Annotated[str, Field(json_schema_extra={"format": "date-time"})]
    approval_id: int


class HoldKeysRequest(TypedDict):
    """The holds to renew or release."""

    holds: Annotated[list[HoldKey], Field(max_length=MAX_HOLD_BATCH_SIZE)]


class RenewRequest(HoldKeysRequest, total=False):
    ttl_s: Annotated[int | None, Field(default=None, ge=1, le=MAX_HOLD_TTL_S, description="Replaces each hold's own")]


class RenewResponse(TypedDict):
    missing: Annotated[list[HoldKey], Field(description="The requested holds that do not exist")]


# GET /policy

BudgetPeriod = Literal["run", "hour", "day", "week", "month", "total"]
BudgetUnit = Literal["usd", "tokens"]
OnOutage = Literal["stop", "continue"]
StopReason = Literal["stopped", "loop"]


class PolicyBudget(TypedDict):
    """A budget that blocks, or overrides another.

    `agent` and `user` are each a name, "" for all together, or "*" for each separately.
    """

    id: int
    agent: str
    user: str
    tag: Annotated[str, Field(description='"key:value", "key:*" for each value separately, or "" for any tags')]
    overrides: Annotated[int | None, Field(description="The id of a budget that does not apply where this one does")]
    period: BudgetPeriod
    unit: BudgetUnit
    on_outage: OnOutage
    sub_agents: Annotated[bool, Field(description="Whether an agent is also charged for its sub-agents' calls")]
    matches_prefix: Annotated[bool, Field(description="Whether `agent` is a prefix followed by *")]


class PolicyPrice(TypedDict):
    """A project's price rule for one model name: its own `rates`, or those of `alias_of`."""

    model: str
    since_us: Microseconds
    rates: Annotated[dict[str, str], Field(description="Dollars by genai-prices' price key, such as input_mtok")]
    alias_of: str


class PolicyDiscount(TypedDict):
    """A project's discount on the catalog's prices. An empty `provider` or `model` matches any."""

    provider: str
    model: str
    since_us: Microseconds
    discount_percent: str


class Policy(TypedDict):
    """What a client needs to enforce stops, and to know which calls need a hold."""

    version: str
    budgets: list[PolicyBudget]
    prices: list[PolicyPrice]
    discounts: NotRequired[list[PolicyDiscount]]
    # What the requesting key is bound to. These replace the agent, end user and tags of every call.
    bound_agent: NotRequired[str]
    bound_user: NotRequired[str]
    bound_tags: NotRequired[list[str]]
    suspended_agents: list[str]
    stopped_runs: Annotated[dict[str, StopReason], Field(description="The reason for each stop, by trace id")]


# POST /heartbeat

DropCategory = Literal["content", "steps", "paid_steps"]
DropReason = Literal["no_room", "too_large", "rejected", "unreadable"]


class DropCount(TypedDict):
    what: DropCategory
    reason: DropReason
    count: Annotated[int, Field(gt=0, le=10**12, description="The running total for this process")]


class DropReport(TypedDict):
    """What one process has dropped since it started."""

    process: Annotated[SpanId, Field(description="A random id, unique to the process")]
    service: Annotated[str, Field(max_length=1000)]
    counts: Annotated[list[DropCount], Field(max_length=len(get_args(DropCategory)) * len(get_args(DropReason)))]


class Heartbeat(TypedDict, total=False):
    trace_ids: Annotated[list[TraceId], Field(default=[], max_length=MAX_HEARTBEAT_RUNS, description="Open runs")]
    drops: Annotated[DropReport | None, Field(default=None)]
