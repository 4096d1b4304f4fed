"""Finds cache writes that were never read, and replays calls through a model of the provider's prompt cache."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tracker.common.timestamps import HOUR_US
from tracker.savings.analyzed_runs import ModelCall, StepSaving
from tracker.savings.cache_rules import CacheRule, find_cache_rule
from tracker.savings.models import SavingKind

READ_TOLERANCE_TOKENS = 256  # providers round a cached prefix down to whole blocks
MIN_POLICY_GAIN = 1.05  # a policy must save this many times as much as an earlier one to be preferred


class CachePolicy(NamedTuple):
    name: str  # a `StepSaving.variant`
    caches_messages: bool  # otherwise only the tools and the system prompt are cached
    is_one_hour: bool = False


AUTOMATIC_POLICY = CachePolicy("automatic", caches_messages=True)
EXPLICIT_POLICIES = (
    CachePolicy("conversation", caches_messages=True),
    CachePolicy("system", caches_messages=False),
    CachePolicy("conversation_1h", caches_messages=True, is_one_hour=True),
    CachePolicy("system_1h", caches_messages=False, is_one_hour=True),
)


class _CacheEntry(NamedTuple):
    written_us: int  # no call that starts before this can read it
    expires_us: int


def find_cache_savings(calls: list[ModelCall]) -> Iterator[StepSaving]:
    """Yield both kinds of saving for `calls`, which are in start order. The two kinds do not overlap."""
    calls_by_model = defaultdict(list)
    for call in calls:
        if call.reports_cache_usage and (rule := find_cache_rule(call.model_id, call.rate_table)):
            calls_by_model[call.model_id, rule].append(call)
    for (_, rule), model_calls in calls_by_model.items():
        unread_writes = list(_find_unread_writes(model_calls, rule))
        yield from unread_writes
        unread_nanos = {saving.step.call: saving.nanos for saving in unread_writes}
        calls_by_agent = defaultdict(list)
        for call in model_calls:
            calls_by_agent[call.step.agent].append(call)
        for agent_calls in calls_by_agent.values():
            yield from _simulate_best_policy(agent_calls, rule, unread_nanos)


def _find_unread_writes(calls: list[ModelCall], rule: CacheRule) -> Iterator[StepSaving]:
    """Yield the write fee of each call unless, within the lifetime, a later call read a prefix of a length it wrote.

    The last write of a conversation that uses its cache is not counted, because no program knows which is the last.
    """
    if not any(call.cache_write_tokens for call in calls):
        return
    has_long_writes = any("cache_write_1h_tokens" in call.usage for call in calls)
    lifetime_us = HOUR_US if has_long_writes else rule.lifetime_us
    later_reads: list[int] = []  # sorted: the `cache_read_tokens` of the calls after this one, up to `window_end`
    window_end = 0
    runs_with_earlier_call = set()
    for call in calls:
        while window_end < len(calls) and calls[window_end].step.started_us <= call.step.started_us + lifetime_us:
            insort(later_reads, calls[window_end].cache_read_tokens)
            window_end += 1
        del later_reads[bisect_left(later_reads, call.cache_read_tokens)]
        is_continuation = call.previous or (not call.digest.prompt and call.step.run in runs_with_earlier_call)
        runs_with_earlier_call.add(call.step.run)
        if not call.cache_write_tokens or (is_continuation and _has_read_previous_write(call)):
            continue
        cached_tokens = call.cache_read_tokens + call.cache_write_tokens
        if bisect_right(later_reads, cached_tokens) > bisect_right(later_reads, call.cache_read_tokens):
            continue
        usage = {key: count for key, count in call.usage.items() if not key.startswith("cache_write")}
        if (fee_nanos := call.step.cost_nanos - call.rate_table.calculate_nanos(usage)) > 0:
            yield StepSaving(call.step, SavingKind.UNREAD_CACHE_WRITES, call.model, fee_nanos, call.cache_write_tokens)


def _has_read_previous_write(call: ModelCall) -> bool:
    return call.cache_read_tokens > (call.previous.cache_read_tokens if call.previous else 0)


def _simulate_best_policy(
    calls: list[ModelCall], rule: CacheRule, unread_nanos: dict[ModelCall | None, int]
) -> list[StepSaving]:
    """Return the savings of the policy that saves the most by reading more, or none if no policy does."""
    if not any(call.previous or call.static_prefix for call in calls):  # nothing is known to be resent
        return []
    best_savings: list[StepSaving] = []
    best_nanos = 0
    for policy in (AUTOMATIC_POLICY,) if rule.is_automatic else EXPLICIT_POLICIES:
        counts = list(_simulate_cache(calls, rule, policy))
        if not any(read_tokens > call.cache_read_tokens for call, read_tokens, _ in counts):
            continue
        savings = [
            _price_counts(call, policy, read_tokens, write_tokens, unread_nanos.get(call, 0))
            for call, read_tokens, write_tokens in counts
            if read_tokens > call.cache_read_tokens or not rule.is_automatic
        ]
        nanos = sum(saving.nanos for saving in savings)
        if nanos > best_nanos * MIN_POLICY_GAIN:
            best_savings = [saving for saving in savings if saving.nanos or saving.tokens]
            best_nanos = nanos
    return best_savings


def _simulate_cache(
    calls: list[ModelCall], rule: CacheRule, policy: CachePolicy
) -> Iterator[tuple[ModelCall, int, int]]:
    """Yield each call with the tokens that it would read and write under `policy`."""
    lifetime_us = HOUR_US if policy.is_one_hour else rule.lifetime_us
    static_entries: dict[int, _CacheEntry] = {}
    for call in calls:
        started_us = call.step.started_us
        read_tokens = call.cache_read_tokens
        cached_tokens = 0
        if (static := call.static_prefix) and static.tokens >= rule.min_tokens:
            # The static prefix's size is an estimate, so an actual read of about that size is the same prefix.
            cached_tokens = read_tokens if read_tokens > static.tokens // 2 else static.tokens
            entry = static_entries.get(static.key)
            if entry is None or entry.expires_us < started_us:
                entry = _CacheEntry(call.step.ended_us, expires_us=0)
            elif entry.written_us <= started_us:
                read_tokens = cached_tokens
            static_entries[static.key] = entry._replace(expires_us=started_us + lifetime_us)
        if policy.caches_messages and call.input_tokens >= rule.min_tokens:
            cached_tokens = call.input_tokens
            previous = call.previous if call.has_same_prefix else None
            min_tokens = read_tokens + READ_TOLERANCE_TOKENS if read_tokens else rule.min_tokens
            if (
                previous
                and previous.input_tokens >= min_tokens
                and started_us - previous.step.started_us <= lifetime_us
            ):
                read_tokens = previous.input_tokens
        yield call, read_tokens, max(0, cached_tokens - read_tokens)


def _price_counts(
    call: ModelCall, policy: CachePolicy, read_tokens: int, write_tokens: int, unread_nanos: int
) -> StepSaving:
    """Return what `call` would save with these cache counts, beyond the fee `unread_nanos` of its unread writes."""
    usage = {key: count for key, count in call.usage.items() if not key.startswith("cache_")}
    usage |= {"cache_read_tokens": read_tokens, "cache_write_tokens": write_tokens}
    if policy.is_one_hour:
        usage["cache_write_1h_tokens"] = write_tokens
    nanos = call.step.cost_nanos - unread_nanos - call.rate_table.calculate_nanos(usage)
    tokens = read_tokens - call.cache_read_tokens
    discount_nanos = call.calculate_token_cost("input_tokens", tokens)
    discount_nanos -= call.calculate_token_cost("cache_read_tokens", tokens)
    return StepSaving(
        step=call.step,
        kind=SavingKind.UNCACHED_PREFIXES,
        subject=call.model,
        nanos=nanos,
        tokens=tokens,
        variant=policy.name,
        fee_nanos=discount_nanos - nanos,
        is_inferred=call.is_previous_inferred and policy.caches_messages,
    )
