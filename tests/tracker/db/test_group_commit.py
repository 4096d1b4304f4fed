"""Grouping of concurrent items, and the isolation of their failures."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from django.db import OperationalError

from tests.support.services import wait_until
from tracker.db import group_commit
from tracker.db.group_commit import GroupCommit

TIMEOUT_S = 30


def submit_during_commit(items, commit_items, max_group_size=10):
    """Submit `items` while an earlier group is being committed. Return their futures, and the committed groups."""
    has_started = threading.Event()
    may_finish = threading.Event()
    groups = []

    def commit_group(key, group_items):
        if group_items == ["first"]:
            has_started.set()
            assert may_finish.wait(TIMEOUT_S)
            return group_items
        groups.append(group_items)
        return commit_items(group_items)

    queue = GroupCommit(commit_group, max_group_size)
    with ThreadPoolExecutor(4) as executor:
        executor.submit(queue.run, "key", "first")
        assert has_started.wait(TIMEOUT_S)
        futures = [queue.submit("key", item, executor) for item in items]
        may_finish.set()
    return futures, groups


def test_items_that_arrive_during_a_commit_share_groups_of_the_maximum_size():
    futures, groups = submit_during_commit(range(5), lambda items: [10 * item for item in items], max_group_size=3)

    assert [future.result() for future in futures] == [0, 10, 20, 30, 40]
    assert sorted(groups) == [[0, 1, 2], [3, 4]]


def test_an_invalid_item_fails_only_itself():
    futures, _ = submit_during_commit([1, 0, 2], lambda items: [2 // item for item in items])

    assert [futures[0].result(), futures[2].result()] == [2, 1]
    with pytest.raises(ZeroDivisionError):
        futures[1].result()


def test_a_database_outage_fails_the_group_without_a_retry():
    def raise_outage(items):
        raise OperationalError("unavailable")

    futures, groups = submit_during_commit([1, 2], raise_outage)

    assert [type(future.exception()) for future in futures] == [OperationalError, OperationalError]
    assert groups == [[1, 2]]


def test_group_waits_for_as_many_items_as_were_pending_until_its_deadline(monkeypatch):
    clock = SimpleNamespace(now_s=0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(group_commit, "time", clock)
    monkeypatch.setattr(group_commit, "MAX_CONSECUTIVE_GROUPS", 1)
    groups = []
    futures = []

    def commit_group(key, items):
        groups.append(items)
        clock.now_s += TIMEOUT_S
        if items == ["a1"]:
            futures.append(queue.submit(key, "b1", executor))
        return items

    queue = GroupCommit(commit_group, max_group_size=10, max_delay_s=TIMEOUT_S)
    with ThreadPoolExecutor(1) as executor:
        queue.run("key", "a1")
        wait_until(lambda: queue._committing_keys)  # the group of b1 is waiting
        queue.run("key", "a2")
        clock.now_s += TIMEOUT_S
        queue.run("key", "a3")  # the deadline for a second item has passed
        queue.run("key", "a4")

    assert futures[0].result() == "b1"
    assert groups == [["a1"], ["b1", "a2"], ["a3"], ["a4"]]


def test_thread_that_waits_for_the_next_group_returns_to_its_executor(monkeypatch):
    monkeypatch.setattr(group_commit, "MAX_CONSECUTIVE_GROUPS", 3)
    groups = []
    queue = GroupCommit(lambda key, items: groups.append(items) or items, max_group_size=2, max_delay_s=0.01)

    with ThreadPoolExecutor(1) as executor:
        for first_item in range(0, 20, 2):
            futures = [queue.submit("key", item, executor) for item in (first_item, first_item + 1)]
            assert [future.result(TIMEOUT_S) for future in futures] == [first_item, first_item + 1]

    assert all(groups)
    assert (queue._open_groups, queue._committing_keys) == ({}, set())


def test_a_commit_does_not_block_another_key():
    queue = GroupCommit(lambda key, items: [queue.run("inner", items[0])] if key == "outer" else items, 10)

    assert queue.run("outer", 7) == 7
