"""OpenAI's Chat Completions API, and the legacy Completions API, whose responses have nearly the same shape."""

import re
from typing import Any

from runtab.core.providers import openai_common, openai_embeddings
from runtab.core.providers.json_utils import CountPaths, JsonObject, get_count, get_object
from runtab.core.providers.messages import Message
from runtab.core.providers.request import PROVIDER_TOOL_INPUT_TOKENS, ModelRequest, get_model_name
from runtab.core.providers.response import ReportedUsage

# OpenAI's path comes first. The others are those of compatible servers, such as DeepSeek, Moonshot and LiteLLM.
_USAGE_PATHS = CountPaths(
    {
        "input_tokens": ("prompt_tokens",),
        "output_tokens": ("completion_tokens",),
        "cache_read_tokens": (
            "prompt_tokens_details.cached_tokens",
            "prompt_cache_hit_tokens",
            "cached_tokens",
            "cache_read_input_tokens",
            "num_cached_tokens",
        ),
        "cache_write_tokens": (
            "prompt_tokens_details.cache_write_tokens",
            "prompt_tokens_details.cache_creation_tokens",
            "cache_creation_input_tokens",
        ),
        "cache_write_1h_tokens": (
            "prompt_tokens_details.cache_creation_token_details.ephemeral_1h_input_tokens",
            "cache_creation.ephemeral_1h_input_tokens",
        ),
        "cache_write_12h_tokens": ("prompt_tokens_details.cache_write_tokens_details.ttl_12h_tokens",),
        **{
            f"{direction}_{modality}_tokens": (f"{details_field}.{modality}_tokens",)
            for direction, details_field in (
                ("input", "prompt_tokens_details"),
                ("output", "completion_tokens_details"),
            )
            for modality in ("audio", "image", "video")
        },
        "input_audio_seconds": ("prompt_audio_seconds",),
        "output_reasoning_tokens": ("completion_tokens_details.reasoning_tokens", "reasoning_tokens"),
        "output_citation_tokens": ("citation_tokens",),
        "web_searches": (
            "server_tool_use.web_search_requests",
            "prompt_tokens_details.web_search_requests",
            "num_search_queries",
        ),
    },
    ignored=(
        "total_tokens",
        "input_tokens",
        "output_tokens",
        "prompt_cache_miss_tokens",
        "cache_creation.ephemeral_5m_input_tokens",
        "prompt_tokens_details.cache_creation_token_details.ephemeral_5m_input_tokens",
        "prompt_tokens_details.cache_write_tokens_details.ttl_30m_tokens",
        "prompt_tokens_details.text_tokens",
        "completion_tokens_details.text_tokens",
        "completion_tokens_details.accepted_prediction_tokens",
        "completion_tokens_details.rejected_prediction_tokens",
        "server_tool_use.web_fetch_requests",
    ),
)
_PERPLEXITY_USAGE_FIELDS = frozenset(("citation_tokens", "num_search_queries", "search_context_size"))
_OUTPUT_FIELDS = frozenset(("max_tokens", "max_completion_tokens", "n"))
_RECORDED_MESSAGE_FIELDS = frozenset(("role", "content", "tool_calls", "tool_call_id"))


def parse_request(body: JsonObject) -> ModelRequest:
    """Parse a Chat Completions request."""
    model = get_model_name(body)
    request = ModelRequest(model, [_parse_message(message) for message in body["messages"]])
    request.tools = body.get("tools") or body.get("functions") or []
    request.output_format = body.get("response_format")
    request.context = parse_request_context(body)
    request.extra_image_tokens = openai_common.get_extra_image_tokens(model)
    request.cache_write_keys = openai_common.CACHE_WRITE_KEYS
    # OpenAI's reasoning models reject `max_tokens`, and some compatible servers reject or ignore the other field.
    is_openai_model = openai_common.is_openai_model(model)
    request.output_cap_path = ("max_completion_tokens",) if is_openai_model else ("max_tokens",)
    request.has_unbounded_output = openai_common.has_unbounded_output(model, body)
    if not _OUTPUT_FIELDS.isdisjoint(body):
        portable_cap = get_count(body, "max_tokens")
        max_choice_tokens = max(get_count(body, "max_completion_tokens"), portable_cap)
        request.choice_count = get_count(body, "n") or 1
        request.max_output_tokens = max_choice_tokens * request.choice_count or None
        request.is_cap_ignorable = bool(max_choice_tokens) and not (portable_cap or is_openai_model)
    if "audio" in (body.get("modalities") or ()):
        request.output_keys = ("output_audio_tokens",)
    if "web_search_options" in body:
        request.hidden_tokens += PROVIDER_TOOL_INPUT_TOKENS
        request.max_tool_usage = {"web_searches": 1}
    return request


def parse_completions_request(body: JsonObject) -> ModelRequest:
    """Parse a request to the legacy Completions API, which local servers still offer."""
    prompts = openai_embeddings.parse_inputs(body["prompt"])
    if suffix := body.get("suffix"):
        for prompt in prompts:
            prompt.add_hidden_part(suffix)
    choice_count = max(get_count(body, "n"), get_count(body, "best_of"), 1) * len(prompts)
    return ModelRequest(
        model=get_model_name(body),
        messages=prompts,
        max_output_tokens=get_count(body, "max_tokens") * choice_count or None,
        choice_count=choice_count,
        output_cap_path=("max_tokens",),
        is_conversation=False,
    )


def parse_request_context(body: JsonObject) -> dict[str, str]:
    """Return the price modifiers in a request. A response does not say that `web_search_options` caused a search."""
    context = openai_common.parse_context(body)
    if body.get("web_search_options") is not None:
        context["web_search_options"] = str(get_object(body, "web_search_options").get("search_context_size", "medium"))
    return context


def parse_usage(usage: JsonObject) -> ReportedUsage:
    counts = _USAGE_PATHS.find_counts(usage, include_unknown=True)
    if not _PERPLEXITY_USAGE_FIELDS.isdisjoint(usage):  # its completion and total counts omit these
        omitted_tokens = get_count(usage, "reasoning_tokens") + get_count(usage, "citation_tokens")
        counts["output_tokens"] = counts.get("output_tokens", 0) + omitted_tokens
    reported = openai_common.build_reported_usage(counts, usage)
    if isinstance(inference_geo := usage.get("inference_geo"), str):  # a gateway forwards Anthropic's
        reported.context["inference_geo"] = inference_geo
    return reported


def parse_billing(body: JsonObject) -> ReportedUsage:
    """Parse the usage and the price modifiers of a body or an event. Groq may put a stream's usage in `x_groq`."""
    usage = get_object(body, "usage") or get_object(get_object(body, "x_groq"), "usage")
    reported = parse_usage(usage) if usage else ReportedUsage({})
    reported.context |= openai_common.parse_context(body)
    return reported


def is_usage_only_event(event: JsonObject) -> bool:
    """Return whether `event` is the extra one that `stream_options.include_usage` adds to a stream."""
    return bool(event.get("usage")) and not any(
        choice.get("finish_reason") or choice.get("text") or any((choice.get("delta") or {}).values())
        for choice in event.get("choices") or ()
    )


def _parse_message(fields: JsonObject) -> Message:
    role = fields.get("role", "assistant")
    content = fields.get("content")
    # Each call resends the history, so its usual messages take the shortest path.
    if content is None or type(content) is str:
        if len(fields) == 2 and "role" in fields and content:
            return Message(role, content)
        message = Message(role, content, fields.get("tool_call_id"))
    else:
        message = openai_common.parse_message(role, content, fields.get("tool_call_id"))
    for tool_call in fields.get("tool_calls") or ():
        tool = tool_call.get("function") or tool_call.get("custom") or {}
        message.add_tool_call(tool_call.get("id"), tool.get("name"), tool.get("arguments", tool.get("input")))
    if _RECORDED_MESSAGE_FIELDS.issuperset(fields):
        return message
    for name in fields:
        if name not in _RECORDED_MESSAGE_FIELDS and fields[name]:
            message.add_hidden_part(fields[name])
            message.has_unknown_size |= name == "audio"  # an earlier reply, by its id
    return message


class ChatParser(openai_common.OpenAIResponseParser):
    """Parses a Chat Completions or Completions response."""

    urgent_event_pattern = re.compile(rb'"(?:finish_reason"\s*:\s*"|usage"\s*:\s*\{|error")')

    def __init__(self) -> None:
        super().__init__()
        # Output can follow a finish_reason if there are several choices, or if this server has already sent some.
        self._may_continue_after_finish = False

    def _parse_body(self, body: JsonObject) -> None:
        self._parse_metadata(body)
        choices = body.get("choices") or ()
        self.response.is_truncated = "length" in [choice.get("finish_reason") for choice in choices]
        self._messages = [
            _parse_message(choice.get("message") or {"content": choice.get("text")}) for choice in choices
        ]

    def _parse_event(self, event: JsonObject) -> None:
        response = self.response
        if not response.id or event.get("usage") or "x_groq" in event:
            self._parse_metadata(event)
        for choice in event.get("choices") or ():
            index = choice.get("index") or 0
            delta = choice.get("delta") or {}
            content = delta.get("content") or delta.get("refusal") or choice.get("text")
            if isinstance(content, list):
                self._parse_content_parts(content, index, is_recorded=True)
            else:
                self._add_delta(index, content, index)
            if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
                self._add_delta(None, reasoning)
            for tool_call in delta.get("tool_calls") or ():
                self._parse_tool_call_delta(tool_call, index)
            if index or (response.is_finished and (delta.get("content") or delta.get("tool_calls"))):
                self._may_continue_after_finish = True
                self.is_awaiting_usage = False
            if choice.get("finish_reason"):
                response.is_finished = True
                response.is_truncated |= choice["finish_reason"] == "length"
                self.is_awaiting_usage = not self._may_continue_after_finish
        if response.has_final_usage and event.get("choices") and not response.is_finished:
            response.has_final_usage = False  # some servers report a running count

    def _parse_content_parts(self, parts: list[Any], choice_index: int, *, is_recorded: bool) -> None:
        """Parse a delta whose content is a list, as Mistral's is. Text inside a thinking part is only counted."""
        for part in parts:
            fields = part if isinstance(part, dict) else {"text": part}
            self._add_delta(choice_index if is_recorded else None, fields.get("text"), choice_index)
            if thinking := fields.get("thinking"):
                thinking_parts = thinking if isinstance(thinking, list) else [thinking]
                self._parse_content_parts(thinking_parts, choice_index, is_recorded=False)

    def _parse_tool_call_delta(self, tool_call: JsonObject, choice_index: int) -> None:
        key = (choice_index, tool_call.get("index"))
        function = tool_call.get("function") or {}
        if key not in self._partial_outputs:
            self._start_tool_call(key, tool_call.get("id"), function.get("name"), choice_index)
        self._add_delta(key, function.get("arguments"))

    def _parse_metadata(self, body: JsonObject) -> None:
        self._set_id_and_model(body.get("id"), body.get("model"))
        self._set_usage(parse_billing(body))
