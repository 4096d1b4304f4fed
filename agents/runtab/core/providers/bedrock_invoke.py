"""Amazon Bedrock's InvokeModel API, whose bodies are in the format of the model's vendor.

Bedrock adds its own token counts for every vendor: in the response headers, or in the last event of a stream.
"""

from collections.abc import Mapping

from runtab.core.providers import anthropic_messages, bedrock_converse, openai_chat
from runtab.core.providers.json_utils import JsonObject, get_count, get_objects
from runtab.core.providers.messages import Message
from runtab.core.providers.request import ModelRequest
from runtab.core.providers.response import ResponseParser

_METRICS_FIELD = "amazon-bedrock-invocationMetrics"
_METRIC_NAMES_BY_HEADER = {
    "x-amzn-bedrock-input-token-count": "inputTokenCount",
    "x-amzn-bedrock-output-token-count": "outputTokenCount",
    "x-amzn-bedrock-cache-read-input-token-count": "cacheReadInputTokenCount",
    "x-amzn-bedrock-cache-write-input-token-count": "cacheWriteInputTokenCount",
}
# The fields of the vendors whose requests are plain prompts: Meta, Mistral, Cohere and Amazon Titan.
_PROMPT_FIELDS = ("prompt", "inputText", "message", "texts")
_OUTPUT_CAP_PATHS = (
    "max_tokens",
    "max_gen_len",
    "max_tokens_to_sample",
    "textGenerationConfig.maxTokenCount",
    "inferenceConfig.max_new_tokens",
)
_OUTPUT_ARRAY_FIELDS = ("results", "outputs", "generations")
_OUTPUT_TEXT_FIELDS = ("generation", "outputText", "completion", "text")
_CONVERSE_FIELDS = frozenset(("output", "messageStart", "contentBlockStart", "contentBlockDelta"))


def parse_request(body: JsonObject) -> ModelRequest:
    if "messages" not in body:
        request = _parse_prompt_request(body)
    elif "anthropic_version" in body:
        request = anthropic_messages.parse_request(body)
    elif "inferenceConfig" in body or "schemaVersion" in body or "nova" in body["model"]:
        request = bedrock_converse.parse_request(body)
    else:
        request = openai_chat.parse_request(body)
    if request.max_output_tokens is None:
        request.max_output_tokens = max(get_count(body, path) for path in _OUTPUT_CAP_PATHS) or None
    return request


def _parse_prompt_request(body: JsonObject) -> ModelRequest:
    message = Message("user")
    for field, value in body.items():
        if field in _PROMPT_FIELDS:
            message.texts += value if isinstance(value, list) else [value]
        elif field != "model":
            message.add_hidden_part(value)
    model = body["model"]
    max_output_tokens = 0 if "embed" in model else None
    return ModelRequest(model=model, messages=[message], max_output_tokens=max_output_tokens, is_conversation=False)


class InvokeModelParser(ResponseParser):
    """Passes the response to the parser of its vendor's format, and takes from Bedrock the counts that it omits."""

    def __init__(self) -> None:
        super().__init__()
        self._vendor_parser: ResponseParser | None = None
        self._metrics: JsonObject = {}
        self._header_context: dict[str, str] = {}

    def parse_headers(self, headers: Mapping[str, str]) -> None:
        for header, metric_name in _METRIC_NAMES_BY_HEADER.items():
            if (value := headers.get(header, "")).isdecimal():
                self._metrics[metric_name] = int(value)
        self._header_context = bedrock_converse.build_context(
            headers.get("x-amzn-bedrock-service-tier"), headers.get("x-amzn-bedrock-performanceconfig-latency")
        )
        self._apply_metrics()

    def get_output_messages(self) -> list[Message]:
        return self._vendor_parser.get_output_messages() if self._vendor_parser else []

    def estimate_output_tokens(self) -> int:
        return self._vendor_parser.estimate_output_tokens() if self._vendor_parser else 0

    def _parse_body(self, body: JsonObject) -> None:
        self._get_vendor_parser(body).parse_body(body)
        self._apply_metrics()

    def _parse_event(self, event: JsonObject) -> None:
        vendor_parser = self._get_vendor_parser(event)
        vendor_parser.parse_event(event)
        self.delta_count = vendor_parser.delta_count
        self.is_awaiting_usage = vendor_parser.is_awaiting_usage
        self.is_stream_done = vendor_parser.is_stream_done
        if isinstance(metrics := event.get(_METRICS_FIELD), dict):
            self._metrics = metrics
            self.is_stream_done = True
            self.response.is_finished = True
            self._apply_metrics()

    def _get_vendor_parser(self, document: JsonObject) -> ResponseParser:
        """Return the vendor's parser, which the first `document` of the response selects."""
        if self._vendor_parser is None:
            if document.get("type") in ("message", "message_start"):
                self._vendor_parser = anthropic_messages.MessagesParser()
            elif "choices" in document:
                self._vendor_parser = openai_chat.ChatParser()
            elif not _CONVERSE_FIELDS.isdisjoint(document):
                self._vendor_parser = bedrock_converse.ConverseParser()
            else:
                self._vendor_parser = _PlainTextParser()
            self.response = self._vendor_parser.response
        return self._vendor_parser

    def _apply_metrics(self) -> None:
        response = self.response
        response.context |= self._header_context
        if self._metrics and not response.has_final_usage:
            response.usage = bedrock_converse.parse_usage(self._metrics).counts
            response.has_final_usage = True


class _PlainTextParser(ResponseParser):
    """Reads the output text of the vendors whose responses have no messages."""

    def _parse_body(self, body: JsonObject) -> None:
        outputs = [output for field in _OUTPUT_ARRAY_FIELDS for output in get_objects(body, field)] or [body]
        for index, output in enumerate(outputs):
            for field in _OUTPUT_TEXT_FIELDS:
                self._add_delta(index, output.get(field), index)
