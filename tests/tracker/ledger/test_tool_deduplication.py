"""A tool call that the SDK and an instrumentor both report counts once, in any order of arrival."""

import itertools

import pytest

from tests.support.steps import as_running, make_agent_step, make_tool_step
from tracker.accounts.models import Project
from tracker.accounts.project_lock import get_project_state
from tracker.common.timestamps import SECOND_US
from tracker.ingest.pipeline import ingest_steps
from tracker.ledger.verify import find_mismatches
from tracker.runs.models import SDK_SOURCE, Run

pytestmark = pytest.mark.django_db

_project_numbers = itertools.count()


def record_run(*batches):
    project = get_project_state(Project.objects.create(name=f"p{next(_project_numbers)}"))
    for batch in batches:
        assert ingest_steps(project, ((dict(step), step.get("source", SDK_SOURCE)) for step in batch)) == []
    return Run.objects.get(project_id=project.id)


def make_call(root, start_s, **fields):
    start_us = root["start_us"] + start_s * SECOND_US
    return make_tool_step(root, start_us=start_us, **{"input": {"query": "a"}, "output": "b"} | fields)


@pytest.mark.cluster
def test_overlapping_reports_count_once_in_any_order():
    root = make_agent_step(seconds=60)
    sdk_call = make_call(root, 0, status="error")
    steps = [sdk_call, make_call(root, 0, source="otel", status="error"), make_call(root, 0, source="mcp")]
    orders = [[[step] for step in order] for order in itertools.permutations(steps)]
    for batches in [[steps], [[as_running(sdk_call)], steps, steps], *orders]:
        run = record_run([root], *batches)
        assert (run.tool_calls, run.tool_failures) == (1, 1)
    assert list(find_mismatches()) == []


@pytest.mark.parametrize(
    "fields",
    [
        {"start_s": 0},
        {"start_s": 5, "source": "otel"},
        {"start_s": 0, "source": "otel", "name": "fetch"},
        {"start_s": 0, "source": "otel", "call": {"cost_usd": "1"}},
    ],
    ids=["same-source", "later", "other-tool", "stated-cost"],
)
def test_distinct_calls_both_count(fields):
    root = make_agent_step(seconds=60)
    assert record_run([root, make_call(root, 0)], [make_call(root, **fields)]).tool_calls == 2


@pytest.mark.parametrize("sources", [(SDK_SOURCE, "otel"), ("otel", SDK_SOURCE)])
@pytest.mark.parametrize(("call_count", "is_looping"), [(4, False), (5, True)])
def test_loop_detection_counts_each_call_once(sources, call_count, is_looping):
    root = make_agent_step(seconds=60)
    batches = [[make_call(root, 2 * index, source=source) for index in range(call_count)] for source in sources]
    run = record_run([root], *batches)
    assert (run.tool_calls, run.looping) == (call_count, is_looping)
