"""Group commit: the writes that arrive during one transaction share the next one, and its sync to disk."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

from django.db import InterfaceError, OperationalError

MAX_CONSECUTIVE_GROUPS = 16  # then the thread returns to its executor, where other work may be waiting

type _Group[Item, Result] = list[tuple[Item, Future[Result]]]


class _ExpectedGroup(NamedTuple):
    """The next group of a key waits for `size` items, but not past `deadline_s` on the monotonic clock."""

    size: int
    deadline_s: float


class GroupCommit[Key: Hashable, Item, Result]:
    """Passes concurrent items of the same key to one call of `commit_group`, which returns a result for each.

    One group of a key is committed at a time, while the next one collects items. So an item that arrives alone is
    committed at once. If a group raises, its items are committed separately, so `commit_group` must be idempotent.

    Clients that each send an item when their last one is committed would take turns, and never share a group. So with
    `max_delay_s`, a group waits for as many items as were pending when the previous commit ended. The wait is no longer
    than that commit took, and a single client never waits.
    """

    def __init__(
        self, commit_group: Callable[[Key, list[Item]], Sequence[Result]], max_group_size: int, max_delay_s: float = 0
    ) -> None:
        self._commit_group = commit_group
        self._max_group_size = max_group_size
        self._max_delay_s = max_delay_s
        self._condition = threading.Condition(threading.Lock())
        self._open_groups: dict[Key, _Group[Item, Result]] = {}
        self._committing_keys: set[Key] = set()
        self._expected_groups: dict[Key, _ExpectedGroup] = {}

    def run(self, key: Key, item: Item) -> Result:
        """Return the result of `item` once it is committed. The first caller of a group commits it."""
        future, new_group = self._join_group(key, item)
        if new_group:
            self._lead_group(key, new_group)
        return future.result()

    def submit(self, key: Key, item: Item, executor: Executor) -> Future[Result]:
        """Return the future result of `item`, without blocking. A thread of `executor` commits its group."""
        future, new_group = self._join_group(key, item)
        if new_group:
            executor.submit(self._lead_consecutive_groups, key, new_group)
        return future

    def _join_group(self, key: Key, item: Item) -> tuple[Future[Result], _Group[Item, Result] | None]:
        """Add `item` to the open group of `key`. Return its future, and the group if `item` is its first."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()  # an item cannot be removed from its group
        with self._condition:
            group = self._open_groups.get(key)
            if group is not None and len(group) < self._max_group_size:
                group.append((item, future))
                if key in self._expected_groups and len(group) == self._expected_groups[key].size:
                    self._condition.notify_all()
                return future, None
            new_group = self._open_groups[key] = [(item, future)]
            return future, new_group

    def _lead_consecutive_groups(self, key: Key, group: _Group[Item, Result]) -> None:
        """Commit `group`, and then wait for the next one in the same thread while several items are expected.

        That keeps one connection in use. SQLite discards a connection's page cache whenever another one commits.
        """
        self._lead_group(key, group)
        for _ in range(MAX_CONSECUTIVE_GROUPS - 1):
            with self._condition:
                expected = self._expected_groups.get(key)
                if not group or not expected or expected.size == 1 or key in self._open_groups:
                    return
                group = self._open_groups[key] = []
            self._lead_group(key, group)

    def _lead_group(self, key: Key, group: _Group[Item, Result]) -> None:
        """Wait until no group of `key` is being committed, then close `group` and commit it."""
        with self._condition:
            self._condition.wait_for(lambda: key not in self._committing_keys)
            self._committing_keys.add(key)
            if expected := self._expected_groups.get(key):
                self._condition.wait_for(lambda: len(group) >= expected.size, expected.deadline_s - time.monotonic())
            if self._open_groups.get(key) is group:
                del self._open_groups[key]
        try:
            if group:
                self._resolve_futures(key, group)
        finally:
            with self._condition:
                self._committing_keys.remove(key)
                self._condition.notify_all()

    def _expect_next_group(self, key: Key, committed_count: int, duration_s: float) -> None:
        """Set what the next group of `key` waits for, and discard the expired entries of other keys."""
        now_s = time.monotonic()
        with self._condition:
            entries = self._expected_groups.items()
            self._expected_groups = {other_key: entry for other_key, entry in entries if entry.deadline_s > now_s}
            pending_count = committed_count + len(self._open_groups.get(key, ()))
            self._expected_groups[key] = _ExpectedGroup(
                size=min(pending_count, self._max_group_size), deadline_s=now_s + min(duration_s, self._max_delay_s)
            )

    def _resolve_futures(self, key: Key, group: _Group[Item, Result]) -> None:
        started_s = time.monotonic()
        try:
            outcomes = list(zip(group, self._commit_group(key, [item for item, _ in group]), strict=True))
        except Exception as error:
            # A database outage or a lock timeout is not caused by one item, and would recur for each.
            if len(group) == 1 or isinstance(error, InterfaceError | OperationalError):
                for _, future in group:
                    future.set_exception(error)
            else:
                for entry in group:
                    self._resolve_futures(key, [entry])
        else:
            if self._max_delay_s:  # before any client can send its next item, and be counted twice
                self._expect_next_group(key, len(group), time.monotonic() - started_s)
            for (_, future), result in outcomes:
                future.set_result(result)
