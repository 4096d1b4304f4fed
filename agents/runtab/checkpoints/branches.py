"""Names the tasks, threads and pool jobs of a run, so that each has the same name in every attempt.

Concurrent branches reach their first calls in any order, but the code that starts them does so in a fixed order.
"""

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

from runtab import hashing


class Branch(NamedTuple):
    group_id: str  # equal for the branches of one function that one parent starts between two of its calls
    ordinal: int  # within the group

    @property
    def id(self) -> str:
        return f"{self.group_id}.{self.ordinal}"


ROOT_BRANCH = Branch("", 0)


class Branches:
    """The current branch is not a context variable, because frameworks run a job in a copy of another context."""

    def __init__(self) -> None:
        self._group_sizes: Counter[str] = Counter()
        self._branches_by_task: WeakKeyDictionary[object, Branch] = WeakKeyDictionary()
        self._thread_state = threading.local()

    def get_current_branch(self) -> Branch:
        asyncio = sys.modules.get("asyncio")
        task = asyncio.current_task() if asyncio and asyncio._get_running_loop() else None
        branch = self._branches_by_task.get(task) if task else None
        return branch or getattr(self._thread_state, "branch", ROOT_BRANCH)

    def create_branch(self, *group_key: str) -> Branch:
        """Return the next child of the current branch, among those that have an equal `group_key`."""
        group_id = hashing.compute_stable_key(self.get_current_branch().id, *group_key)[:16]
        self._group_sizes[group_id] += 1
        return Branch(group_id, self._group_sizes[group_id] - 1)

    def get_group_size(self, branch: Branch) -> int:
        return self._group_sizes[branch.group_id]

    def bind_task(self, task: object, branch: Branch) -> None:
        self._branches_by_task[task] = branch

    @contextmanager
    def bind_thread(self, branch: Branch) -> Iterator[None]:
        previous_branch = getattr(self._thread_state, "branch", ROOT_BRANCH)
        self._thread_state.branch = branch
        try:
            yield
        finally:
            self._thread_state.branch = previous_branch
