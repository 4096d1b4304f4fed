"""A tool's failures, by error type and then by message template."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from django.db.models import Count, F, QuerySet

from tracker.columnar.arrays import np
from tracker.columnar.cache import get_cache
from tracker.columnar.segments import find_coverage
from tracker.columnar.table import Table
from tracker.common.timestamps import DAY_US
from tracker.db.planner_hints import select_ids_first, suppress_index
from tracker.runs.models import Run, Step
from tracker.runs.time_range import TimeRange
from tracker.usage.insights.common import InsightSchema, TimestampOut
from tracker.usage.insights.message_templates import find_templates

SAMPLE_SIZE = 2000
OLDER_SAMPLE_SIZE = 100  # for each error type that the latest `SAMPLE_SIZE` failures do not include
MAX_CLASSES = 20
MAX_GROUPS_PER_CLASS = 5
MAX_EXAMPLES = 8


class FailureExample(InsightSchema):
    run_id: str
    step_id: str
    agent: str
    started_at_us: TimestampOut


class FailureGroup(InsightSchema):
    """Failures with the same error type and message template."""

    error_type: str
    template: str  # with `*` for each part that varies
    message: str  # of the latest failure
    count: int  # among the failures that were read
    examples: list[FailureExample]


class FailureClass(InsightSchema):
    """All failures with one error type."""

    error_type: str
    count: int
    ungrouped_count: int  # those in none of its groups: they have rarer templates, or were not read


class ToolFailures(NamedTuple):
    read_count: int
    class_count: int
    classes: list[FailureClass]  # the `MAX_CLASSES` largest
    groups: list[FailureGroup]  # the largest of each class, in the order of `classes`


def group_tool_failures(project_id: int, period: TimeRange, tool: str, agent: str | None) -> ToolFailures:
    """Count every failure of `tool` by error type, and group the latest ones by message template."""
    failures = _filter_failures(project_id, tool, period.since_us, period.until_us)
    if agent:
        failures = failures.filter(agent=agent)
    sample = _read_latest(failures, SAMPLE_SIZE, is_index_covering=not agent)
    counts = Counter(step.error_type for step in sample)
    if len(sample) == SAMPLE_SIZE:
        # Segments do not have the agent of a failure.
        counts = _count_rows(failures) if agent else _count_failures(project_id, period, tool)
        counts = Counter(dict(sorted(counts.items())))  # equal counts are listed by name
    steps_by_type = defaultdict(list)
    for step in sample:
        steps_by_type[step.error_type].append(step)

    classes = []
    steps_by_group: dict[tuple[str, str], list[Any]] = {}
    for error_type, count in counts.most_common(MAX_CLASSES):
        if error_type not in steps_by_type:
            steps_by_type[error_type] = _read_latest(failures.filter(error_type=error_type), OLDER_SAMPLE_SIZE)
        largest_groups = _group_by_template(steps_by_type[error_type])[:MAX_GROUPS_PER_CLASS]
        steps_by_group |= {(error_type, template): steps for template, steps in largest_groups}
        grouped_count = sum(len(steps) for _, steps in largest_groups)
        classes.append(FailureClass(error_type=error_type, count=count, ungrouped_count=count - grouped_count))
    return ToolFailures(
        read_count=sum(map(len, steps_by_type.values())),
        class_count=len(counts),
        classes=classes,
        groups=_build_groups(steps_by_group),
    )


def _filter_failures(project_id: int, tool: str, since_us: int, until_us: int) -> QuerySet[Step]:
    return Step.objects.filter(
        project=project_id, tool_failures=1, name=tool, billed_us__gte=since_us, billed_us__lt=until_us
    )


def _count_rows(failures: QuerySet[Step]) -> Counter[str]:
    return Counter(dict(failures.values_list("error_type").annotate(Count("id"))))


def _count_failures(project_id: int, period: TimeRange, tool: str) -> Counter[str]:
    """Count the failures of `tool` by error type, from segments where possible.

    A segment has the failures of the visible runs that started in it, so a range's segments may lack some of its
    failures. The index gives the total without reading a row, which shows whether they do.
    """
    failures = _filter_failures(project_id, tool, period.since_us, period.until_us)
    segments, gaps = find_coverage(project_id, period.since_us - DAY_US, period.until_us)
    if not segments:
        return _count_rows(failures)
    table = Table(get_cache(), segments, "run failure", required_column="id")
    times_us = table.read_column("billed_us").astype(np.int64, copy=False)
    is_match = table.match_any("tool", [tool]) & (times_us >= period.since_us) & (times_us < period.until_us)
    counts: Counter[str] = Counter()
    for start_us, end_us in gaps:
        is_match &= (times_us < start_us) | (times_us >= end_us)
        counts += _count_rows(_filter_failures(project_id, tool, max(start_us, period.since_us), end_us))
    counts.update(table.cache.get_dictionary("error_type").decode(table.read_column("error_type")[is_match]))
    return counts if counts.total() == failures.count() else _count_rows(failures)


def _read_latest(failures: QuerySet[Step], count: int, *, is_index_covering: bool = False) -> list[Any]:
    columns = ("run", "span_id", "agent", "started_us", "error_type", "error_message")
    # For an indexed order, SQLite would scan the index of all steps' times, unless the failures' index is covering.
    unindexed_order = suppress_index(F("billed_us")).desc()
    latest = failures.order_by("-billed_us" if is_index_covering else unindexed_order)[:count]
    return list(select_ids_first(latest, unindexed_order).values_list(*columns, named=True))


def _group_by_template(steps: list[Any]) -> list[tuple[str, list[Any]]]:
    """Return each template with its steps, most frequent first."""
    templates = find_templates(step.error_message for step in steps)
    steps_by_template = defaultdict(list)
    for step in steps:
        steps_by_template[templates[step.error_message]].append(step)
    return sorted(steps_by_template.items(), key=lambda item: -len(item[1]))


def _build_groups(steps_by_group: dict[tuple[str, str], list[Any]]) -> list[FailureGroup]:
    run_ids = {step.run for steps in steps_by_group.values() for step in steps[:MAX_EXAMPLES]}
    trace_ids = dict(Run.objects.filter(id__in=run_ids).values_list("id", "trace_id"))
    return [
        FailureGroup(
            error_type=error_type,
            template=template,
            message=steps[0].error_message,
            count=len(steps),
            examples=[
                FailureExample(
                    run_id=trace_ids[step.run], step_id=step.span_id, agent=step.agent, started_at_us=step.started_us
                )
                for step in steps[:MAX_EXAMPLES]
            ],
        )
        for (error_type, template), steps in steps_by_group.items()
    ]
