"""The data of a step, which the exporter and the budgets read. `tracing.step.Step` adds its lifecycle."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict

from runtab.core.names import normalize_name
from runtab.core.protocol_limits import MAX_ENCLOSING_AGENTS
from runtab.core.tags import Tags, format_tags, override_tags
from runtab.local_limits import LocalLimits
from runtab.pending_context import PendingContext

if TYPE_CHECKING:
    from runtab.core.protocol import Call, CheckpointReport
    from runtab.spend_meter import SpendMeter

_NO_TAGS: Tags = {}

# A "high" step is sent ahead of the queue. An "urgent" one is also sent as soon as it ends.
type ExportPriority = Literal["normal", "high", "urgent"]


class RunCheckpoint(Protocol):
    """What steps require of `checkpoints.checkpoint.Checkpoint`, which documents these methods."""

    def on_step_admitted(self, step: StepData, held_call: Call) -> None: ...

    def on_step_ended(self, step: StepData) -> None: ...

    def bind_task(self, step: StepData, task: object, target: object) -> None: ...

    def bind_function(self, step: StepData, function: Callable[..., Any], target: object) -> Callable[..., Any]: ...

    def find_decorated_call(self, step: StepData) -> Any: ...


class Scope:
    """What the steps of one agent in one run share. A sub-agent's scope has its caller's as `parent`."""

    __slots__ = (
        "agent",
        "checkpoint",
        "enclosing_agents",
        "is_from_framework",
        "is_joined",
        "key_reservations",
        "limits",
        "parent",
        "pending_context",
        "root",
        "spend_meter",
        "tag_list",
        "tags",
        "trace_id",
        "user",
    )

    def __init__(
        self,
        agent: str,
        trace_id: str,
        parent: Scope | None = None,
        user: str | None = None,
        is_joined: bool = False,
        tags: Tags | None = None,
    ) -> None:
        self.agent = agent
        self.trace_id = trace_id
        self.parent = parent
        self.root: Scope = parent.root if parent else self
        self.is_joined: bool = parent.is_joined if parent else is_joined  # the trace began outside this process's SDK
        self.user: str | None = user or (parent.user if parent else None)
        self.limits: LocalLimits | None = parent.limits if parent else None
        self.checkpoint: RunCheckpoint | None = parent.checkpoint if parent else None
        self.pending_context: PendingContext | None = parent.pending_context if parent else None
        self.spend_meter: SpendMeter | None = None  # created by the first paid call
        self.is_from_framework = False  # an integration began it, and not `run` or `@agent`
        self.key_reservations: dict[str, list[int]] | None = None  # on the root scope; see `tools.idempotency`
        self.enclosing_agents: tuple[str, ...] = ()  # normalized and distinct, without `agent`
        self.tags: Tags = parent.tags if parent else _NO_TAGS  # may be shared, so it is replaced and never modified
        self.tag_list: Sequence[str] = parent.tag_list if parent else ()  # `tags`, as the protocol has them
        if parent:
            self.set_enclosing_agents((*parent.enclosing_agents, parent.agent))
        if tags:
            self.add_tags(tags)

    def add_tags(self, tags: Tags) -> None:
        """Add `tags`, which replace this scope's tags with the same keys."""
        self.tags = override_tags(self.tags, tags) if self.tags else tags
        self.tag_list = format_tags(self.tags)

    def set_enclosing_agents(self, names: Iterable[str]) -> None:
        distinct_names = dict.fromkeys(map(normalize_name, names))
        distinct_names.pop(normalize_name(self.agent), None)
        self.enclosing_agents = tuple(distinct_names)[:MAX_ENCLOSING_AGENTS]


class OptionalFields(TypedDict, total=False):
    """The fields of `core.protocol.Step` that most steps lack."""

    parent_id: str  # a span in another process, or of OpenTelemetry
    conversation: str
    tags: list[str]
    limit_usd: str
    checkpoint: CheckpointReport
    has_handoff: bool
    is_continuation: bool
    error_type: str
    error_message: str
    fingerprint: str
    result_of: str
    attributes: Any


class StepData:
    __slots__ = (
        "__weakref__",
        "call",
        "end_us",
        "export_priority",
        "fields",
        "id",
        "input",
        "is_admitted",
        "kind",
        "name",
        "on_ack",
        "output",
        "parent",
        "scope",
        "start_us",
        "status",
    )

    id: str
    kind: str
    name: str
    status: str
    parent: StepData | None
    scope: Scope
    start_us: int
    end_us: int  # 0 while the step runs
    input: bytes  # JSON, or empty
    output: bytes
    call: Call | None  # usage and charge; None for a step that costs nothing
    fields: OptionalFields
    is_admitted: bool  # it passed admission as a paid step, so it may have a hold
    export_priority: ExportPriority
    on_ack: Callable[[], None] | None  # called once the tracker has acknowledged the ended step

    def iter_ancestors(self) -> Iterator[StepData]:
        """Yield the parent, then its parent, up to the root of the run in this process."""
        ancestor = self.parent
        while ancestor is not None:
            yield ancestor
            ancestor = ancestor.parent
