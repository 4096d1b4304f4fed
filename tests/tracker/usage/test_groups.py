"""Grouped and filtered usage, compared with a naive recount of the steps that were sent."""

import itertools
import random
from collections import Counter, defaultdict
from datetime import UTC, datetime
from decimal import Decimal
from unittest.mock import Mock

import pytest

from tests.support.segments import build_segments
from tests.support.steps import as_running, make_agent_step, make_model_step, make_step_with_cost, make_tool_step
from tracker.columnar import grouped_sums
from tracker.columnar.models import Segment
from tracker.common.timestamps import DAY_US, SLOT_US, get_period_start, to_datetime, to_us
from tracker.ledger.verify import find_mismatches
from tracker.operations.project_settings import set_time_zone
from tracker.runs.labels import LabelSetField
from tracker.usage import cuboids, queries, tags
from tracker.usage.rollups import merge_pending_deltas

DIMENSIONS = ["agent", "model", "provider", "tool", "user", "day", "month", "tag:team", "tag:env", "tag:customer"]
PROVIDERS_BY_MODEL = {"gpt-4o": "openai", "claude-sonnet-4-5": "anthropic", "made-up": ""}
TAG_VALUES = {"team": ["core", "Core", "é%_\\'"], "env": ["prod", "a:b"], "customer": [*"abcdefgh"]}
FIRST_US = to_us(datetime(2025, 2, 1, tzinfo=UTC))
FIELDS = ("cost_usd", "model_calls", "tool_calls", "input_tokens")


def generate_tree(rng, steps, calls, parent=None, inherited=None, start_us=None):
    """Append an agent step and its descendants to `steps`, and each call's expected values to `calls`."""
    inherited = dict(inherited or {"user": ""})
    own_tags = {key: rng.choice(values) for key, values in TAG_VALUES.items() if rng.random() < 0.5}
    inherited |= {f"tag:{key}": value for key, value in own_tags.items()}
    inherited["agent"] = rng.choice("xyz")
    user = rng.choice([None, "u1", "u2"])
    inherited["user"] = user or inherited["user"]
    tag_list = [f"{key}:{value}" for key, value in own_tags.items()]
    step = make_agent_step(inherited["agent"], parent, user=user, tags=tag_list, start_us=start_us)
    steps += [step, as_running(step)]
    for _ in range(rng.randint(1, 3)):
        cost = Decimal(rng.randrange(4)) / 8
        values = {**inherited, "start_us": start_us + rng.randrange(SLOT_US), "cost_usd": cost}
        if rng.random() < 0.6:
            model = rng.choice([*PROVIDERS_BY_MODEL])
            values |= {"model": model, "provider": PROVIDERS_BY_MODEL[model], "model_calls": 1, "input_tokens": 1000}
            steps.append(make_step_with_cost(cost, step, model=model, start_us=values["start_us"]))
        else:
            values |= {"tool": rng.choice(["search", "gpt-4o"]), "tool_calls": 1}
            steps.append(
                make_tool_step(step, values["tool"], call={"cost_usd": str(cost)}, start_us=values["start_us"])
            )
        calls.append(values)
    if rng.random() < 0.5:
        generate_tree(rng, steps, calls, step, inherited, start_us)


def choose_bound(rng, zone):
    time_us = FIRST_US + rng.randrange(-5 * DAY_US, 95 * DAY_US)
    aligned_times = [get_period_start(period, time_us, zone) for period in ("day", "day", "month")]
    return rng.choice([time_us, time_us // SLOT_US * SLOT_US, *aligned_times])


def recount_groups(calls, group_by, filters, bounds, zone):
    groups = defaultdict(Counter)
    for call in calls:
        day = to_datetime(call["start_us"], zone).date().isoformat()
        values = defaultdict(str, call, day=day, month=day[:7])
        if bounds[0] <= call["start_us"] < bounds[1] and all(values[name] == filters[name] for name in filters):
            groups[tuple(values[name] for name in group_by)].update({field: call.get(field, 0) for field in FIELDS})
    return groups


def read_amounts(usage):
    return Counter({field: Decimal(usage[field]) for field in FIELDS})


def assert_grouping_matches_recount(api, rng, calls, group_by, zone):
    sample = rng.choice(calls)
    filter_names = rng.sample([name for name in DIMENSIONS if name not in ("day", "month")], rng.choice([0, 0, 1, 2]))
    filters = {name: sample.get(name, "") for name in filter_names}
    bounds = sorted([choose_bound(rng, zone), choose_bound(rng, zone)]) if rng.random() < 0.8 else (0, 2 * FIRST_US)
    params = {name: value or "(none)" for name, value in filters.items() if ":" not in name}
    params["tag"] = [f"{name[4:]}:{value or '(none)'}" for name, value in filters.items() if ":" in name]
    params |= {"since": to_datetime(bounds[0]).isoformat(), "until": to_datetime(bounds[1]).isoformat()}
    params |= {"group_by": ",".join(group_by), "limit": rng.choice([30, 1000])}

    reports = [api.get("/usage", **params)]
    while cursor := reports[-1]["next"]:
        reports.append(api.get("/usage", **params, cursor=cursor))
    groups = [group for report in reports for group in report["groups"]]
    actual = {tuple(group["keys"]): read_amounts(group) for group in groups}
    assert len(actual) == len(groups) == reports[0]["group_count"], params
    if ungrouped := +read_amounts(reports[0]["ungrouped"]):
        actual["",] = ungrouped
    assert actual == recount_groups(calls, group_by, filters, bounds, zone), params
    assert sum(actual.values(), Counter()) == read_amounts(reports[0]["totals"]), params
    if not {"day", "month"} & {*group_by}:
        costs = [Decimal(group["cost_usd"]) for group in groups]
        assert costs == sorted(costs, reverse=True)


def test_every_grouping_sums_to_total_and_equals_recount_in_any_arrival_order(api, project, monkeypatch):
    monkeypatch.setattr(tags, "MAX_NARROW_KEY_VALUES", 6)  # `customer` becomes wide after some merges
    monkeypatch.setattr(cuboids, "hash_key", lambda key: len(key[3]))  # most keys collide
    monkeypatch.setattr(grouped_sums, "BATCH_SIZE", 16)
    rng = random.Random(17)
    steps, calls = [], []
    for _ in range(60):
        generate_tree(rng, steps, calls, start_us=FIRST_US + rng.randrange(90 * DAY_US))
    rng.shuffle(steps)
    batches = list(itertools.batched(steps, 20, strict=False))
    for batch in batches[:-3]:
        api.send(*batch)
        merge_pending_deltas()
    build_segments(project, *range(FIRST_US + 10 * DAY_US, FIRST_US + 80 * DAY_US, 2 * DAY_US + SLOT_US))
    segment_count = Segment.objects.count()
    for batch in batches[-3:]:
        api.send(*batch)
    assert 5 < Segment.objects.count() < segment_count
    assert tags.find_wide_keys(project.id) == {"customer"}

    read_step_tables = Mock(wraps=queries.read_step_tables)
    monkeypatch.setattr(queries, "read_step_tables", read_step_tables)
    groupings = [*itertools.combinations(DIMENSIONS, 1), *itertools.combinations(DIMENSIONS, 2)]
    for zone_name in ("UTC", "Asia/Kathmandu"):
        set_time_zone(project.id, zone_name)
        project.refresh_from_db()
        if zone_name != "UTC":
            while merge_pending_deltas():
                pass
        assert list(find_mismatches()) == []
        for group_by in groupings:
            assert_grouping_matches_recount(api, rng, calls, rng.sample(group_by, len(group_by)), project.zone)
    assert {field for call in read_step_tables.call_args_list for field in call.args[3].by} == {*DIMENSIONS}


def test_cached_groups_are_reused_until_their_query_or_segments_change(api, project, monkeypatch):
    def send_call(cost, user, day):
        api.send(make_step_with_cost(cost, user=user, start_us=FIRST_US + day * DAY_US))

    read_step_tables = Mock(wraps=queries.read_step_tables)
    monkeypatch.setattr(queries, "read_step_tables", read_step_tables)
    boundaries_us = (FIRST_US, FIRST_US + 2 * DAY_US, FIRST_US + 4 * DAY_US)
    send_call(1, "a", day=0)
    send_call(2, "b", day=3)
    build_segments(project, *boundaries_us)
    assert api.get_groups("user") == {"a": "1", "b": "2"}

    send_call(4, "b", day=5)
    send_call(8, "c", day=5)
    for _ in range(2):
        assert api.get_groups("user") == {"a": "1", "b": "6", "c": "8"}
    assert read_step_tables.call_count == 1

    assert api.get_groups("user", since="2025-02-02T00:00:00Z") == {"b": "6", "c": "8"}
    assert api.get_groups("user", model="gpt-4o") == {"a": "1", "b": "6", "c": "8"}
    assert api.get_groups("user", model="other") == {}
    send_call(16, "a", day=1)
    assert api.get_groups("user") == {"a": "17", "b": "6", "c": "8"}
    build_segments(project, *boundaries_us)
    assert api.get_groups("user") == {"a": "17", "b": "6", "c": "8"}
    send_call(32, "a", day=-1)
    assert api.get_groups("user") == {"a": "49", "b": "6", "c": "8"}


def test_usage_and_runs_are_filtered_by_every_tag(api):
    both = make_agent_step(tags=["team:core", "env:prod", "nightly"])
    one = make_agent_step(tags=["env:prod"])
    api.send(both, one, make_step_with_cost(1, both), make_step_with_cost(2, one, model="claude-sonnet-4-5"))
    for params, cost, root in [
        ({"tag": ["team:core", "env:prod"]}, "1", both),
        ({"tag": "nightly"}, "1", both),
        ({"tag": ["team:(none)", "env:prod"]}, "2", one),
        ({"provider": "anthropic", "user": "(none)"}, "2", one),
    ]:
        assert api.get_totals(**params)["cost_usd"] == cost
        assert [run["id"] for run in api.get("/runs", **params)["results"]] == [root["trace_id"]]


def test_run_with_more_labels_than_it_stores_matches_the_filters_of_each_call(api, monkeypatch):
    monkeypatch.setattr(LabelSetField, "MAX_ENCODED_LENGTH", 30)
    root = make_agent_step(tags=["job:" + "x" * 30])
    worker = make_agent_step("worker", root, tags=["customer:acme", "nightly"])
    api.send(root)
    api.send(worker, make_step_with_cost(1, worker), make_tool_step(worker, "search"))
    values = {"tag": "customer:acme", "model": "gpt-4o", "provider": "openai", "tool": "search", "involving": "worker"}
    for name, value in (*values.items(), ("tag", "nightly")):
        assert len(api.get("/runs", **{name: value})["results"]) == 1, name
        assert api.get("/runs", **{name: value[:-1]})["results"] == [], name


def test_groups_with_equal_cost_are_paged_in_order_of_their_names(api):
    costs = {"b": 1, "é": 1, "z": 2, "B": 1, "a": 1, "free": 0, "c": 1}
    api.send(*(make_step_with_cost(cost, user=user) for user, cost in costs.items()))
    pages = [list(api.get_groups("user", limit=2, cursor=offset)) for offset in range(0, 10, 2)]
    assert pages == [["z", "B"], ["a", "b"], ["c", "é"], ["free"], []]


def test_spend_past_tag_limits_still_counts(api, monkeypatch):
    monkeypatch.setattr(tags, "MAX_VALUES_PER_KEY", 2)
    monkeypatch.setattr(tags, "MAX_NEW_KEYS_PER_DAY", 1)
    for value in "abcda":
        api.send(make_step_with_cost(1, tags=[f"customer:{value}", f"id-{value}:1"]))
    assert api.get_groups("tag:customer") == {"a": "2", "(other)": "2", "b": "1"}
    assert api.get_groups("tag:id-a") == {"": "5"}
    assert len(api.get("/runs", tag="customer:(other)")["results"]) == 2
    assert list(find_mismatches()) == []


def test_tags_of_spans_that_are_their_own_ancestors_stop_propagating(api):
    steps = [make_model_step(trace_id="1" * 32) for _ in range(4)]
    for step, parent in zip(steps, steps[1:] + steps[:1], strict=True):
        step["parent_id"] = parent["id"]
    first, second, third, fourth = steps
    api.send({**as_running(first), "tags": ["k:x"]}, second, {**as_running(third), "tags": ["k:y"]}, fourth)
    api.send(first, third)
    assert api.get_totals()["model_calls"] == 4


@pytest.mark.parametrize(
    ("path", "expected_text"),
    [
        ("/usage?team=core", "no parameter 'team'"),
        ("/runs?tags=team:core", "no parameter 'tags'"),
        ("/budgets?x=1", "no parameter 'x'"),
        ("/usage?group_by=team", "tag:KEY, got 'team'"),
        ("/usage?group_by=tag:", "got 'tag:'"),
        ("/usage?group_by=agent,model,day", "one dimension or two"),
        ("/usage?group_by=agent,agent", "one dimension or two"),
        ("/usage?tag=team:a&tag=team:b", "both team:a and team:b"),
        ("/usage?agent=a&agent=b", "`agent` takes one value"),
        ("/usage?cursor=x", "cursor"),
    ],
)
def test_invalid_query_parameter_is_rejected_by_name(api, path, expected_text):
    response = api.request("get", path)
    assert response.status_code == 422
    assert expected_text in response.content.decode()
