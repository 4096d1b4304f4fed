"""Concurrent batches give the totals of sequential ones, and on PostgreSQL wait only for what they share."""

import random
import threading
from contextlib import contextmanager
from itertools import batched
from unittest.mock import Mock

import pytest

from tests.support.api import Api
from tests.support.holds import create_blocking_budget, get_balance
from tests.support.services import wait_until
from tests.support.steps import as_running, make_agent_step, make_model_step, make_tool_step
from tracker.accounts.models import Project
from tracker.accounts.project_lock import get_project_state, lock_project, lock_traces
from tracker.db import key_locks, sql
from tracker.ingest.pipeline import ingest_steps
from tracker.ledger import writer
from tracker.ledger.verify import find_mismatches
from tracker.runs.models import Conversation, Run, Step
from tracker.usage.rollups import merge_pending_deltas

pytestmark = pytest.mark.django_db(transaction=True)

LARGE_BATCH_SIZE = writer.MAX_SMALL_BATCH_STEPS + 1
TIMEOUT_S = 60


@contextmanager
def hold_in_other_transaction(start_thread, lock):
    is_locked = threading.Event()
    may_unlock = threading.Event()

    def hold_lock():
        with lock:
            sql.run_query("SELECT 1")  # a trace's lock is sent with the first statement
            is_locked.set()
            may_unlock.wait(TIMEOUT_S)

    future = start_thread(hold_lock)
    try:
        assert is_locked.wait(TIMEOUT_S)
        yield
    finally:
        may_unlock.set()
        future.result()


def record(project, steps):
    """Record `steps`, each of which may have a `source` key."""
    project_state = get_project_state(Project.objects.get(id=project.id))
    assert ingest_steps(project_state, ((step, step.get("source", "one")) for step in steps)) == []


def wait_until_blocked(transaction_count):
    wait_until(lambda: sql.run_query("SELECT COUNT(*) FROM pg_locks WHERE NOT granted") == [(transaction_count,)])


def make_calls(count, **fields):
    return [make_model_step(input_tokens=1000 + index, agent="bot", **fields) for index in range(count)]


def make_duplicates(calls):
    """Return another source's report of each of `calls`, in a trace of its own."""
    return [make_model_step(start_us=call["start_us"], call=call["call"], source="two") for call in calls]


def generate_overlapping_steps(rng):
    """Return the steps of runs that share conversations, with retries, running versions and duplicates."""
    steps = []
    for run_index in range(12):
        root = make_agent_step(rng.choice("ab"), user=rng.choice("uv"), conversation=rng.choice("xy"), tags=["env:a"])
        calls = [
            make_model_step(root, rng.randrange(1, 1000), call={"response_id": f"{run_index}-{index}"})
            for index in range(5)
        ]
        steps += [root, as_running(root), make_tool_step(root), *calls, *calls[:2], *make_duplicates(calls[1:4])]
    return steps


def summarize_project(project):
    runs = Run.objects.filter(project=project)
    conversations = Conversation.objects.filter(project=project)
    steps = Step.objects.filter(project=project)
    return (
        set(runs.values_list("trace_id", "status", "step_count", "visible_step_count", "cost_nanos")),
        set(conversations.values_list("name", "run_count", "cost_nanos")),
        set(steps.values_list("span_id", "agent", "user", "tags", "repeats", "cost_nanos")),
    )


@pytest.mark.parametrize("seed", range(2))
def test_concurrent_overlapping_batches_give_the_totals_of_one_batch(api, start_thread, seed):
    rng = random.Random(seed)
    steps = generate_overlapping_steps(rng)
    reference_api = Api(Project.objects.create(name="reference"))
    budget_ids = [create_blocking_budget(client, "100", period="total") for client in (api, reference_api)]
    record(reference_api.project, steps)

    rng.shuffle(steps)
    batches = [batch for size in (3, LARGE_BATCH_SIZE + 8) for batch in batched(steps, size, strict=False)]
    rng.shuffle(batches)
    futures = [start_thread(record, api.project, batch) for batch in batches]
    merge_pending_deltas()
    for future in futures:
        future.result()

    assert summarize_project(api.project) == summarize_project(reference_api.project)
    assert api.get_totals()["model_calls"] == 60
    assert get_balance(api, budget_ids[0]) == get_balance(reference_api, budget_ids[1])
    assert list(find_mismatches()) == []


def test_small_batches_that_wait_share_a_transaction(api, start_thread, monkeypatch):
    root = make_agent_step()
    record(api.project, [make_model_step(root, agent="bot")])  # registers the names, which needs the lock
    monkeypatch.setattr(writer, "prepare_batch", Mock(wraps=writer.prepare_batch))
    with hold_in_other_transaction(start_thread, lock_project(api.project.id)):
        batches = [start_thread(record, api.project, make_calls(2))]
        wait_until(lambda: writer.prepare_batch.call_count == 1)
        batches += [start_thread(record, api.project, [root]) for _ in range(2)]
        wait_until(lambda: [len(group) for group in list(writer._commit_groups._open_groups.values())] == [2])
    for batch in batches:
        batch.result()
    assert writer.prepare_batch.call_count == 2
    assert Step.objects.count() == 4
    assert list(find_mismatches()) == []


@pytest.mark.postgres
@pytest.mark.parametrize("other_trace_count", [1, key_locks.MAX_KEYS_WITHOUT_SLOT + 1])
def test_batch_waits_only_for_a_transaction_on_one_of_its_traces(api, start_thread, other_trace_count):
    root = make_agent_step()
    with hold_in_other_transaction(start_thread, lock_traces(api.project.id, [root["trace_id"]])):
        blocked_batch = start_thread(record, api.project, [root, *make_calls(LARGE_BATCH_SIZE)])
        wait_until_blocked(1)
        record(api.project, make_calls(other_trace_count))
        assert Step.objects.count() == other_trace_count
    blocked_batch.result()
    assert list(find_mismatches()) == []


@pytest.mark.postgres
def test_batch_of_many_traces_is_written_alone_if_no_slot_is_free(api, start_thread, monkeypatch):
    monkeypatch.setattr(key_locks, "SLOT_COUNT", 0)
    with hold_in_other_transaction(start_thread, lock_traces(api.project.id, ["other"])):
        batch = start_thread(record, api.project, make_calls(key_locks.MAX_KEYS_WITHOUT_SLOT + 1))
        wait_until_blocked(1)
    batch.result()
    assert Step.objects.count() == key_locks.MAX_KEYS_WITHOUT_SLOT + 1


@pytest.mark.postgres
def test_duplicates_that_are_written_at_the_same_time_count_once(api, start_thread):
    calls = make_calls(LARGE_BATCH_SIZE)
    record(api.project, [make_model_step(agent="bot", seconds=0), make_model_step(seconds=0, input_tokens=1)])
    with hold_in_other_transaction(start_thread, lock_project(api.project.id)):
        batches = [start_thread(record, api.project, steps) for steps in (calls, make_duplicates(calls))]
        wait_until_blocked(2)
    for batch in batches:
        batch.result()
    assert api.get_totals()["model_calls"] == 2 + LARGE_BATCH_SIZE
    assert list(find_mismatches()) == []


@pytest.mark.postgres
def test_batch_is_retried_alone_if_its_duplicate_is_in_a_locked_trace(api, start_thread, monkeypatch):
    monkeypatch.setattr(writer, "apply_batch", Mock(wraps=writer.apply_batch))
    calls = make_calls(LARGE_BATCH_SIZE)
    duplicates = make_duplicates(calls)
    record(api.project, duplicates)
    writer.apply_batch.assert_not_called()
    with hold_in_other_transaction(start_thread, lock_traces(api.project.id, [duplicates[0]["trace_id"]])):
        batch = start_thread(record, api.project, calls)
        wait_until_blocked(1)
    batch.result()
    writer.apply_batch.assert_called_once()
    assert api.get_groups("agent", "model_calls") == {"bot": LARGE_BATCH_SIZE}
    assert list(find_mismatches()) == []


@pytest.mark.postgres
def test_budget_and_price_that_change_during_a_batch_apply_to_it(api, start_thread):
    record(api.project, make_calls(1))
    with lock_project(api.project.id):
        batch = start_thread(record, api.project, make_calls(LARGE_BATCH_SIZE))
        wait_until_blocked(1)
        budget_id = create_blocking_budget(api, "1000", period="total")
        api.post("/prices", {"model": "gpt-4o", "input_usd_per_million": "0", "output_usd_per_million": "10000"})
    batch.result()
    assert Step.objects.filter(cost_nanos=10**9).count() == LARGE_BATCH_SIZE
    assert get_balance(api, budget_id)["spent"] == api.get_totals()["cost_usd"]
    assert list(find_mismatches()) == []
