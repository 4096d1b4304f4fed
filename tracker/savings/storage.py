"""Writes the results of the analysis, and keeps each day's project totals equal to the sum of its agents'."""

from collections.abc import Mapping, Sequence

from django.db.models import Count, Max, Sum

from tracker.accounts.project_lock import lock_project
from tracker.db import bulk
from tracker.savings.analysis import TOKEN_COLUMNS, AnalysisResults
from tracker.savings.models import ALL_AGENTS, AgentDay, DayRow, Finding, ProjectDay, TokenUsage, ToolUse

_SUMMED_USAGE_COLUMNS = ("call_count", "cost_nanos", *TOKEN_COLUMNS)


def replace_results(
    project_id: int,
    day_us: int,
    fingerprints: Mapping[str, str],
    results_by_agent: Mapping[str, AnalysisResults],
    repeat_after_us: int,
) -> None:
    """Replace the rows of each root agent in `fingerprints`. One with an empty fingerprint has no runs left."""
    agent_days = []
    rows: list[DayRow] = []
    for agent, fingerprint in fingerprints.items():
        results = results_by_agent.get(agent, AnalysisResults([], [], []))
        for row in (*results.findings, *results.tool_uses, *results.token_usages):
            row.root_agent = agent
            rows.append(row)
        if fingerprint:
            analyzed_nanos = sum(usage.cost_nanos for usage in results.token_usages)
            agent_days.append(
                AgentDay(
                    root_agent=agent,
                    fingerprint=fingerprint,
                    analyzed_nanos=analyzed_nanos,
                    repeat_after_us=repeat_after_us,
                )
            )
    rows += agent_days

    with lock_project(project_id):
        for model in (AgentDay, Finding, ToolUse, TokenUsage):
            model.objects.filter(project=project_id, day_us=day_us, root_agent__in=[*fingerprints, ALL_AGENTS]).delete()
            _insert_rows(project_id, day_us, model, [row for row in rows if type(row) is model])
        _update_project_totals(project_id, day_us)


def mark_day_current(project_id: int, day_us: int, fingerprint: str) -> None:
    """Record that every agent's analysis of the day is up to date. An empty `fingerprint` means that it has no runs."""
    with lock_project(project_id):
        day = ProjectDay.objects.filter(project=project_id, day_us=day_us)
        if fingerprint:
            day.update(fingerprint=fingerprint)
        else:
            day.filter(agent_count=0).delete()


def _update_project_totals(project_id: int, day_us: int) -> None:
    groups = TokenUsage.objects.filter(project=project_id, day_us=day_us).values_list("model", "size_class")
    columns = ("model", "size_class", "max_input_tokens", *_SUMMED_USAGE_COLUMNS)
    usages = [
        TokenUsage(root_agent=ALL_AGENTS, agent=ALL_AGENTS, **dict(zip(columns, values, strict=True)))
        for values in groups.annotate(Max("max_input_tokens"), *(Sum(column) for column in _SUMMED_USAGE_COLUMNS))
    ]
    _insert_rows(project_id, day_us, TokenUsage, usages)
    totals = AgentDay.objects.filter(project=project_id, day_us=day_us).aggregate(
        agent_count=Count("id"), analyzed_nanos=Sum("analyzed_nanos", default=0)
    )
    ProjectDay.objects.update_or_create(project_id=project_id, day_us=day_us, defaults={"fingerprint": "", **totals})


def _insert_rows(project_id: int, day_us: int, model: type[DayRow], rows: Sequence[DayRow]) -> None:
    """Insert `rows`. `bulk_create` would hold the project's lock several times as long."""
    columns = tuple(field.attname for field in model._meta.concrete_fields if not field.primary_key)
    for row in rows:
        row.project_id = project_id
        row.day_us = day_us
    bulk.insert_rows(model, columns, [[getattr(row, column) for column in columns] for row in rows])
