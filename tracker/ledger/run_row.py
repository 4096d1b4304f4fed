"""The ledger's in-memory run, and how its fields are derived from incoming steps."""

from msgspec import Struct

from runtab.core import protocol
from runtab.core.money import to_nanos
from runtab.core.names import normalize_name
from runtab.core.tags import decode_tags, format_tags
from tracker.common.timestamps import MINUTE_US, SECOND_US
from tracker.ledger import loop_detection
from tracker.ledger.preprocessing import IncomingStep
from tracker.ledger.row_mapper import RowMapper
from tracker.ledger.step_row import ORIGIN_OWN, StateRank, StepRow
from tracker.runs.labels import Label, LabelSetField
from tracker.runs.models import CODING_AGENT_SOURCES, SDK_SOURCE, Run
from tracker.runs.totals import ZERO_TOTALS, Totals

# A running run is abandoned after this long without a step or a heartbeat. Only the SDK sends heartbeats.
SDK_IDLE_TIMEOUT_US = 90 * SECOND_US
OTLP_IDLE_TIMEOUT_US = 15 * MINUTE_US

# A rank packs a priority into its high bits, and a start time below them. The step with the lowest rank supplies the
# run's fields, so the result does not depend on arrival order. Ranks are stored, so these values must not change.
_PRIORITY_UNIT = 2**56
_UNRANKED = 2**62
# The priorities of `agent_rank`. They are two apart, because the start time is doubled to make space for a tie-breaker.
_AGENT_NAMED_BY_ROOT = 0 * _PRIORITY_UNIT
_AGENT_NAMED_BY_DESCENDANT = 2 * _PRIORITY_UNIT
_AGENT_NOT_NAMED = 4 * _PRIORITY_UNIT
# The priorities of `root_rank`. Each is followed by one for every lower `StateRank`.
_ROOT_STEP = 0 * _PRIORITY_UNIT
_DESCENDANT_AGENT_STEP = len(StateRank) * _PRIORITY_UNIT
_DESCENDANT_AGENT_RANKS = range(_DESCENDANT_AGENT_STEP, 2 * _DESCENDANT_AGENT_STEP)
# The end time is subtracted from these two, so the latest step has the lowest rank.
_CODING_AGENT_MODEL_STEP = (2 * len(StateRank) + 1) * _PRIORITY_UNIT
_CODING_AGENT_OTHER_STEP = _CODING_AGENT_MODEL_STEP + _PRIORITY_UNIT


class RunRow(Struct, eq=False, gc=False):
    """A run. `runs.Run` documents the fields."""

    id: int
    project_id: int
    trace_id: str
    name: str = ""
    agent: str = ""
    user: str = ""
    conversation: str = ""
    labels: str = LabelSetField.EMPTY
    status: str = "running"
    outcome: str = "running"
    open_step_count: int = 0
    started_us: int = 0
    duration_us: int = 0
    expires_us: int = 0
    limit_nanos: int = 0
    step_count: int = 0
    visible_step_count: int = 0
    looping: bool = False
    recent_tool_hashes: str = ""
    agent_rank: int = _UNRANKED
    root_rank: int = _UNRANKED
    activity_rank: int = 0
    checkpoint: str = ""
    attempt_count: int = 1
    resumed_us: int = 0
    replayed_calls: int = 0
    replay_saved_nanos: int = 0
    totals: Totals = ZERO_TOTALS

    # Not stored in the run's row.
    other_users: set[str] | None = None  # the new `RunUser` rows

    def apply_steps(self, steps: list[IncomingStep], now_us: int) -> None:
        """Update the run from `steps`, which are new or have a higher state rank, and are sorted by start time."""
        ended_us = self.started_us + self.duration_us
        labels: set[Label] = set()
        loop_source = self._choose_loop_source(steps, labels)
        previous_tags = None
        for step in steps:
            row = step.row
            payload = step.payload
            is_root = not row.parent_id
            if row.source in CODING_AGENT_SOURCES:
                is_root = False
                self._update_coding_agent_status(row)
            if row.ended_us > ended_us:
                ended_us = row.ended_us
            self._update_agent(row, is_root)
            if row.started_us >= self.resumed_us:
                if is_root or row.kind == "agent":
                    self._update_root_fields(row, payload, is_root)
                    _add_handoff_labels(row, payload, labels)
                if row.status == "stopped":
                    self.outcome = "stopped"
            if report := payload.get("checkpoint"):
                self._apply_checkpoint_report(row, report)
            if row.user and row.user != self.user:
                self._add_user(row.user, is_root)
            conversation = payload.get("conversation")
            if conversation and (is_root or not self.conversation):
                self.conversation = normalize_name(conversation)

            labels.add(("agent", row.agent))
            if (tags := payload.get("tags")) and tags != previous_tags:
                previous_tags = tags
                labels.update(("tag", normalize_name(tag)) for tag in (*tags, *format_tags(decode_tags(row.tags))))
            if row.kind == "tool":
                labels.add(("tool", row.name))
                if loop_source in (None, row.source):
                    self._detect_loop(row, payload.get("fingerprint"))
            elif row.model:
                labels.add(("model", row.model))
            if row.provider:
                labels.add(("provider", row.provider))

        first_row = steps[0].row
        if not self.started_us or first_row.started_us < self.started_us:
            self.started_us = first_row.started_us
        self.duration_us = ended_us - self.started_us
        self.labels = LabelSetField.add_labels(self.labels, labels)
        self.name = self.name or self.agent
        if self.root_rank >= _DESCENDANT_AGENT_STEP:
            self._update_activity_rank(steps)
        self.update_status()
        idle_timeout_us = SDK_IDLE_TIMEOUT_US if first_row.source == SDK_SOURCE else OTLP_IDLE_TIMEOUT_US
        self.expires_us = now_us + idle_timeout_us if self.status == "running" else 0

    def begin_attempt(self, number: int, started_us: int, stored_statuses: list[str]) -> None:
        """Forget how the earlier attempts ended. `stored_statuses` are those of this attempt's stored steps."""
        self.attempt_count = number
        self.resumed_us = started_us
        self.outcome = "stopped" if "stopped" in stored_statuses else "running"
        self.open_step_count = stored_statuses.count("running")
        self.root_rank = _UNRANKED
        self.looping = False
        self.recent_tool_hashes = ""

    def update_status(self) -> None:
        """Set the status to `running` while any step is known to be in progress, and otherwise to the outcome."""
        # Whether the outcome is that of a sub-agent, after which another call was made.
        has_unreported_parent = self.activity_rank % 2 and self.root_rank in _DESCENDANT_AGENT_RANKS
        self.status = "running" if self.open_step_count or has_unreported_parent else self.outcome

    def time_out(self, has_open_agent: bool) -> None:
        """End a run whose idle timeout has passed. It is abandoned if an agent has not ended, and none has failed."""
        self.expires_us = 0
        if self.status == "running":
            is_abandoned = self.outcome == "running" or (self.outcome == "ok" and has_open_agent)
            self.status = "abandoned" if is_abandoned else self.outcome

    def _apply_checkpoint_report(self, row: StepRow, report: protocol.CheckpointReport) -> None:
        self.checkpoint = min(self.checkpoint or report["name"], report["name"])  # sub-agents can have different ones
        if row.is_finished:
            self.replayed_calls += report.get("replayed_calls", 0)
            saved_nanos = self.replay_saved_nanos + to_nanos(report.get("saved_usd", "0"))
            self.replay_saved_nanos = min(saved_nanos, protocol.MAX_LIMIT)

    def _update_activity_rank(self, steps: list[IncomingStep]) -> None:
        """Record which came last: the end of an agent step (an even rank), or the start of an OTLP model call (odd).

        OTLP reports a span only when it has ended. So until the root arrives, a call that starts after every agent
        step has ended is the only evidence that an enclosing agent continues.
        """
        for step in steps:
            row = step.row
            if row.kind == "agent":
                self.activity_rank = max(self.activity_rank, 2 * row.ended_us + 2)
            elif row.kind == "model" and row.source != SDK_SOURCE and row.source not in CODING_AGENT_SOURCES:
                self.activity_rank = max(self.activity_rank, 2 * row.started_us + 1)

    def _add_user(self, user: str, is_root: bool) -> None:
        """Take the user from the root step or, until that names one, from the first step that does."""
        other_user = user
        if is_root or not self.user:
            other_user = self.user
            self.user = user
        if other_user:
            self.other_users = self.other_users or set()
            self.other_users.add(other_user)

    def _update_agent(self, row: StepRow, is_root: bool) -> None:
        """Take the agent from the root step or, until that names one, from the earliest step that does."""
        if row.agent_origin != ORIGIN_OWN:
            priority = _AGENT_NOT_NAMED
        else:
            priority = _AGENT_NAMED_BY_ROOT if is_root else _AGENT_NAMED_BY_DESCENDANT
        rank = priority + 2 * row.started_us + (row.kind != "agent")
        if rank < self.agent_rank or (rank == self.agent_rank and row.agent < self.agent):
            self.agent_rank = rank
            self.agent = row.agent

    def _update_root_fields(self, row: StepRow, payload: protocol.Step, is_root: bool) -> None:
        """Take the name, outcome and limit from the root step or, until it arrives, from the earliest agent step."""
        priority = _ROOT_STEP if is_root else _DESCENDANT_AGENT_STEP
        rank = priority + (StateRank.FINISHED - row.state_rank) * _PRIORITY_UNIT + row.started_us
        if rank < self.root_rank:
            self.root_rank = rank
            self.name = row.name
            if self.outcome != "stopped":
                self.outcome = row.status
            limit_usd = payload.get("limit_usd")
            self.limit_nanos = to_nanos(limit_usd) if limit_usd else 0

    def _choose_loop_source(self, steps: list[IncomingStep], labels: set[Label]) -> str | None:
        """Add the sources of the tool calls in `steps` to `labels`. Return the only one that loop detection may read.

        None means all. Once the SDK reports tools, the other sources' reports would count each repetition again.
        """
        sources = {step.row.source for step in steps if step.row.kind == "tool"}
        if not sources:
            return None
        labels.update(("tool_source", source) for source in sources)
        if LabelSetField.has_label(self.labels, "tool_source", SDK_SOURCE):
            return SDK_SOURCE
        if SDK_SOURCE not in sources:
            return None
        self.recent_tool_hashes = ""
        return SDK_SOURCE

    def _update_coding_agent_status(self, row: StepRow) -> None:
        """Take the outcome from the latest model call, because a coding agent reports no end of a run."""
        is_model_call = row.kind == "model"
        rank = (_CODING_AGENT_MODEL_STEP if is_model_call else _CODING_AGENT_OTHER_STEP) - row.ended_us
        if rank < self.root_rank:
            self.root_rank = rank
            self.name = row.agent
            if self.outcome != "stopped":
                self.outcome = row.status if is_model_call else "ok"

    def _detect_loop(self, row: StepRow, fingerprint: str | None) -> None:
        self.recent_tool_hashes = loop_detection.append_tool_call(self.recent_tool_hashes, row, fingerprint)
        self.looping = self.looping or loop_detection.is_loop(self.recent_tool_hashes)


def _add_handoff_labels(row: StepRow, payload: protocol.Step, labels: set[Label]) -> None:
    """Record the steps whose `traceparent` was taken, and those that were continued: see `Run.is_awaiting_worker`."""
    if payload.get("has_handoff"):
        labels.add(("handoff", row.span_id))
    if payload.get("is_continuation"):
        labels.add(("continued", row.parent_id))


RUN_MAPPER = RowMapper(RunRow, Run)
