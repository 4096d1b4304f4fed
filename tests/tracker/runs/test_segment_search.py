"""A run search gives the same pages and totals with segments as without."""

import random
from datetime import UTC, datetime

from tests.support.segments import build_segments
from tests.support.steps import make_agent_step, make_step_with_cost, make_tool_step
from tracker.accounts.project_lock import get_project_state
from tracker.common.timestamps import HOUR_US, to_datetime, to_us
from tracker.runs.filters import RunSearchParams
from tracker.runs.labels import LabelSetField
from tracker.runs.search import search_runs
from tracker.usage.run_totals import sum_matching_runs

FIRST_US = to_us(datetime(2025, 2, 1, tzinfo=UTC))
FILTER_VALUES = {
    "agent": ["alpha"],
    "error_type": ["ValueError", "KeyError"],
    "failed_tool": ["search", "absent"],
    "involving": ["alpha", "beta", "absent"],
    "max_cost_usd": ["2"],
    "min_cost_usd": ["2"],
    "model": ["o3", "(none)"],
    "provider": ["openai", "(none)"],
    "q": ["ALPH", "absent", "000000"],
    "status": ["ok"],
    "tag": [["team:a"], ["team:b", "nightly"], ["team:(none)"], ["url:a:b"], ["team:absent"]],
    "tool": ["search", "(none)"],
    "user": ["(none)"],
    "looping": [False],
}


def generate_run(rng):
    def choose_fields():
        tags = rng.sample(["team:a", "team:b", "nightly", "url:a:b", "long:" + "x" * 100], rng.randrange(3))
        return {"tags": tags, "user": rng.choice([None, "acme"]), "start_us": start_us}

    start_us = FIRST_US + rng.randrange(12) * HOUR_US // 2
    status = rng.choice(["ok", "ok", "error"])
    root = make_agent_step(
        rng.choice(["alpha", "beta"]), seconds=rng.choice([1, 5000]), status=status, **choose_fields()
    )
    worker = make_agent_step(rng.choice(["alpha", "beta"]), root, **choose_fields())
    calls = [
        make_step_with_cost(rng.randrange(4), root, model=rng.choice(["gpt-4o", "o3"]), **choose_fields()),
        make_step_with_cost(1, worker, input_tokens=rng.randrange(1, 4), **choose_fields()),
        make_tool_step(worker, **choose_fields()),
        make_tool_step(root, status="error", error_type=rng.choice(["ValueError", "OSError"]), **choose_fields()),
    ]
    return [root, worker, *rng.sample(calls, rng.randrange(4))]


def generate_search(rng):
    values = {name: rng.choice(FILTER_VALUES[name]) for name in rng.sample([*FILTER_VALUES], rng.choice([1, 1, 2]))}
    if "error_type" in values:
        values["failed_tool"] = "search"
    bounds_us = sorted(FIRST_US + rng.randrange(14) * HOUR_US // 2 for _ in range(2))
    for name, time_us in zip(("since", "until"), bounds_us, strict=True):
        if rng.random() < 0.3:
            values[name] = to_datetime(time_us).isoformat()
    sort = rng.choice(["started", "cost", "tokens", "duration"])
    return RunSearchParams(**values, sort=sort, order=rng.choice(["asc", "desc"]), limit=7)


def read_search(project, params):
    """Return the totals, and the run ids of the first two pages."""
    pages = [search_runs(project, params)]
    if cursor := pages[0].next:
        pages.append(search_runs(project, params.model_copy(update={"cursor": cursor})))
    run_count, totals = sum_matching_runs(project, params)
    return run_count, totals.cost_nanos, totals.tokens, [([run.id for run in page.runs], page.next) for page in pages]


def test_search_has_the_same_pages_and_totals_with_segments(api, project, monkeypatch):
    monkeypatch.setattr(LabelSetField, "MAX_ENCODED_LENGTH", 130)
    rng = random.Random(21)
    api.send(*(step for _ in range(60) for step in generate_run(rng)))
    searches = [generate_search(rng) for _ in range(50)]
    state = get_project_state(project)
    expected_results = [read_search(state, params) for params in searches]

    build_segments(project, FIRST_US + HOUR_US, FIRST_US + 2 * HOUR_US, FIRST_US + 3 * HOUR_US)
    build_segments(project, FIRST_US + 4 * HOUR_US, FIRST_US + 5 * HOUR_US)
    for params, expected in zip(searches, expected_results, strict=True):
        assert read_search(state, params) == expected, params.model_dump(exclude_defaults=True)


def test_agent_with_a_newline_in_its_name_is_found_in_a_segment(api, project):
    root = make_agent_step("a\nb", start_us=FIRST_US)
    api.send(root, make_agent_step("c\nd", root))
    build_segments(project, FIRST_US, FIRST_US + HOUR_US)
    assert [len(api.get("/runs", involving=name)["results"]) for name in ("a\nb", "c\nd", "c d")] == [1, 1, 0]
