"""The declaration of an alert rule."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tracker.alerts.models import Alert, Occurrence
from tracker.alerts.rules.context import RuleContext


class Trigger(Enum):
    """When a rule runs."""

    CHANGE = auto()  # several times a second, on the runs, counters and approvals that have changed
    TREND = auto()  # twice a minute, on rollups and counters


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One kind of alert.

    `find_alerts` yields unsaved alerts. The outbox discards any whose dedup key and stage are already stored, and
    merges those that have the same `group_key`. `find_resolved` yields those of the given occurrences whose cause has
    ended.
    """

    kind: str  # stored, and public in the API
    label: str  # a short name, for lists and filters
    description: str  # completes "Raise an alert when" on the settings page
    trigger: Trigger
    find_alerts: Callable[[RuleContext], Iterable[Alert]]
    find_resolved: Callable[[RuleContext, Sequence[Occurrence]], Iterable[Occurrence]] | None = None
    resolution_trigger: Trigger | None = None  # `trigger` by default; CHANGE calls `find_resolved` every 2 s
