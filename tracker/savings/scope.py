"""The days and the agent that a report covers, and how much of their spend has been analyzed."""

from typing import NamedTuple

from django.db.models import Q, QuerySet

from tracker.accounts.project_lock import ProjectState
from tracker.common.timestamps import get_period_bounds, get_period_start
from tracker.runs.time_range import TimeRange
from tracker.savings.models import AnalysisResult, ProjectDay
from tracker.usage.insights.common import InsightSchema, NanosOut, TimestampOut, sum_aggregates
from tracker.usage.queries import query_usage


class Coverage(InsightSchema):
    """The runs that a report is based on: those that started on whole local days."""

    since_us: TimestampOut
    until_us: TimestampOut
    project_spend_nanos: NanosOut
    project_unanalyzed_nanos: NanosOut  # too recent, too old, or beyond a day's limit


class ReportScope(NamedTuple):
    project: ProjectState
    days: TimeRange
    agent: str  # empty for every agent

    @classmethod
    def from_bounds(cls, project: ProjectState, since_us: int, until_us: int, agent: str = "") -> ReportScope:
        return cls(project, TimeRange(since_us, until_us, project.zone), agent)

    def filter_results[M: AnalysisResult](self, results: QuerySet[M]) -> QuerySet[M]:
        results = results.filter(self._build_day_filter())
        return results.filter(agent=self.agent) if self.agent else results

    def sum_project_analyzed_nanos(self) -> int:
        return sum(ProjectDay.objects.filter(self._build_day_filter()).values_list("analyzed_nanos", flat=True))

    def measure_coverage(self, analyzed_nanos: int | None = None) -> Coverage:
        """Compare the project's spend with `analyzed_nanos`, which by default is what has been analyzed by now."""
        run_usage = query_usage(self.project, self.days.since_us, self.days.until_us, dimensions=["run"])
        spend_nanos = sum_aggregates(run_usage.values()).cost_nanos
        if analyzed_nanos is None:
            analyzed_nanos = self.sum_project_analyzed_nanos()
        return Coverage(
            since_us=self.days.since_us,
            until_us=self.days.until_us,
            project_spend_nanos=spend_nanos,
            project_unanalyzed_nanos=max(0, spend_nanos - analyzed_nanos),
        )

    def _build_day_filter(self) -> Q:
        return Q(project=self.project.id, day_us__range=(self.days.since_us, self.days.until_us - 1))


def build_scope(project: ProjectState, period: TimeRange, agent: str = "") -> ReportScope:
    """Return the scope of `period`, widened to whole days."""
    since_us = get_period_start("day", period.since_us, project.zone)
    _, until_us = get_period_bounds("day", max(since_us, period.until_us - 1), project.zone)
    return ReportScope.from_bounds(project, since_us, until_us, agent)
