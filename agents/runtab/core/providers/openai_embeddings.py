"""OpenAI's Embeddings API."""

from typing import Any

from runtab.core.providers import openai_common
from runtab.core.providers.json_utils import CountPaths, JsonObject
from runtab.core.providers.messages import Message
from runtab.core.providers.request import BYTES_PER_TOKEN, ModelRequest, get_model_name
from runtab.core.providers.response import ReportedUsage

_USAGE_PATHS = CountPaths(
    {
        "input_tokens": ("prompt_tokens", "total_tokens"),
        **{
            f"input_{modality}_tokens": (f"prompt_tokens_details.{modality}_tokens",)
            for modality in ("audio", "image", "video")
        },
    },
    ignored=("prompt_tokens_details.text_tokens",),
)


def parse_request(body: JsonObject) -> ModelRequest:
    return ModelRequest(
        model=get_model_name(body), messages=parse_inputs(body["input"]), max_output_tokens=0, is_conversation=False
    )


def parse_inputs(inputs: Any) -> list[Message]:
    """Parse `inputs`, which is a text, a list of token ids, or a list of either."""
    is_single_input = isinstance(inputs, str) or isinstance(inputs[0], int)
    return [_parse_input(inputs)] if is_single_input else [_parse_input(item) for item in inputs]


def parse_usage(usage: JsonObject) -> ReportedUsage:
    return openai_common.build_reported_usage(_USAGE_PATHS.find_counts(usage, include_unknown=True), usage)


def _parse_input(item: str | list[int]) -> Message:
    if isinstance(item, str):
        return Message("user", item)
    message = Message("user", f"[{len(item)} token ids]")
    message.extra_bytes += len(item) * BYTES_PER_TOKEN
    return message


class EmbeddingsParser(openai_common.OpenAIResponseParser):
    """Parses the usage of an embeddings response. The vectors are not recorded."""

    def _parse_body(self, body: JsonObject) -> None:
        self._set_id_and_model(body.get("id"), body.get("model"))
        if isinstance(usage := body.get("usage"), dict):
            self._set_usage(parse_usage(usage))
