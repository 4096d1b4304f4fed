"""Links each model call to the earlier call whose prompt it resends: by its messages, or else by token counts."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import pairwise

from runtab.core.providers.request import BYTES_PER_TOKEN
from tracker.savings.analyzed_runs import ModelCall, StaticPrefix
from tracker.savings.content_digests import PromptDigest

# Without content, a run's calls are taken for one conversation only if they are this many, and nearly all grow.
MIN_INFERRED_CALLS = 4
MIN_GROWING_RATIO = 0.9
_MIN_BYTES_PER_TOKEN = 2


def link_calls(calls: list[ModelCall]) -> None:
    """Set `previous`, `has_same_prefix`, `is_previous_inferred` and `static_prefix` of `calls`, in start order."""
    _link_by_token_counts(calls)
    calls_by_key: dict[Hashable, ModelCall] = {}
    for call in calls:
        if prompt := call.digest.prompt:
            if prompt.omitted_count or not prompt.is_truncated:
                _link_by_messages(call, prompt, calls_by_key)
            calls_by_key |= dict.fromkeys(_iterate_own_keys(call, prompt), call)
        if call.previous and call.has_same_prefix:
            call.static_prefix = call.previous.static_prefix
        elif prompt and not prompt.omitted_count:
            call.static_prefix = _estimate_static_prefix(call, prompt)


def _is_opaque(call: ModelCall) -> bool:
    """Return whether the stored messages may not show what the prompt resends: they are absent, cut or too short."""
    prompt = call.digest.prompt
    if not prompt:
        return True
    is_incomplete = prompt.is_truncated or call.input_tokens - call.definition_tokens > prompt.size_bytes
    return is_incomplete and not prompt.omitted_count


def _link_by_token_counts(calls: list[ModelCall]) -> None:
    sequences = defaultdict(list)
    for call in calls:
        sequences[call.step.run, call.step.agent, call.model_id].append(call)
    for sequence in sequences.values():
        growing_pairs = [
            (previous, call)
            for previous, call in pairwise(sequence)
            if call.input_tokens > previous.input_tokens and call.definition_tokens == previous.definition_tokens
        ]
        if len(sequence) >= MIN_INFERRED_CALLS and len(growing_pairs) >= MIN_GROWING_RATIO * (len(sequence) - 1):
            for previous, call in growing_pairs:
                if _is_opaque(call):
                    call.previous = previous
                    call.has_same_prefix = True
                    call.is_previous_inferred = True


def _link_by_messages(call: ModelCall, prompt: PromptDigest, calls_by_key: dict[Hashable, ModelCall]) -> None:
    candidates = (calls_by_key.get(key) for key in _iterate_previous_keys(call, prompt))
    previous = next((other for other in candidates if other and other.input_tokens <= call.input_tokens), None)
    if not (previous and previous.digest.prompt):
        return
    if prompt.omitted_count:  # the SDK stores the system prompt again only if it has changed
        has_same_system = not prompt.system_count
    else:
        has_same_system = prompt.system_hash == previous.digest.prompt.system_hash
    call.previous = previous
    call.is_previous_inferred = False
    call.has_same_prefix = (
        has_same_system and call.model_id == previous.model_id and call.definition_tokens == previous.definition_tokens
    )


def _iterate_own_keys(call: ModelCall, prompt: PromptDigest) -> Iterator[Hashable]:
    """Yield the keys under which a later call may look for `call`."""
    for scope in _get_scopes(call):
        yield scope, "reply", prompt.message_count, call.digest.reply_hash
        if prompt.turn_hashes and not prompt.omitted_count:
            yield scope, "turns", prompt.turn_hashes[-1]
    yield _get_scopes(call)[0], "count", prompt.message_count


def _iterate_previous_keys(call: ModelCall, prompt: PromptDigest) -> Iterator[Hashable]:
    """Yield the keys of the calls that `call` may continue, most reliable first."""
    message_count = prompt.omitted_count + prompt.system_count
    for scope in _get_scopes(call):
        if prompt.omitted_count:
            yield scope, "reply", message_count, prompt.first_turn_hash
            yield scope, "count", message_count
        else:
            yield from ((scope, "turns", turn_hash) for turn_hash in reversed(prompt.turn_hashes[:-1]))


def _get_scopes(call: ModelCall) -> tuple[Hashable, Hashable]:
    """Return the call's conversation or run, and a scope that all calls share, since each turn may be its own run."""
    return call.step.run.conversation or call.step.run.id, None


def _estimate_static_prefix(call: ModelCall, prompt: PromptDigest) -> StaticPrefix:
    definition_bytes = call.definition_tokens * BYTES_PER_TOKEN
    static_bytes = prompt.system_bytes + definition_bytes
    tokens = call.input_tokens * static_bytes // (prompt.size_bytes + definition_bytes)
    if not prompt.is_truncated:  # an attachment has many tokens, but only a placeholder's size
        tokens = min(tokens, static_bytes // _MIN_BYTES_PER_TOKEN)
    return StaticPrefix(hash((prompt.system_hash, call.definition_tokens)), tokens)
