"""Builds the savings report. For a project with many agents, a job ranks each preset period in advance."""

from time import monotonic
from typing import Any, get_args

import orjson
from pydantic import Field

from tracker.accounts.models import Project
from tracker.accounts.project_lock import ProjectState, get_project_state, lock_project
from tracker.common.timestamps import now_us
from tracker.db.transactions import read_snapshot
from tracker.runs.time_range import Preset, TimeRangeParams
from tracker.savings.models import ProjectDay, StoredRanking
from tracker.savings.ranking import Ranking, build_ranking
from tracker.savings.scheduling import compute_fingerprint, get_repeat_time_us
from tracker.savings.scope import Coverage, ReportScope, build_scope

DEFAULT_LIMIT = 20
MAX_LIMIT = 100
MAX_AGENT_DAYS_PER_REQUEST = 1000  # a period with more is ranked in advance


class SavingsReport(Ranking):
    coverage: Coverage = Field(description="For the whole project")


def build_savings_report(scope: ReportScope, limit: int = DEFAULT_LIMIT) -> SavingsReport:
    """Return the `limit` largest recommendations, and the total of all of them."""
    stored_json = None
    if not scope.agent:
        stored_json = StoredRanking.objects.filter(**_get_key(scope)).values_list("ranking_json", flat=True).first()
    ranking = Ranking.model_validate_json(stored_json) if stored_json else build_ranking(scope, limit)
    ranking.recommendations = ranking.recommendations[:limit]
    coverage = scope.measure_coverage(None if scope.agent else ranking.analyzed_nanos)
    return SavingsReport(**dict(ranking), coverage=coverage)


def refresh_stored_rankings(skips_recently_built: bool) -> None:
    """Rank each large preset period whose analysis has changed, and delete the rankings of other periods."""
    for project in map(get_project_state, Project.objects.all()):
        fingerprints = _find_large_periods(project)
        for stored in StoredRanking.objects.filter(project=project.id).defer("ranking_json"):
            scope = ReportScope.from_bounds(project, stored.since_us, stored.until_us)
            if scope not in fingerprints:
                with lock_project(project.id):
                    stored.delete()
            elif stored.fingerprint == fingerprints[scope] or (
                skips_recently_built and stored.repeat_after_us > now_us()
            ):
                del fingerprints[scope]
        for scope, fingerprint in fingerprints.items():
            _store_ranking(scope, fingerprint)


def _find_large_periods(project: ProjectState) -> dict[ReportScope, str]:
    """Return the fingerprint of the analysis of each preset period that is too large to rank in a request."""
    scopes = {
        build_scope(project, TimeRangeParams(period=preset).resolve_range(project.zone)) for preset in get_args(Preset)
    }
    days = ProjectDay.objects.filter(project=project.id, day_us__gte=min(scope.days.since_us for scope in scopes))
    rows = list(days.order_by("day_us").values_list("day_us", "agent_count", "analyzed_nanos", "fingerprint"))
    fingerprints = {}
    for scope in scopes:
        period_rows = [row for row in rows if scope.days.since_us <= row[0] < scope.days.until_us]
        if sum(agent_count for _, agent_count, _, _ in period_rows) > MAX_AGENT_DAYS_PER_REQUEST:
            fingerprints[scope] = compute_fingerprint(period_rows)
    return fingerprints


def _store_ranking(scope: ReportScope, fingerprint: str) -> None:
    started_s = monotonic()
    with read_snapshot():
        ranking = build_ranking(scope, MAX_LIMIT)
    fields = {
        "fingerprint": fingerprint,
        "repeat_after_us": get_repeat_time_us(started_s),
        "ranking_json": orjson.dumps(ranking, default=dict).decode(),  # with amounts in nanodollars, unlike the API's
    }
    with lock_project(scope.project.id):
        StoredRanking.objects.update_or_create(**_get_key(scope), defaults=fields)


def _get_key(scope: ReportScope) -> dict[str, Any]:
    return {"project_id": scope.project.id, "since_us": scope.days.since_us, "until_us": scope.days.until_us}
