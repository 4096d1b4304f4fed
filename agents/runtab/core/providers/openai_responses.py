"""OpenAI's Responses API."""

import re

from runtab.core.pricing.usage import Usage, sum_usage
from runtab.core.providers import openai_common
from runtab.core.providers.json_utils import CountPaths, JsonObject, get_count, get_object, get_objects
from runtab.core.providers.messages import Message, merge_assistant_messages
from runtab.core.providers.request import (
    DEFAULT_MAX_SEARCHES,
    PROVIDER_TOOL_INPUT_TOKENS,
    ModelRequest,
)
from runtab.core.providers.response import ReportedUsage

_USAGE_PATHS = CountPaths(
    {
        "input_tokens": ("input_tokens",),
        "output_tokens": ("output_tokens",),
        "cache_read_tokens": ("input_tokens_details.cached_tokens", "input_tokens_details.cache_read_input_tokens"),
        "cache_write_tokens": (
            "input_tokens_details.cache_write_tokens",
            "input_tokens_details.cache_creation_input_tokens",
        ),
        "cache_write_12h_tokens": ("input_tokens_details.cache_write_tokens_details.ttl_12h_tokens",),
        **{
            f"{direction}_{modality}_tokens": (f"{direction}_tokens_details.{modality}_tokens",)
            for direction in ("input", "output")
            for modality in ("audio", "image", "video")
        },
        "output_reasoning_tokens": ("output_tokens_details.reasoning_tokens",),
        "web_searches": ("tool_calls_details.search_web.invocation",),  # Perplexity
    },
    ignored=(
        "total_tokens",
        "requests",
        "input_tokens_details.cache_write_tokens_details.ttl_30m_tokens",
        "input_tokens_details.text_tokens",
        "output_tokens_details.text_tokens",
    ),
)
_TOOL_USAGE_PATHS = CountPaths(
    {"web_searches": ("web_search.num_requests",), "image_generation_tokens": ("image_gen.total_tokens",)},
    ignored=("image_gen",),
)
# Maps each tool that the provider runs to the usage key of its fee.
_PROVIDER_TOOL_FEE_KEYS = {
    "web_search": "web_searches",
    "file_search": "storage_searches",
    "code_interpreter": "code_executions",
    "image_generation": "image_generations",
    "mcp": None,
}
_TOOL_CALL_TYPES = ("function_call", "custom_tool_call")
_TEXT_DELTA_TYPES = ("response.output_text.delta", "response.refusal.delta")
_FINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed")


def parse_request(body: JsonObject) -> ModelRequest:
    model = str(body.get("model") or "unknown")
    items = body.get("input") or []
    tools = body.get("tools") or []
    messages = [openai_common.parse_message("system", body["instructions"])] if body.get("instructions") else []
    messages += [Message("user", items)] if isinstance(items, str) else map(_parse_item, items)
    provider_tools = [name for name in _PROVIDER_TOOL_FEE_KEYS if any(tool["type"].startswith(name) for tool in tools)]
    fee_keys = [fee_key for name in provider_tools if (fee_key := _PROVIDER_TOOL_FEE_KEYS[name])]

    has_item_reference = not isinstance(items, str) and any(map(_is_item_reference, items))

    return ModelRequest(
        model=model,
        messages=messages,
        max_output_tokens=get_count(body, "max_output_tokens") or None,
        tools=tools,
        output_format=(body.get("text") or {}).get("format"),
        context=openai_common.parse_context(body),
        output_cap_path=("max_output_tokens",),
        has_unbounded_output=openai_common.has_unbounded_output(model, body),
        hidden_tokens=PROVIDER_TOOL_INPUT_TOKENS if provider_tools else 0,
        extra_image_tokens=openai_common.get_extra_image_tokens(model),
        has_hidden_input=bool(body.get("prompt")) or has_item_reference,
        is_stored_conversation_mutable=bool(body.get("conversation")),
        stored_conversation_id=body.get("previous_response_id") or _get_conversation_id(body),
        cache_write_keys=openai_common.CACHE_WRITE_KEYS,
        max_tool_usage=dict.fromkeys(fee_keys, get_count(body, "max_tool_calls") or DEFAULT_MAX_SEARCHES),
    )


def parse_compact_request(body: JsonObject) -> ModelRequest:
    """Parse a request to /responses/compact, which accepts no output cap."""
    request = parse_request(body)
    request.output_cap_path = ()
    return request


def parse_usage(usage: JsonObject) -> ReportedUsage:
    return openai_common.build_reported_usage(_USAGE_PATHS.find_counts(usage, include_unknown=True), usage)


def parse_billing(body: JsonObject) -> ReportedUsage:
    """Parse the usage, the tool fees and the price modifiers of a complete response."""
    reported = parse_usage(get_object(body, "usage"))
    reported.context |= openai_common.parse_context(body)
    fee_counts = sum_usage(map(_count_tool_fee, get_objects(body, "output")))
    if tool_usage := get_object(body, "tool_usage"):
        fee_counts.pop("web_searches", None)  # `tool_usage` omits the searches that are free
        fee_counts |= _TOOL_USAGE_PATHS.find_counts(tool_usage, include_unknown=True)
    reported.counts = fee_counts | reported.counts
    return reported


def _count_tool_fee(item: JsonObject) -> Usage:
    """Return the fee of an output item. Of the actions of the web search tool, only a search has one."""
    fee_key = _PROVIDER_TOOL_FEE_KEYS.get(str(item.get("type")).removesuffix("_call"))
    if not fee_key or (fee_key == "web_searches" and get_object(item, "action").get("type", "search") != "search"):
        return {}
    return {fee_key: 1}


def _get_conversation_id(body: JsonObject) -> str | None:
    conversation = body.get("conversation")
    return conversation.get("id") if isinstance(conversation, dict) else conversation


def _is_item_reference(item: object) -> bool:
    return isinstance(item, dict) and item.get("type", "item_reference") == "item_reference" and "role" not in item


def _parse_item(item: JsonObject) -> Message:
    """Parse an item of a request's `input` or of a response's `output`."""
    if "role" in item:
        return openai_common.parse_message(item["role"], item.get("content"))
    if item.get("type", "").endswith("_output"):
        return openai_common.parse_message("tool", item.get("output"), item.get("call_id"))
    message = Message("assistant")
    if item.get("type") in _TOOL_CALL_TYPES:
        message.add_tool_call(item.get("call_id"), item.get("name"), item.get("arguments", item.get("input")))
    else:
        message.add_hidden_part(item)
        # The provider loads the content of such an item by its id.
        message.has_unknown_size = item.get("type") == "reasoning" and not item.get("encrypted_content")
    return message


class ResponsesParser(openai_common.OpenAIResponseParser):
    """Parses a Responses API response. A stream's last event repeats the complete body."""

    urgent_event_pattern = re.compile(rb'"(?:response|error)"')

    def _parse_body(self, body: JsonObject) -> None:
        response = self.response
        self._set_id_and_model(body.get("id"), body.get("model"))
        response.is_truncated = (body.get("incomplete_details") or {}).get("reason") == "max_output_tokens"
        self._set_usage(parse_billing(body))
        response.has_final_usage = "output_tokens" in response.usage
        if isinstance(usage := body.get("usage"), dict):
            token_count = get_count(usage, "input_tokens") + get_count(usage, "output_tokens")
            stored_ids = filter(None, (response.id, _get_conversation_id(body)))
            response.stored_token_counts = dict.fromkeys(stored_ids, token_count)
        items = body.get("output") or ()
        for item in items:
            self._record_provider_tool(item)
        self._messages = merge_assistant_messages(map(_parse_item, items))

    def _parse_event(self, event: JsonObject) -> None:
        event_type = event.get("type", "")
        if event_type.endswith(".delta"):
            is_recorded = event_type in _TEXT_DELTA_TYPES or "_call_" in event_type
            self._add_delta(event.get("output_index") if is_recorded else None, event.get("delta"))
        elif event_type == "response.output_item.added":
            item = event["item"]
            if item.get("type") in _TOOL_CALL_TYPES:
                self._start_tool_call(event.get("output_index"), item.get("call_id"), item.get("name"))
        elif event_type == "response.output_item.done":
            self._record_provider_tool(event["item"])
            self.response.usage = sum_usage((self.response.usage, _count_tool_fee(event["item"])))
        elif event_type == "error":
            self._set_error(event)
        elif isinstance(body := event.get("response"), dict):
            if event_type in _FINAL_EVENT_TYPES:
                self._parse_final_body(body)
            else:
                self._set_id_and_model(body.get("id"), body.get("model"))

    def _parse_final_body(self, body: JsonObject) -> None:
        """Replace what the earlier events reported with the complete `body`."""
        self.is_stream_done = True
        self.response.usage = {}
        self.response.provider_tools = []
        self.response.error = None
        self.parse_body(body)

    def _record_provider_tool(self, item: JsonObject) -> None:
        name = item.get("type", "").removesuffix("_call")
        if name in _PROVIDER_TOOL_FEE_KEYS:
            self.response.provider_tools.append(name)
