"""Partitions reported calls into groups that are each one real call, in O(n log n) time. This module is pure."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from heapq import heappop, heappush

from tracker.ledger import call_matching
from tracker.ledger.call_matching import strip_hour_prefix
from tracker.ledger.step_row import StepRow

# Each call is compared with at most this many of another source's similar calls: those that started last before it.
MAX_CANDIDATES = 8

type _Pair = tuple[StepRow, StepRow]
type _HeapEntry = tuple[int, int, StepRow]  # the end of its match window, a tie-breaker, and the call


class _Groups:
    """Disjoint groups of calls. Each call starts in a group of its own."""

    def __init__(self, steps: list[StepRow]) -> None:
        self._group_by_step = {step: [step] for step in steps}

    def has_source(self, step: StepRow, source: str) -> bool:
        """Return whether the group of `step` contains a report from `source`."""
        return any(member.source == source for member in self._group_by_step[step])

    def merge_groups(self, left: StepRow, right: StepRow) -> None:
        """Merge the groups of two calls, unless the result would have a source twice, or two different callers."""
        left_group = self._group_by_step[left]
        right_group = self._group_by_step[right]
        for member in left_group:
            for other in right_group:
                if member.source == other.source or call_matching.have_different_callers(member, other):
                    return
        merged = sorted(left_group + right_group, key=_get_step_sort_key)
        self._group_by_step.update(dict.fromkeys(merged, merged))

    def list_groups(self) -> list[list[StepRow]]:
        return list({id(group): group for group in self._group_by_step.values()}.values())


def group_duplicates(steps: Iterable[StepRow]) -> list[list[StepRow]]:
    """Partition `steps`, by merging the closest pairs first. The result does not depend on the order of `steps`.

    Among many overlapping equal calls, closeness does not identify a pair. There, as many pairs as possible are merged.
    """
    sorted_steps = sorted(steps, key=_get_step_sort_key)
    groups = _Groups(sorted_steps)
    pairs, truncated_hashes = _find_candidate_pairs(sorted_steps)
    for left, right in sorted(pairs, key=_get_pair_sort_key):
        hash_key = left.id_key if left.id_key and right.id_key else left.usage_key
        if strip_hour_prefix(hash_key) not in truncated_hashes:
            groups.merge_groups(left, right)
    if truncated_hashes:
        by_id = [step for step in sorted_steps if step.id_key and strip_hour_prefix(step.id_key) in truncated_hashes]
        _merge_by_end_time(groups, by_id, lambda step: (strip_hour_prefix(step.id_key), _get_usage_hash(step)))
        _merge_by_end_time(groups, by_id, lambda step: strip_hour_prefix(step.id_key))
        by_usage = [step for step in sorted_steps if _get_usage_hash(step) in truncated_hashes]
        by_request = [step for step in by_usage if "request_id" in step.call]
        _merge_by_end_time(groups, by_request, lambda step: (_get_usage_hash(step), step.call["request_id"]))
        by_session = [step for step in by_usage if "session_id" in step.call]
        _merge_by_end_time(groups, by_session, lambda step: (_get_usage_hash(step), step.call["session_id"]))
        _merge_by_end_time(groups, by_usage, lambda step: (_get_usage_hash(step), step.user))
        _merge_by_end_time(groups, by_usage, _get_usage_hash)
    return groups.list_groups()


def _get_usage_hash(step: StepRow) -> int:
    return strip_hour_prefix(step.usage_key)


def _get_step_sort_key(step: StepRow) -> tuple[int, str, str]:
    return step.reported_start_us or step.started_us, step.span_id, step.source


def _get_pair_sort_key(pair: _Pair) -> tuple[object, ...]:
    left, right = pair
    return call_matching.get_match_distance(left, right), _get_step_sort_key(left), _get_step_sort_key(right)


def _get_window_end_us(step: StepRow) -> int:
    """Return the latest time at which a duplicate of `step` may start."""
    return call_matching.get_reported_range(step)[1] + call_matching.get_tolerance_us(step)


def _find_candidate_pairs(sorted_steps: list[StepRow]) -> tuple[set[_Pair], set[int]]:
    """Return the possible duplicates, and the hashes for which `MAX_CANDIDATES` excluded some, in one sweep.

    Each call is compared only with the other sources' calls that share a hash bucket with it, and have not ended.
    """
    pairs: set[_Pair] = set()
    truncated_hashes: set[int] = set()
    # By source, each call with the end of its match window.
    buckets: defaultdict[tuple[str, int], dict[str, list[tuple[int, StepRow]]]] = defaultdict(dict)
    for step in sorted_steps:
        start_us = step.reported_start_us or step.started_us
        usage_hash = _get_usage_hash(step)
        all_by_usage = ("usage", usage_hash)
        without_id_by_usage = ("usage without id", usage_hash)
        if step.id_key:
            by_response_id = ("response id", strip_hour_prefix(step.id_key))
            search_keys = [by_response_id, without_id_by_usage]
            insert_keys = [by_response_id, all_by_usage]
        else:
            search_keys = [all_by_usage]
            insert_keys = [without_id_by_usage, all_by_usage]

        for key in search_keys:
            for source, entries in buckets[key].items():
                if source != step.source:
                    open_calls = (call for end_us, call in entries if end_us >= start_us)
                    pairs.update((call, step) for call in open_calls if call_matching.may_be_duplicates(call, step))
        new_entry = (_get_window_end_us(step), step)
        for key in insert_keys:
            entries = buckets[key].setdefault(step.source, [])
            if len(entries) == MAX_CANDIDATES:
                entries[:] = [entry for entry in entries if entry[0] >= start_us]
            if len(entries) == MAX_CANDIDATES:
                truncated_hashes.add(key[1])
                del entries[0]
            entries.append(new_entry)
    return pairs, truncated_hashes


def _merge_by_end_time(groups: _Groups, sorted_steps: list[StepRow], get_key: Callable[[StepRow], Hashable]) -> None:
    """Merge each call, in order of end time, with the overlapping unmatched call that ends next and has an equal key.

    This gives a maximum matching of two sources' intervals. A heap contains only calls that are interchangeable as
    duplicates, so only its first entry has to be compared.
    """
    entries = [(_get_window_end_us(step), index, step) for index, step in enumerate(sorted_steps)]
    unstarted_entries = deque(entries)
    heaps_by_key: defaultdict[Hashable, dict[tuple[object, ...], list[_HeapEntry]]] = defaultdict(dict)
    for entry in sorted(entries):
        end_us, _, step = entry
        while unstarted_entries and call_matching.get_reported_range(unstarted_entries[0][2])[0] <= end_us:
            started_entry = unstarted_entries.popleft()
            call = started_entry[2]
            heappush(heaps_by_key[get_key(call)].setdefault(_get_heap_key(call), []), started_entry)
        for heap in heaps_by_key[get_key(step)].values():
            if heap and groups.has_source(step, heap[0][2].source):
                continue
            while heap and (heap[0] < entry or groups.has_source(heap[0][2], step.source)):
                heappop(heap)
            if heap and call_matching.may_be_duplicates(heap[0][2], step):
                groups.merge_groups(heap[0][2], step)


def _get_heap_key(step: StepRow) -> tuple[object, ...]:
    return step.source, step.service, step.agent, call_matching.get_base_names(step), bool(step.user), bool(step.id_key)
