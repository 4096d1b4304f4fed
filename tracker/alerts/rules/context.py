"""The input of a rule, and helpers for deduplicating its alerts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tracker.accounts.project_lock import ProjectState
from tracker.alerts.models import Occurrence, RuleSettings
from tracker.budgets.models import Counter
from tracker.common.timestamps import DAY_US, to_datetime
from tracker.db import bulk
from tracker.runs.models import Run, Status

MAX_ALERT_AGE_US = DAY_US  # a run or period that ended longer ago than this raises no alert


class RunState(NamedTuple):
    """The columns of a run that rules read. Model instances are too slow at thousands of runs per second."""

    id: int
    trace_id: str
    agent: str
    user: str
    labels: str
    status: str
    outcome: str
    started_us: int
    duration_us: int
    cost_nanos: int
    input_tokens: int
    output_tokens: int
    unpriced_calls: int
    limit_nanos: int
    looping: bool
    overrun: bool
    checkpoint: str
    attempt_count: int
    resumed_us: int

    @property
    def ended_us(self) -> int:
        """The end of the run or, while it is running, the time of its latest activity."""
        return self.started_us + self.duration_us

    @property
    def finished_us(self) -> int | None:
        return None if self.status == Status.RUNNING else self.ended_us


@dataclass(kw_only=True)
class RuleContext:
    """The input of a rule. `runs` and `counters` are empty for trend rules."""

    project: ProjectState
    settings: RuleSettings
    now_us: int
    runs: Sequence[RunState] = ()  # recent runs that have changed
    counters: Sequence[Counter] = ()  # counters that have changed

    def filter_unreported[T](self, subjects_by_key: Mapping[str, T]) -> dict[str, T]:
        """Return the entries whose dedup key has no alert, so that a rule runs no queries for reported subjects."""
        keys = {(self.project.id, dedup_key) for dedup_key in subjects_by_key}
        rows = bulk.select_by_keys(Occurrence, ("dedup_key",), ("project_id", "dedup_key"), keys)
        reported_keys = {dedup_key for (dedup_key,) in rows}
        return {dedup_key: subject for dedup_key, subject in subjects_by_key.items() if dedup_key not in reported_keys}

    def filter_unreported_runs(self, kind: str, runs: Iterable[RunState]) -> dict[str, RunState]:
        """Return, by dedup key, those of `runs` that have no alert of this `kind`."""
        return self.filter_unreported({build_dedup_key(kind, run.id): run for run in runs})

    def load_recent_runs(self, occurrences: Iterable[Occurrence]) -> dict[str, RunState]:
        """Return the runs that the `run_id` facts name, by trace id, unless they ended over `MAX_ALERT_AGE_US` ago."""
        trace_ids = {occurrence.facts["run_id"] for occurrence in occurrences}
        rows = Run.objects.filter_by_trace_ids(self.project.id, *trace_ids).values_list(*RunState._fields)
        runs = map(RunState._make, rows)
        return {run.trace_id: run for run in runs if run.ended_us > self.now_us - MAX_ALERT_AGE_US}

    def get_stage_after_cooldown(self, dedup_key: str, cooldown_us: int) -> str | None:
        """Return the dedup stage for a recurring alert, or None if `dedup_key` had an alert within `cooldown_us`."""
        earlier_alerts = Occurrence.objects.filter(project_id=self.project.id, dedup_key=dedup_key)
        if earlier_alerts.filter(created_at__gt=to_datetime(self.now_us - cooldown_us)).exists():
            return None
        return str(self.now_us // cooldown_us)


def build_dedup_key(kind: str, *subject: str | int) -> str:
    """Return the key of alerts of this `kind` about `subject`. Keys are stored, so the format must not change.

    Strings are prefixed with their length, so that different subjects never have the same key.
    """
    return ":".join([kind, *(f"{len(part)}'{part}" if isinstance(part, str) else str(part) for part in subject)])
