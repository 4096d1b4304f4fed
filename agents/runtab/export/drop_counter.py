"""Counts dropped steps and content by reason, for the log and the tracker."""

import os
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from runtab.export.encoding import EncodedStep
from runtab.internal_errors import logger

if TYPE_CHECKING:
    from runtab.core.protocol import DropCategory, DropReason, DropReport

_CATEGORY_MESSAGES = {
    "content": "the content of {:,} step(s)",
    "steps": "{:,} free step(s)",
    "paid_steps": "{:,} paid step(s)",
}
_REASON_MESSAGES = {
    "no_room": "its memory or spool is full",
    "too_large": "too large for the tracker, or for a proxy before it",
    "rejected": "rejected by the tracker",
    "unreadable": "could not be encoded or read back",
}


class DropCounter:
    def __init__(self, service: str) -> None:
        self.process_id = os.urandom(8).hex()
        self._service = service
        self._counts: Counter[tuple[DropCategory, DropReason]] = Counter()
        self._details: dict[DropReason, str] = {}
        self._logged_counts: dict[tuple[DropCategory, DropReason], int] = {}
        self._last_report: DropReport | None = None

    def increment(self, category: DropCategory, reason: DropReason, detail: str = "", count: int = 1) -> None:
        """Add to a counter. Takes no lock and writes no log, so it is safe wherever a step can end."""
        self._counts[category, reason] += count
        if detail:
            self._details.setdefault(reason, detail)

    def record_dropped_steps(self, steps: Iterable[EncodedStep], reason: DropReason, detail: str = "") -> None:
        """Count the ended ones among `steps`. A running step is sent again when it ends."""
        for step in steps:
            if step.is_ended:
                self.increment("paid_steps" if step.is_paid else "steps", reason, detail)

    def drop_content(self, steps: list[EncodedStep], reason: DropReason) -> list[EncodedStep]:
        """Return `steps` without their content, and count what was removed."""
        for step in steps:
            if step.has_content and step.is_ended:
                self.increment("content", reason)
        return [step.strip_content() for step in steps]

    def log_counts(self, is_final: bool = False) -> None:
        """Log the first drop of each category and reason. If `is_final`, also log the totals that have grown since."""
        for (category, reason), count in self._counts.copy().items():
            logged_count = self._logged_counts.get((category, reason))
            if logged_count is None or (is_final and logged_count < count):
                self._logged_counts[category, reason] = count
                subject = _CATEGORY_MESSAGES[category].format(count)
                detail = f" ({self._details[reason]})" if reason in self._details else ""
                logger.warning("runtab has dropped %s: %s%s.", subject, _REASON_MESSAGES[reason], detail)

    def get_unreported_counts(self) -> DropReport | None:
        """Return the cumulative counts for a heartbeat, or None if the tracker already has them."""
        if not self._counts:
            return None
        report: DropReport = {
            "process": self.process_id,
            "service": self._service,
            "counts": [
                {"what": category, "reason": reason, "count": count}
                for (category, reason), count in self._counts.copy().items()
            ],
        }
        return None if report == self._last_report else report

    def mark_reported(self, report: DropReport) -> None:
        self._last_report = report
