"""Aggregate spans, attribution and duplicate calls give the same totals in any order of arrival."""

import itertools
import random
from collections import Counter
from typing import NamedTuple

import pytest

from tests.support.steps import as_running, make_agent_step, make_model_step, make_step, make_tool_step
from tracker.accounts.models import Project
from tracker.accounts.project_lock import get_project_state
from tracker.common.timestamps import MINUTE_US, SECOND_US, now_us
from tracker.ingest.pipeline import ingest_steps
from tracker.ledger.verify import find_mismatches
from tracker.runs.models import Run, Step
from tracker.usage.queries import query_usage
from tracker.usage.rollups import merge_pending_deltas

pytestmark = [pytest.mark.django_db, pytest.mark.slow]

_project_numbers = itertools.count()


class AgentUsage(NamedTuple):
    calls: int
    input_tokens: int


def record_batches(batches):
    """Record batches of steps in a new project, and return the usage by agent. A step may have a `source` key."""
    project = get_project_state(Project.objects.create(name=f"p{next(_project_numbers)}"))
    for batch in batches:
        rejections = ingest_steps(project, ((step, step.get("source", "one")) for step in batch))
        assert rejections == []
    return {
        agent: AgentUsage(calls=aggregate.totals.model_calls, input_tokens=aggregate.totals.input_tokens)
        for (agent,), aggregate in query_usage(project, by=["agent"]).items()
        if aggregate.totals.model_calls
    }


def assert_usage_in_any_order(steps, expected):
    """Check the usage for one batch, for a retried batch, and for single steps in up to 12 orders."""
    assert record_batches([steps]) == expected
    assert record_batches([steps, steps]) == expected
    orders = list(itertools.permutations(steps))
    for order in random.Random(1).sample(orders, min(len(orders), 12)):
        assert record_batches([step] for step in order) == expected
    assert list(find_mismatches()) == []


def make_call(input_tokens):
    return {"model": "gpt-4o", "usage": {"input_tokens": input_tokens}}


def test_parent_that_aggregates_its_children_is_not_counted():
    root = make_agent_step(call=make_call(300))
    intermediate = make_step(parent=root)
    assert_usage_in_any_order(
        [root, intermediate, make_model_step(intermediate, 100), make_model_step(intermediate, 200)],
        {"bot": AgentUsage(calls=2, input_tokens=300)},
    )


def test_parent_without_model_children_is_counted():
    root = make_agent_step(call=make_call(300))
    assert_usage_in_any_order([root, make_tool_step(root)], {"bot": AgentUsage(calls=1, input_tokens=300)})


def test_model_span_that_wraps_model_spans_is_not_counted():
    outer = make_model_step(None, 300, agent="bot")
    assert_usage_in_any_order(
        [outer, make_model_step(outer, 100), make_model_step(outer, 200)],
        {"bot": AgentUsage(calls=2, input_tokens=300)},
    )


def test_wrapper_first_sent_as_running_is_not_counted():
    outer = make_model_step(None, 300, agent="bot")
    assert_usage_in_any_order(
        [as_running(outer), make_model_step(outer, 100), make_model_step(outer, 200), outer],
        {"bot": AgentUsage(calls=2, input_tokens=300)},
    )
    assert record_batches([[as_running(outer)], [make_model_step(outer, 300)], [outer]]) == {
        "bot": AgentUsage(calls=1, input_tokens=300)
    }


@pytest.mark.parametrize("source", ["one", "two"])
def test_call_nested_under_an_open_stream_is_counted_separately(source):
    stream = make_model_step(None, 1000, agent="bot", call={"response_id": "a"})
    assert_usage_in_any_order(
        [stream, make_model_step(stream, 20, call={"response_id": "b"}, source=source)],
        {"bot": AgentUsage(calls=2, input_tokens=1020)},
    )


@pytest.mark.parametrize("source", ["one", "two"])
def test_wrapper_with_the_id_of_its_last_response_is_not_counted(source):
    counts = {"input_tokens": 300, "cache_read_tokens": 10, "output_tokens": 200}
    outer = make_model_step(None, agent="bot", call={"response_id": "b", "usage": counts})
    inner = [
        make_model_step(outer, 100, call={"response_id": "a"}, source=source),
        make_model_step(outer, 200, call={"response_id": "b"}, source=source),
    ]
    assert_usage_in_any_order([outer, *inner], {"bot": AgentUsage(calls=2, input_tokens=300)})


def test_model_call_with_a_nested_sub_agent_is_counted():
    call = make_model_step(None, 100, agent="bot")
    tool = make_tool_step(call)
    sub_agent = make_agent_step("sub_agent", tool)
    assert_usage_in_any_order(
        [call, tool, sub_agent, make_model_step(sub_agent, 7)],
        {"bot": AgentUsage(calls=1, input_tokens=100), "sub_agent": AgentUsage(calls=1, input_tokens=7)},
    )


def test_usage_is_attributed_to_the_nearest_agent():
    root = make_agent_step("supervisor")
    sub_agent = make_agent_step("sub_agent", root)
    intermediate = make_step(parent=sub_agent)
    steps = [
        root,
        sub_agent,
        intermediate,
        make_model_step(intermediate, 5, service="app"),
        make_model_step(root, 9, service="app"),
    ]
    assert_usage_in_any_order(
        steps, {"sub_agent": AgentUsage(calls=1, input_tokens=5), "supervisor": AgentUsage(calls=1, input_tokens=9)}
    )


def test_usage_is_attributed_to_the_service_while_an_ancestor_is_missing():
    root = make_agent_step()
    assert_usage_in_any_order(
        [root, make_model_step(make_step(parent=root), 5, service="app")], {"app": AgentUsage(calls=1, input_tokens=5)}
    )


def test_cycle_of_parent_ids_terminates():
    first = make_step(service="app")
    second = make_step(parent=first, service="app")
    first["parent_id"] = second["id"]
    self_parented = make_model_step(second, 3, service="app")
    self_parented["parent_id"] = self_parented["id"]
    assert_usage_in_any_order(
        [first, second, make_model_step(second, 5, service="app"), self_parented],
        {"app": AgentUsage(calls=2, input_tokens=8)},
    )


def test_finished_step_replaces_its_running_version():
    root = make_agent_step()
    call = make_model_step(root, 100)
    assert_usage_in_any_order(
        [as_running(root), as_running(call), call, root], {"bot": AgentUsage(calls=1, input_tokens=100)}
    )
    assert list(Run.objects.values("status", "step_count").distinct()) == [{"status": "ok", "step_count": 2}]


def test_finished_step_is_immutable():
    root = make_agent_step()
    call = make_model_step(root, 100)
    assert record_batches([[root, call], [{**call, "call": make_call(999)}]]) == {
        "bot": AgentUsage(calls=1, input_tokens=100)
    }


def test_preferred_duplicate_in_another_trace_supplies_the_usage_of_the_agent_run():
    root = make_agent_step()
    framework_report = make_model_step(root, 999, call={"response_id": "r1"})
    provider_report = make_model_step(
        None, 100, call={"response_id": "r1"}, source="com.anthropic.sdk.python", start_us=framework_report["start_us"]
    )
    assert_usage_in_any_order([root, framework_report, provider_report], {"bot": AgentUsage(calls=1, input_tokens=100)})
    assert set(Run.objects.filter_visible().values_list("trace_id", "input_tokens")) == {(root["trace_id"], 100)}


def test_duplicates_pair_one_to_one_across_sources():
    root = make_agent_step()
    shared_id = {"call": {"response_id": "always"}}
    steps = [make_model_step(root, 10, source=source, **shared_id) for source in ("one", "one", "one", "two", "two")]
    assert_usage_in_any_order([root, *steps], {"bot": AgentUsage(calls=3, input_tokens=30)})


def test_three_reports_of_one_call_count_once():
    root = make_agent_step()
    steps = [
        make_model_step(root, 10, call={"response_id": "r"}, source="one"),
        make_model_step(root, 10, model="gpt-4o-2024-08-06", source="two"),
        make_model_step(root, 11, call={"response_id": "r"}, source="runtab"),
    ]
    assert_usage_in_any_order([root, *steps], {"bot": AgentUsage(calls=1, input_tokens=11)})


def test_bedrock_model_id_matches_the_vendor_model_name():
    root = make_agent_step()
    requested = make_model_step(root, 10, model="us.anthropic.claude-sonnet-4-5-20250929-v1:0")
    responding = make_model_step(root, 10, model="claude-sonnet-4-5-20250929", source="two")
    assert_usage_in_any_order([root, requested, responding], {"bot": AgentUsage(calls=1, input_tokens=10)})


@pytest.mark.parametrize("change", [{"start_us": 10**15}, {"model": "gpt-4o-mini"}, {"call": {"response_id": "b"}}])
def test_calls_that_differ_in_time_model_or_id_are_not_duplicates(change):
    root = make_agent_step()
    steps = [make_model_step(root, 10, call={"response_id": "a"}), make_model_step(root, 10, source="two", **change)]
    assert_usage_in_any_order([root, *steps], {"bot": AgentUsage(calls=2, input_tokens=20)})


@pytest.mark.parametrize("seed", range(8))
def test_totals_of_random_traces_do_not_depend_on_batching(seed):
    rng = random.Random(seed)
    steps = [make_agent_step("root", service="app")]
    for _ in range(40):
        parent = rng.choice(steps)
        fields = {"start_us": steps[0]["start_us"] - rng.randrange(5 * 10**6), "service": "app"}
        match rng.randrange(6):
            case 0:
                steps.append(make_agent_step(rng.choice("abc"), parent, call=make_call(50), **fields))
            case 1:
                steps.append(make_tool_step(parent, user=rng.choice(["", "u"]), **fields))
            case 2:
                steps.append(make_step(parent=parent, **fields))
            case _:
                call = {"response_id": rng.choice(["", "x", "y"])}
                steps.append(
                    make_model_step(parent, rng.choice([1, 1000]), call=call, source=rng.choice("pqr"), **fields)
                )
    expected = record_batches([steps])
    for batch_size in (1, 3, 17):
        rng.shuffle(steps)
        assert record_batches(itertools.batched(steps, batch_size, strict=False)) == expected
        merge_pending_deltas()
    assert list(find_mismatches()) == []


def test_verify_reports_each_mismatched_total(api):
    api.send(make_model_step(agent="bot"))
    Step.objects.update(cost_nanos=1)
    mismatches = list(find_mismatches())
    assert Counter(line.split()[1] for line in mismatches) == {"run": 1, "slot": 3, "day": 8}  # one for each cuboid
    assert all("cost_nanos is 3500000, but the steps give 1" in line for line in mismatches)


@pytest.mark.parametrize(
    ("left", "right", "expected_calls"),
    [
        ({"service": "a"}, {"service": "b"}, 2),
        ({"agent": "a"}, {"agent": "b"}, 2),
        ({"user": "a"}, {"user": "b"}, 2),
        ({"agent": "a", "source": "runtab"}, {"agent": "b"}, 2),
        ({"agent": "a", "service": "app"}, {"service": "app"}, 1),
        ({"agent": "a", "user": "u", "service": "main.py", "source": "runtab"}, {"service": "app"}, 1),
        ({"service": "a", "trace_id": "1" * 32}, {"service": "b", "trace_id": "1" * 32}, 1),
        ({"service": "a", "call": {"response_id": "r"}}, {"service": "b", "call": {"response_id": "r"}}, 1),
    ],
)
def test_equal_embeddings_merge_only_if_their_callers_may_be_the_same(left, right, expected_calls):
    first = make_model_step(None, 512, 0, "text-embedding-3-small", **left)
    second = make_model_step(None, 512, 0, "text-embedding-3-small", start_us=first["start_us"], source="two", **right)
    for batches in ([[first, second]], [[first], [second]], [[second], [first]]):
        assert sum(usage.calls for usage in record_batches(batches).values()) == expected_calls


def test_merged_calls_separate_when_their_parents_name_different_users():
    roots = [make_agent_step(user=user, start_us=10**15) for user in "ab"]
    calls = [make_model_step(root, 10, source=source) for root, source in zip(roots, ("one", "two"), strict=True)]
    assert_usage_in_any_order(roots + calls, {"bot": AgentUsage(calls=2, input_tokens=20)})


@pytest.mark.parametrize("call", [{}, {"response_id": "r"}])
@pytest.mark.parametrize(("skew_minutes", "delay_s"), [(6, 5), (6, 120), (180, 5), (180, 4000)])
def test_duplicates_from_a_host_with_a_fast_clock_count_once(api, time_machine, call, skew_minutes, delay_s):
    time_machine.move_to(1.8e9, tick=False)
    start_times_us = [now_us() + skew_minutes * MINUTE_US + index * 2 * SECOND_US for index in range(5)]
    api.send(*(make_model_step(start_us=start_us, call=call) for start_us in start_times_us))
    time_machine.shift(delay_s)
    steps = [(make_model_step(start_us=start_us, call=call), "two") for start_us in start_times_us]
    for step in steps:
        ingest_steps(get_project_state(api.project), [step])

    assert Step.objects.filter(model_calls=1).count() == 5
    assert list(find_mismatches()) == []


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize(("interval_us", "max_duration_s"), [(1000, 0.3), (10_000, 0.3), (20_000, 1)])
def test_sustained_overlapping_equal_calls_from_two_sources_count_once(interval_us, max_duration_s, is_shuffled):
    rng = random.Random(1)
    steps = []
    for index in range(300):
        start_us = 10**15 + index * interval_us
        seconds = rng.uniform(0.05, max_duration_s)
        steps.append(make_model_step(None, 10, start_us=start_us, seconds=seconds, agent="bot", source="runtab"))
        steps.append(make_model_step(None, 10, start_us=start_us + 15_000, seconds=seconds - 0.02, source="two"))
    if is_shuffled:
        rng.shuffle(steps)
    assert record_batches(itertools.batched(steps, 100, strict=False)) == {
        "bot": AgentUsage(calls=300, input_tokens=3000)
    }
