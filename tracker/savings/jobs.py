"""Keeps the analysis of the last `ANALYZED_DAYS` days up to date, in about a tenth of one core.

An agent's day is analyzed again when the rollups of its runs change. That covers late steps, ended runs, new prices
and imports, and needs nothing from ingest.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from time import monotonic, thread_time
from typing import NamedTuple

from tracker.accounts.models import Project
from tracker.accounts.project_lock import ProjectState, get_project_state
from tracker.common.http import DATABASE_UNAVAILABLE_ERRORS
from tracker.common.timestamps import DAY_US, get_period_bounds, get_period_start, now_us
from tracker.db.transactions import read_snapshot
from tracker.savings import storage
from tracker.savings.analysis import analyze_runs
from tracker.savings.loading import load_day_runs
from tracker.savings.models import AgentDay, ProjectDay
from tracker.savings.report import refresh_stored_rankings
from tracker.savings.scheduling import compute_fingerprint, get_repeat_time_us
from tracker.usage.insights.common import GroupedUsage, group_by_first_field, sum_aggregates
from tracker.usage.queries import query_usage
from tracker.usage.rollups import has_pending_deltas

logger = logging.getLogger(__name__)

ANALYZED_DAYS = 90
TIME_SLICE_S = 0.2  # no further batch is begun after this time
PAUSE_FACTOR = 9  # the job then pauses for this many times the CPU time that it used
BATCH_STEPS = 3000
COMMAND_BATCH_STEPS = 15_000  # each batch sums its whole day again, so larger ones are faster
BUSY_DELTA_COUNT = 300  # deltas are merged every second, so this many indicate about 1,000 steps a second or more
MAX_BUSY_WAIT_S = 60  # under sustained ingest, the job runs once in this time

_paused_until_s = monotonic()


class _OutdatedAgent(NamedTuple):
    repeat_after_us: int
    name: str
    fingerprint: str  # empty if it has no runs left on that day
    min_step_count: int

    @property
    def is_due(self) -> bool:
        return self.repeat_after_us <= now_us()


def analyze_next_days() -> None:
    """Analyze outdated days for `TIME_SLICE_S`, newest first, unless ingest is busy or this process is pausing."""
    global _paused_until_s
    waited_s = monotonic() - _paused_until_s
    if waited_s < 0 or (waited_s < MAX_BUSY_WAIT_S and has_pending_deltas(BUSY_DELTA_COUNT)):
        return
    started_cpu_s = thread_time()
    deadline = monotonic() + TIME_SLICE_S
    for _ in _iterate_analyses(BATCH_STEPS, skips_recently_analyzed=True):
        if monotonic() > deadline:
            break
    refresh_stored_rankings(skips_recently_built=True)
    _paused_until_s = monotonic() + PAUSE_FACTOR * (thread_time() - started_cpu_s)


def analyze_outdated_days() -> int:
    """Analyze every outdated day without a pause. Return their number, counted for each agent."""
    day_count = 0
    for _ in range(2):  # the second pass finds the days unchanged, and marks them
        day_count += sum(_iterate_analyses(COMMAND_BATCH_STEPS, skips_recently_analyzed=False))
    refresh_stored_rankings(skips_recently_built=False)
    return day_count


def _iterate_analyses(batch_steps: int, skips_recently_analyzed: bool) -> Iterator[int]:
    """Analyze one batch of agents on one day for each item, which is the number of those agents."""
    projects = map(get_project_state, Project.objects.all())
    days = [(day_us, project) for project in projects for day_us in _find_changed_days(project)]
    for day_us, project in sorted(days, key=lambda day: -day[0]):
        outdated_agents = _find_outdated_agents(project, day_us)
        due_agents = [agent for agent in outdated_agents if not skips_recently_analyzed or agent.is_due]
        for batch in _split_into_batches(due_agents, batch_steps):
            _analyze_batch(project, day_us, {agent.name: agent.fingerprint for agent in batch})
            yield len(batch)
        if not outdated_agents:
            yield 0


def _split_into_batches(agents: list[_OutdatedAgent], batch_steps: int) -> Iterator[list[_OutdatedAgent]]:
    """Yield batches of at most `batch_steps`, or of one agent."""
    batch: list[_OutdatedAgent] = []
    step_count = 0
    for agent in agents:
        if batch and step_count + agent.min_step_count > batch_steps:
            yield batch
            batch = []
            step_count = 0
        batch.append(agent)
        step_count += agent.min_step_count
    if batch:
        yield batch


def _find_changed_days(project: ProjectState) -> list[int]:
    since_us = get_period_start("day", now_us() - ANALYZED_DAYS * DAY_US, project.zone)
    with read_snapshot():
        usage_by_day = group_by_first_field(query_usage(project, since_us, by=["day", "name"], dimensions=["run"]))
        days = ProjectDay.objects.filter(project=project.id, day_us__gte=since_us)
        fingerprints = dict(days.values_list("day_us", "fingerprint"))
    return [
        day_us
        for day_us in usage_by_day.keys() | fingerprints.keys()
        if not usage_by_day[day_us] or fingerprints.get(day_us) != _compute_usage_fingerprint(usage_by_day[day_us])
    ]


def _find_outdated_agents(project: ProjectState, day_us: int) -> list[_OutdatedAgent]:
    """Return the agents whose analysis of the day is outdated, longest overdue first.

    If there is none, this marks the day as up to date.
    """
    start_us, end_us = get_period_bounds("day", day_us, project.zone)
    if start_us != day_us:  # it is a day of the project's earlier time zone, and so has no runs
        end_us = day_us
    with read_snapshot():
        day_usage = query_usage(project, day_us, end_us, by=["name"], dimensions=["run"])
        usage = group_by_first_field(query_usage(project, day_us, end_us, by=["agent", "name"], dimensions=["run"]))
        rows = AgentDay.objects.filter(project=project.id, day_us=day_us).values_list(
            "root_agent", "fingerprint", "repeat_after_us"
        )
        stored = {agent: (fingerprint, repeat_after_us) for agent, fingerprint, repeat_after_us in rows}
    outdated_agents = []
    for agent in usage.keys() | stored.keys():
        stored_fingerprint, repeat_after_us = stored.get(agent, ("", 0))
        fingerprint = _compute_usage_fingerprint(usage[agent])
        if fingerprint != stored_fingerprint:
            totals = sum_aggregates(usage[agent].values())
            run_count = sum(aggregate.runs for aggregate in usage[agent].values())
            step_count = max(run_count, totals.model_calls + totals.tool_calls)
            outdated_agents.append(_OutdatedAgent(repeat_after_us, agent, fingerprint, step_count))
    if not outdated_agents:
        storage.mark_day_current(project.id, day_us, _compute_usage_fingerprint(day_usage))
    return sorted(outdated_agents)


def _analyze_batch(project: ProjectState, day_us: int, fingerprints: dict[str, str]) -> None:
    """Replace the analysis of each agent in `fingerprints`, or delete it if its fingerprint is empty."""
    started_s = monotonic()
    agents = [agent for agent, fingerprint in fingerprints.items() if fingerprint]
    runs_by_agent = defaultdict(list)
    results = {}
    try:
        for run in load_day_runs(project, agents, day_us):
            runs_by_agent[run.agent].append(run)
        results = {agent: analyze_runs(runs) for agent, runs in runs_by_agent.items()}
    except DATABASE_UNAVAILABLE_ERRORS:
        raise
    except Exception:  # one batch's content must not block every other, so its spend is stored as not analyzed
        logger.exception("The savings analysis failed for day_us=%d and the agents %r.", day_us, agents)
    storage.replace_results(project.id, day_us, fingerprints, results, get_repeat_time_us(started_s))


def _compute_usage_fingerprint(usage: GroupedUsage) -> str:
    """Return a hash of the runs' counts and totals, or "" if there are no runs."""
    values = sorted((outcome, aggregate.runs, tuple(aggregate.totals)) for outcome, aggregate in usage.items())
    return compute_fingerprint(values) if values else ""
