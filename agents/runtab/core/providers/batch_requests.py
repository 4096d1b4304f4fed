"""The requests that create a batch, at OpenAI, Anthropic and Gemini. A batch is a job, with results to fetch later."""

from collections.abc import Callable
from typing import NamedTuple

from runtab.core.providers.json_utils import JsonObject, get_objects, parse_json
from runtab.core.providers.response import ResponseParser

BATCH_CONTEXT = {"processing": "batch"}


class BatchedCall(NamedTuple):
    """One request of a batch, as it would be sent by itself."""

    path: str
    body: JsonObject


class BatchInput(NamedTuple):
    """The calls that a request lists itself, or else the id of the uploaded file that does, if it can be downloaded."""

    calls: list[BatchedCall]
    input_file_id: str = ""


class BatchFormat(NamedTuple):
    """`parse_batch` returns None if the body is that of another API with the same path."""

    parse_batch: Callable[[JsonObject, str], BatchInput | None]  # takes the body, and the model in the path


def parse_openai_batch(body: JsonObject, model: str) -> BatchInput | None:
    file_id = body.get("input_file_id")
    return BatchInput([], file_id) if isinstance(file_id, str) and "endpoint" in body else None


def parse_openai_input_file(content: bytes) -> list[BatchedCall]:
    """Return the calls in a JSON Lines file, or none if any line is not a request."""
    lines = [parse_json(line) for line in content.splitlines() if line.strip()]
    if not all(isinstance(line, dict) and isinstance(line.get("body"), dict) for line in lines):
        return []
    return [BatchedCall(str(line.get("url")), line["body"]) for line in lines]


def parse_anthropic_batch(body: JsonObject, model: str) -> BatchInput | None:
    calls = [BatchedCall("/v1/messages", request.get("params") or {}) for request in get_objects(body, "requests")]
    return BatchInput(calls) if calls else None


def parse_gemini_batch(body: JsonObject, model: str) -> BatchInput:
    return _parse_gemini_requests(body, f"/{model}:generateContent")


def parse_gemini_embeddings_batch(body: JsonObject, model: str) -> BatchInput:
    return _parse_gemini_requests(body, f"/{model}:embedContent")


def _parse_gemini_requests(body: JsonObject, path: str) -> BatchInput:
    """Return the inline requests. Gemini does not let an uploaded file be downloaded."""
    batch = body.get("batch") or {}
    input_config = batch.get("inputConfig") or batch.get("input_config") or {}
    items = get_objects(input_config.get("requests") or {}, "requests")
    return BatchInput([BatchedCall(path, item.get("request") or {}) for item in items])


class BatchCreationParser(ResponseParser):
    """Parses the id of a new batch."""

    def _parse_body(self, body: JsonObject) -> None:
        self._set_id_and_model(body.get("id") or body.get("name"), None)
