"""Two runs side by side."""

from django.http import HttpResponse
from django.shortcuts import render

from runtab.core.names import normalize_name
from tracker.dashboard import formatting
from tracker.dashboard.decorators import PageRequest, read_only_view
from tracker.dashboard.views.run_detail import get_run_or_404
from tracker.run_analysis.baseline import build_baseline
from tracker.run_analysis.comparison import compare_runs
from tracker.runs.filters import RunSearchParams
from tracker.runs.models import Run
from tracker.runs.search import find_run, search_runs


@read_only_view
def run_comparison(request: PageRequest, trace_id: str) -> HttpResponse:
    """Compare a run with the run `?with=`, or by default with its agent's run of median cost."""
    run = get_run_or_404(request, trace_id)
    query = normalize_name(request.GET.get("with"))
    other = _find_other_run(request, run, query)
    comparison = compare_runs(run, other) if other else None
    sides = [side for row in comparison.rows for side in (row.left, row.right) if side] if comparison else []
    context = {
        "run": run,
        "other": other,
        "query": query,
        "runs": [run, other],
        "comparison": comparison,
        "decimal_places": formatting.choose_decimal_places(side.cost_nanos for side in sides),
    }
    return render(request, "dashboard/run_comparison.html", context, status=404 if query and not other else 200)


def _find_other_run(request: PageRequest, run: Run, query: str) -> Run | None:
    """Return the latest other run that the run list finds for `query` or, without one, the agent's typical run."""
    if not query:
        baseline = build_baseline(run)
        return find_run(run.project_id, baseline.typical_run_id) if baseline else None
    matches = search_runs(request.project_state, RunSearchParams(q=query.rpartition("/runs/")[2], limit=2)).runs
    return min(matches, key=lambda match: match.id == run.id, default=None)
