"""Gemini's Interactions API."""

from typing import Any

from runtab.core.providers import gemini, gemini_usage
from runtab.core.providers.json_utils import CountPaths, JsonObject, dump_json, get_count, get_object, get_objects
from runtab.core.providers.messages import Message, merge_assistant_messages
from runtab.core.providers.request import (
    DEFAULT_MAX_SEARCHES,
    PROVIDER_TOOL_INPUT_TOKENS,
    ModelRequest,
)
from runtab.core.providers.response import ReportedUsage, ResponseParser

_MODALITY_KEY_TEMPLATES = {
    "input_tokens_by_modality": "input_{}_tokens",
    "tool_use_tokens_by_modality": "input_{}_tokens",
    "cached_tokens_by_modality": "cache_{}_read_tokens",
    "output_tokens_by_modality": "output_{}_tokens",
}
_USAGE_PATHS = CountPaths(
    {
        "input_tokens": ("total_input_tokens", "total_tool_use_tokens"),
        "output_tokens": ("total_output_tokens", "total_thought_tokens"),
        "cache_read_tokens": ("total_cached_tokens",),
        "output_reasoning_tokens": ("total_thought_tokens",),
    },
    ignored=("total_tokens", "initial_input_tokens", "grounding_tool_count", *_MODALITY_KEY_TEMPLATES),
)
_FEE_KEYS_BY_GROUNDING_TYPE = {"google_search": "web_searches", "google_maps": "maps_searches"}
_ROLES_BY_STEP_TYPE = {"user_input": "user", "model_output": "assistant", "system_input": "system"}
_ATTACHMENT_KINDS = {"image": "image", "audio": "audio", "video": "video", "document": "file"}


def parse_request(body: JsonObject) -> ModelRequest:
    model = str(body.get("model") or body["agent"])
    tools = body.get("tools") or []
    items = body.get("input") or []
    messages = [Message("system", body["system_instruction"])] if body.get("system_instruction") else []
    messages += map(_parse_item, items if isinstance(items, list) else [items])
    request = ModelRequest(
        model=model,
        messages=messages,
        max_output_tokens=get_count(body, "generation_config.max_output_tokens") or None,
        output_cap_path=() if "agent" in body else ("generation_config", "max_output_tokens"),
        output_keys=gemini.get_output_keys(model, body.get("response_modalities")),
        has_hidden_input=bool(body.get("cached_content") or body.get("continuation_token")),
        tools=tools,
        output_format=body.get("response_format"),
        context=_parse_context(body),
        stored_conversation_id=body.get("previous_interaction_id"),
    )
    provider_tools = {tool["type"] for tool in tools} - {"function"}
    if provider_tools or "agent" in body:
        request.hidden_tokens += PROVIDER_TOOL_INPUT_TOKENS
    if "google_search" in provider_tools:
        request.max_tool_usage = {"web_searches": gemini_usage.count_billed_searches(model, DEFAULT_MAX_SEARCHES)}
    return request


def parse_billing(interaction: JsonObject) -> ReportedUsage:
    """Parse the usage and the service tier of an interaction. Its model determines how searches are billed."""
    usage = get_object(interaction, "usage")
    counts = _USAGE_PATHS.sum_counts(usage, include_unknown=True)
    counts |= gemini_usage.sum_modality_counts(usage, _MODALITY_KEY_TEMPLATES, "tokens")
    for tool in get_objects(usage, "grounding_tool_count"):
        fee_key = _FEE_KEYS_BY_GROUNDING_TYPE.get(str(tool.get("type")), "retrieval_searches")
        counts[fee_key] = gemini_usage.count_billed_searches(str(interaction.get("model")), get_count(tool, "count"))
    return ReportedUsage(counts, context=_parse_context(interaction))


def _parse_context(body: JsonObject) -> dict[str, str]:
    tier = body.get("service_tier")
    return {"service_tier": tier} if isinstance(tier, str) else {}


def _parse_item(item: str | JsonObject) -> Message:
    """Parse `item`, which is a step of the interaction, or a bare part of the user's content."""
    if isinstance(item, str):
        return Message("user", item)
    item_type = item.get("type")
    if item_type == "function_result":
        result = item.get("result")
        parts = result if isinstance(result, list) else [_build_text_part(result)]
        message = _parse_parts("tool", parts, item.get("call_id"))
        message.is_error = item.get("is_error") is True
        return message
    if item_type == "function_call":
        message = Message("assistant")
        message.add_tool_call(item.get("id"), item.get("name"), item.get("arguments"))
        return message
    if item_type in _ROLES_BY_STEP_TYPE:
        return _parse_parts(_ROLES_BY_STEP_TYPE[item_type], item.get("content") or [])
    is_user_content = item_type == "text" or item_type in _ATTACHMENT_KINDS
    return _parse_parts("user" if is_user_content else "assistant", [item])


def _build_text_part(value: Any) -> JsonObject:
    return {"type": "text", "text": value if isinstance(value, str) else dump_json(value).decode()}


def _parse_parts(role: str, parts: list[JsonObject], tool_call_id: str | None = None) -> Message:
    message = Message(role, None, tool_call_id)
    for part in parts:
        if part.get("type") == "text":
            message.texts.append(part["text"])
        elif kind := _ATTACHMENT_KINDS.get(part.get("type", "")):
            message.add_attachment(kind, part)
        else:
            message.add_hidden_part(part)
    return message


class InteractionParser(ResponseParser):
    """Parses an Interactions API response."""

    def _parse_body(self, body: JsonObject) -> None:
        self._parse_metadata(body)
        if not self.response.error and body.get("errors"):
            self._set_error(body["errors"][0])
        steps = body.get("steps") or ()
        for step in steps:
            self._count_provider_tool(step)
        output_steps = [step for step in steps if step.get("type") in ("model_output", "function_call")]
        self._messages = merge_assistant_messages(map(_parse_item, output_steps))

    def _parse_event(self, event: JsonObject) -> None:
        event_type = event.get("event_type")
        index = event.get("index")
        if event_type == "step.delta":
            delta = event["delta"]
            self._add_delta(index, delta.get("text") or delta.get("arguments"))
        elif event_type == "step.start":
            step = event["step"]
            self._count_provider_tool(step)
            if step.get("type") == "function_call":
                self._start_tool_call(index, step.get("id"), step.get("name"))
                if arguments := step.get("arguments"):
                    self._add_delta(index, dump_json(arguments).decode())
        elif isinstance(interaction := event.get("interaction"), dict):
            self.response.is_finished = event_type == "interaction.completed"
            self._parse_metadata(interaction)

    def _parse_metadata(self, interaction: JsonObject) -> None:
        response = self.response
        self._set_id_and_model(interaction.get("id"), interaction.get("model"))
        response.context |= _parse_context(interaction)
        response.is_truncated = interaction.get("status") == "incomplete"
        usage = interaction.get("usage")
        if not usage:
            return
        response.usage = parse_billing({"usage": usage, "model": response.model}).counts
        response.has_final_usage = response.is_finished and "output_tokens" in response.usage
        token_count = response.usage.get("input_tokens", 0) + response.usage.get("output_tokens", 0)
        response.stored_token_counts = {response.id: token_count}

    def _count_provider_tool(self, step: JsonObject) -> None:
        step_type = step.get("type", "")
        if step_type.endswith("_call") and step_type != "function_call":
            self.response.provider_tools.append(step_type.removesuffix("_call"))
