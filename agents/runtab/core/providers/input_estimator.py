"""Estimates the input tokens of a request from its size, and from the counts reported for earlier requests."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter

from runtab.core.providers.json_utils import dump_json
from runtab.core.providers.messages import Message, count_attachments, hash_prefixes, sum_size_bytes
from runtab.core.providers.request import BYTES_PER_TOKEN, ModelRequest

MAX_CACHE_ENTRIES = 4096
_CONSERVATIVE_BYTES_PER_TOKEN = 3
_TOOL_PREAMBLE_BYTES = 600  # providers add their own instructions for tool use to the prompt
_SYSTEM_ROLES = ("system", "developer")

_has_unknown_size = attrgetter("has_unknown_size")


@dataclass(slots=True)
class _Prompt:
    conversation_hash: int  # of the messages after the system prompt
    system_hash: int
    settings_hash: int  # of everything but the conversation that affects the token count
    input_tokens: int = 0  # 0 if unknown, or if the request body does not determine it


class InputEstimate:
    """The size of one request's input, and the part of it that no earlier request contained."""

    def __init__(self, request: ModelRequest, prompts: Mapping[int, _Prompt], stored_tokens: int) -> None:
        """`prompts` are the cached ones, and `stored_tokens` is the size of the conversation that is continued."""
        messages = request.messages
        system_messages = _get_system_messages(messages)
        turns = messages[len(system_messages) :]
        self.tools_json = dump_json(request.tools) if request.tools else b""
        self.definition_tokens = len(self.tools_json) // BYTES_PER_TOKEN
        output_format_json = dump_json(request.output_format) if request.output_format else b""
        prefix_hashes = hash_prefixes(turns if request.is_conversation else [], request.stored_conversation_id)
        system_hash = hash_prefixes(system_messages)[-1]
        settings_hash = hash((request.model, system_hash, self.tools_json, output_format_json))
        self.prompt = _Prompt(prefix_hashes[-1], system_hash, settings_hash)
        has_added_input = request.hidden_tokens or request.has_hidden_input or request.stored_conversation_id
        self.is_self_contained = bool(request.is_conversation and turns and not has_added_input)

        turn_count, prefix = _find_longest_prefix(prompts, prefix_hashes)
        new_turns = turns[turn_count:]
        self.new_messages = new_turns if prefix and prefix.system_hash == system_hash else system_messages + new_turns
        self.earlier_message_count = len(messages) - len(self.new_messages)

        settings_bytes = 0
        if counted_tokens := _get_reusable_count(prompts.get(prefix_hashes[-1]), settings_hash):
            self._uncounted_messages = []
        elif counted_tokens := _get_reusable_count(prefix, settings_hash):
            self._uncounted_messages = new_turns
        else:
            self._uncounted_messages = messages
            tools_bytes = len(self.tools_json) + _TOOL_PREAMBLE_BYTES if self.tools_json else 0
            settings_bytes = len(output_format_json) + tools_bytes
        # Not computed lazily: it raises TypeError for a field that is not a string, which makes the request opaque.
        self._uncounted_bytes = settings_bytes + sum_size_bytes(self._uncounted_messages)
        self._counted_tokens = counted_tokens + stored_tokens
        self._stored_tokens = stored_tokens
        self._request = request

    @property
    def max_tokens(self) -> int:
        """One token for each new byte: an upper bound, unless `has_hidden_input`."""
        return self._counted_tokens + self._count_allowance_tokens() + self._uncounted_bytes

    @property
    def conservative_tokens(self) -> int:
        """More than typical text needs."""
        text_tokens = self._uncounted_bytes // _CONSERVATIVE_BYTES_PER_TOKEN
        return self._counted_tokens + self._count_allowance_tokens() + text_tokens

    @property
    def estimated_tokens(self) -> int:
        """The best estimate, without allowances for hidden input."""
        return self._counted_tokens + self._uncounted_bytes // BYTES_PER_TOKEN

    @property
    def last_known_tokens(self) -> int | None:
        """An upper bound, unless another request has extended a stored conversation."""
        return None if self._is_unbounded() else self.max_tokens

    @property
    def has_hidden_input(self) -> bool:
        return self._request.is_stored_conversation_mutable or self._is_unbounded()

    @property
    def has_audio(self) -> bool:
        texts = [text for message in self._request.messages if message.attachments_hash for text in message.texts]
        return "[audio]" in texts or "[video]" in texts

    def _count_allowance_tokens(self) -> int:
        request = self._request
        image_count = count_attachments(self._uncounted_messages, "image") if request.extra_image_tokens else 0
        return request.hidden_tokens + request.extra_image_tokens * image_count

    def _is_unbounded(self) -> bool:
        request = self._request
        if request.has_hidden_input or (request.stored_conversation_id and not self._stored_tokens):
            return True
        return any(map(_has_unknown_size, self._uncounted_messages))


class InputEstimator:
    """Caches the token counts of recent prompts.

    An agent resends its history with every call, so the count of a cached prefix leaves only the rest to estimate.
    """

    def __init__(self) -> None:
        self._prompts: OrderedDict[int, _Prompt] = OrderedDict()  # by conversation hash
        self._stored_token_counts: OrderedDict[str, int] = OrderedDict()  # by response or conversation id

    def estimate_input(self, request: ModelRequest) -> InputEstimate:
        """Estimate the input of `request`. Raises TypeError if a message holds a value of an undocumented type."""
        stored_tokens = self._stored_token_counts.get(request.stored_conversation_id or "", 0)
        return InputEstimate(request, self._prompts, stored_tokens)

    def record_prompt(self, estimate: InputEstimate, input_tokens: int) -> None:
        """Cache a prompt that the provider accepted. `input_tokens` is the provider's count, or 0 if it gave none."""
        prompt = estimate.prompt
        prompt.input_tokens = input_tokens if estimate.is_self_contained else 0
        _put_bounded(self._prompts, prompt.conversation_hash, prompt)

    def record_stored_conversations(self, token_counts: dict[str, int]) -> None:
        """Cache the `stored_token_counts` of a response, from which a later request may continue."""
        for conversation_id, token_count in token_counts.items():
            _put_bounded(self._stored_token_counts, conversation_id, token_count)


def _find_longest_prefix(prompts: Mapping[int, _Prompt], prefix_hashes: list[int]) -> tuple[int, _Prompt | None]:
    """Return the turn count and the prompt of the longest cached prefix.

    It is a proper prefix, so that a repeated question is still recorded in its step.
    """
    for turn_count in range(len(prefix_hashes) - 2, 0, -1):
        if prompt := prompts.get(prefix_hashes[turn_count]):
            return turn_count, prompt
    return 0, None


def _get_system_messages(messages: list[Message]) -> list[Message]:
    """Return the messages before the first turn."""
    for index, message in enumerate(messages):
        if message.role not in _SYSTEM_ROLES:
            return messages[:index]
    return messages


def _get_reusable_count(prompt: _Prompt | None, settings_hash: int) -> int:
    """Return the token count of `prompt` if it had the settings of `settings_hash`, and otherwise 0."""
    return prompt.input_tokens if prompt and prompt.settings_hash == settings_hash else 0


def _put_bounded[K, V](cache: OrderedDict[K, V], key: K, value: V) -> None:
    """Insert `key` as the newest entry, and evict the oldest one past `MAX_CACHE_ENTRIES`."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > MAX_CACHE_ENTRIES:
        cache.popitem(last=False)
