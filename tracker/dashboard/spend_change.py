"""The rows of the table "Why spend changed"."""

from collections.abc import Callable
from typing import NamedTuple

from tracker.dashboard import formatting
from tracker.usage.insights.spend_change import Reason


class CauseDisplay(NamedTuple):
    """The labels of one cause, by the direction of its metric, and the format of that metric."""

    increase_label: str
    decrease_label: str
    neutral_label: str
    format_metric: Callable[[float], str]
    unit: str = ""
    lowers_spend: bool = False  # whether a higher metric means less spend
    is_optional: bool = False  # whether its row is omitted if it had no effect

    def get_label(self, reason: Reason) -> str:
        """Name a direction only if the metric shows it and the effect agrees. A mean can move against all its parts."""
        metric_change = (reason.after or 0) - (reason.before or 0)
        expected_sign = -metric_change if self.lowers_spend else metric_change
        is_shown_as_equal = self.format_metric(reason.before or 0) == self.format_metric(reason.after or 0)
        if is_shown_as_equal or expected_sign * reason.change_nanos <= 0:
            return self.neutral_label
        return self.increase_label if metric_change > 0 else self.decrease_label

    def format_transition(self, reason: Reason) -> str:
        values = (reason.before, reason.after)
        texts = [formatting.NO_VALUE if value is None else self.format_metric(value) for value in values]
        return f"{' → '.join(texts)} {self.unit}"


class CauseRow(NamedTuple):
    label: str
    metric_text: str
    change_nanos: int
    relative_size: float  # as a fraction of the largest change


_CAUSE_DISPLAYS = {
    "runs": CauseDisplay(
        increase_label="More runs",
        decrease_label="Fewer runs",
        neutral_label="Runs",
        format_metric=formatting.format_compact,
    ),
    "calls_per_run": CauseDisplay(
        increase_label="More calls per run",
        decrease_label="Fewer calls per run",
        neutral_label="Calls per run",
        format_metric="{:,.2f}".format,
    ),
    "sub_agent_calls": CauseDisplay(
        increase_label="More calls as a sub-agent",
        decrease_label="Fewer calls as a sub-agent",
        neutral_label="Calls as a sub-agent",
        format_metric=formatting.format_compact,
        unit="calls in other agents' runs",
        is_optional=True,
    ),
    "unpriced_calls": CauseDisplay(
        increase_label="More calls have no price",
        decrease_label="Fewer calls have no price",
        neutral_label="Calls with no price",
        format_metric=formatting.format_percent,
        unit="left out of spend",
        lowers_spend=True,
        is_optional=True,
    ),
    "call_length": CauseDisplay(
        increase_label="Longer prompts",
        decrease_label="Shorter prompts",
        neutral_label="Prompt length",
        format_metric=formatting.format_compact,
        unit="input tokens a call",
    ),
    "reply_length": CauseDisplay(
        increase_label="Longer replies",
        decrease_label="Shorter replies",
        neutral_label="Reply length",
        format_metric=formatting.format_compact,
        unit="output tokens a call",
    ),
    "model_price": CauseDisplay(
        increase_label="More expensive models",
        decrease_label="Cheaper models",
        neutral_label="Model prices",
        format_metric="${:,.2f}".format,
        unit="per million",
    ),
    "caching": CauseDisplay(
        increase_label="More saved by caching",
        decrease_label="Less saved by caching",
        neutral_label="Caching",
        format_metric=formatting.format_percent,
        unit="off list price",
        lowers_spend=True,
    ),
    "paid_tools": CauseDisplay(
        increase_label="More on paid tools",
        decrease_label="Less on paid tools",
        neutral_label="Paid tools",
        format_metric=formatting.format_compact,
        unit="calls",
        is_optional=True,
    ),
}


def build_cause_rows(reasons: list[Reason]) -> list[CauseRow]:
    max_change_nanos = max(abs(reason.change_nanos) for reason in reasons) or 1
    return [
        CauseRow(
            label=_CAUSE_DISPLAYS[reason.cause].get_label(reason),
            metric_text=_CAUSE_DISPLAYS[reason.cause].format_transition(reason),
            change_nanos=reason.change_nanos,
            relative_size=abs(reason.change_nanos) / max_change_nanos,
        )
        for reason in reasons
        if reason.change_nanos or not _CAUSE_DISPLAYS[reason.cause].is_optional
    ]
