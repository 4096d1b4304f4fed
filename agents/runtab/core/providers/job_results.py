"""The results of jobs: batches and background responses, which the provider bills after their request has returned.

A reader takes the body, lines or events of a response that fetches a job, and returns the calls that it reports.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from runtab.core.providers import (
    anthropic_messages,
    gemini,
    gemini_interactions,
    openai_chat,
    openai_embeddings,
    openai_images,
    openai_responses,
)
from runtab.core.providers.batch_requests import BATCH_CONTEXT
from runtab.core.providers.json_utils import JsonObject, get_objects
from runtab.core.providers.response import ResponseParser

_OPENAI_PARSERS_BY_OBJECT: dict[object, type[ResponseParser]] = {
    "chat.completion": openai_chat.ChatParser,
    "text_completion": openai_chat.ChatParser,
    "response": openai_responses.ResponsesParser,
    "list": openai_embeddings.EmbeddingsParser,
}
_OPENAI_FINAL_STATUSES = ("completed", "failed", "expired", "cancelled")
_GEMINI_FINAL_STATE_SUFFIXES = ("SUCCEEDED", "FAILED", "EXPIRED", "CANCELLED")
_UNFINISHED_RESPONSE_STATUSES = ("queued", "in_progress")


class JobResult(NamedTuple):
    """One billed call of a job."""

    key: str  # unique within the job, and equal in every fetch
    parser: ResponseParser


class ResultsReader(ABC):
    """`is_complete` says whether the documents so far, if they are the whole response, have every result of the job."""

    is_json_lines = False
    is_single_call = False  # the job is one call, rather than a batch

    def __init__(self, job_id: str) -> None:
        self.job_id = job_id
        self.is_complete = False
        self.is_known_job = True  # False if the response may also be that of a call which was recorded in full
        self.results_file_id = ""  # set if the results are in a file, which is fetched as a job of its own
        self.model = ""  # for the results that name none
        self._result_count = 0

    @abstractmethod
    def read_document(self, document: JsonObject) -> list[JobResult]: ...

    def _parse_batch_result(self, key: object, parser: ResponseParser, body: JsonObject) -> JobResult:
        parser.parse_body(body)
        context = parser.response.context
        context.pop("service_tier", None)
        context |= BATCH_CONTEXT
        self._result_count += 1
        return JobResult(str(key or self._result_count), parser)


class ResultsFormat(NamedTuple):
    """The format of an endpoint that fetches a job."""

    reader_class: type[ResultsReader]


class OpenAIBatchReader(ResultsReader):
    """Reads a batch object, which names the file that has its results."""

    def read_document(self, document: JsonObject) -> list[JobResult]:
        if document.get("object") == "batch" and document.get("status") in _OPENAI_FINAL_STATUSES:
            self.results_file_id = document.get("output_file_id") or ""
            # A batch that completes with no such file either failed in every request, or has delivered it elsewhere.
            self.is_complete = bool(self.results_file_id) or not (document.get("request_counts") or {}).get("completed")
        return []


class OpenAIFileReader(ResultsReader):
    """Reads any file. Only a batch's output file has results."""

    is_json_lines = True

    def read_document(self, document: JsonObject) -> list[JobResult]:
        response = document.get("response")
        if not ("custom_id" in document and isinstance(response, dict) and response.get("status_code") == 200):
            return []
        self.is_complete = True
        body = response["body"]
        if "results" in body:  # a moderation, which is free
            return []
        parser_class = _OPENAI_PARSERS_BY_OBJECT.get(body.get("object"), openai_images.ImagesParser)
        return [self._parse_batch_result(document["custom_id"], parser_class(), body)]


class AnthropicResultsReader(ResultsReader):
    is_json_lines = True

    def read_document(self, document: JsonObject) -> list[JobResult]:
        result = document.get("result")
        if not isinstance(result, dict):
            return []
        self.is_complete = True
        if result.get("type") != "succeeded":
            return []
        parser = anthropic_messages.MessagesParser()
        return [self._parse_batch_result(document.get("custom_id"), parser, result["message"])]


class GeminiFileReader(ResultsReader):
    """Reads any file. Only a batch's output file has results."""

    is_json_lines = True

    def read_document(self, document: JsonObject) -> list[JobResult]:
        response = document.get("response")
        if not isinstance(response, dict):
            return []
        self.is_complete = True
        parser = gemini.EmbeddingsParser() if "embedding" in response else gemini.GenerateContentParser()
        return [self._parse_batch_result(None, parser, response)]  # a `key` is optional, and need not be unique


class GeminiBatchReader(GeminiFileReader):
    """Reads a batch operation, which has its results inline or names the file that has them."""

    is_json_lines = False

    def read_document(self, document: JsonObject) -> list[JobResult]:
        batch = document.get("metadata") or {}
        if not str(batch.get("state")).endswith(_GEMINI_FINAL_STATE_SUFFIXES):
            return []
        self.is_complete = True
        self.model = str(batch.get("model", "")).rpartition("/")[2]
        output = batch.get("output") or {}
        self.results_file_id = output.get("responsesFile") or ""
        inline_output = output.get("inlinedResponses") or output.get("inlinedEmbedContentResponses") or {}
        results = []
        for item in get_objects(inline_output, "inlinedResponses"):
            results += super().read_document(item)
        return results


class OpenAIResponseReader(ResultsReader):
    """Reads a stored response, or the events of its stream."""

    is_single_call = True
    _parser_class: type[ResponseParser] = openai_responses.ResponsesParser
    _event_field = "response"

    def read_document(self, document: JsonObject) -> list[JobResult]:
        body = document.get(self._event_field) or document
        if not body.get("usage") or body.get("status") in _UNFINISHED_RESPONSE_STATUSES:
            return []
        parser = self._parser_class()
        parser.parse_body(body)
        self.is_complete = parser.response.has_final_usage
        self.is_known_job = body.get("background") is True
        return [JobResult("", parser)] if self.is_complete else []


class GeminiInteractionReader(OpenAIResponseReader):
    """Reads a stored interaction, which does not say whether it ran in the background."""

    _parser_class = gemini_interactions.InteractionParser
    _event_field = "interaction"
