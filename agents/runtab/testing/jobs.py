"""The fake provider's files, batches and background responses. A job is run and billed when it is created."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from http import HTTPStatus
from secrets import token_hex
from types import ModuleType

from runtab.testing.formats import anthropic, gemini, openai_chat, openai_embeddings, openai_responses
from runtab.testing.script import JsonObject, RawBody, Request, ScriptedExchange

type Body = JsonObject | RawBody

_OPENAI_BATCH_FORMATS = (openai_chat, openai_responses, openai_embeddings)
_GEMINI_BATCH_PATTERN = re.compile(r"(?P<model_path>/models/[^/]+):batchGenerateContent$")
_RESOURCE_PATTERN = re.compile(r"/((files|batches|responses)/[^/:]+(/content|/results|:download)?)$")


class JobStore:
    """Creates jobs, and keeps what their GET requests return."""

    def __init__(self, run_script: Callable[[Request], ScriptedExchange]) -> None:
        self._run_script = run_script
        self._resources: dict[str, Body] = {}  # by the end of the path

    def get_resource(self, path: str) -> Body | None:
        match = _RESOURCE_PATTERN.search(path)
        return self._resources.get(match[1]) if match else None

    def create_resource(self, path: str, body: JsonObject, origin: str) -> JsonObject | None:
        """Return the response to a POST that creates a file or a job at the server `origin`, and None to any other."""
        if path.endswith("/files"):
            return {"id": self._store_openai_file(RawBody("application/octet-stream", body["file"])), "object": "file"}
        if path.endswith("/messages/batches"):
            return self._create_anthropic_batch(body, f"{origin}{path}")
        if path.endswith("/batches"):
            return self._create_openai_batch(body)
        if match := _GEMINI_BATCH_PATTERN.search(path):
            return self._create_gemini_batch(body, match["model_path"])
        return None

    def store_background_response(self, exchange: ScriptedExchange) -> JsonObject:
        """Keep the finished response of `exchange`, and return its queued form."""
        response = openai_responses.build_response(exchange) | {"background": True}
        self._resources[f"responses/{response['id']}"] = response
        return response | {"status": "queued", "output": [], "usage": None, "tool_usage": None}

    def _create_openai_batch(self, body: JsonObject) -> JsonObject:
        input_file = self._resources[f"files/{body['input_file_id']}/content"]
        assert isinstance(input_file, RawBody)
        results = []
        for line in map(json.loads, input_file.content.splitlines()):
            [wire_format] = [module for module in _OPENAI_BATCH_FORMATS if module.PATH_PATTERN.search(line["url"])]
            if response_body := self._run_batched_call(wire_format, line["url"], line["body"]):
                response = {"status_code": 200, "body": response_body}
                results.append(
                    {"id": f"batch_req_{token_hex(8)}", "custom_id": line["custom_id"], "response": response}
                )
        batch = {**body, "id": f"batch_{token_hex(12)}", "object": "batch", "status": "validating"}
        output_file_id = self._store_openai_file(_encode_json_lines(results)) if results else None
        self._resources[f"batches/{batch['id']}"] = batch | {"status": "completed", "output_file_id": output_file_id}
        return batch

    def _create_anthropic_batch(self, body: JsonObject, url: str) -> JsonObject:
        results = []
        for request in body["requests"]:
            message = self._run_batched_call(anthropic, "/v1/messages", request["params"])
            if message and message["usage"]:
                message["usage"]["service_tier"] = "batch"
            result = {"type": "succeeded", "message": message} if message else {"type": "errored"}
            results.append({"custom_id": request["custom_id"], "result": result})
        batch_id = f"msgbatch_{token_hex(12)}"
        batch = {"id": batch_id, "type": "message_batch", "processing_status": "in_progress"}
        final_fields = {"processing_status": "ended", "results_url": f"{url}/{batch_id}/results"}
        self._resources[f"batches/{batch_id}"] = batch | final_fields
        self._resources[f"batches/{batch_id}/results"] = _encode_json_lines(results)
        return batch

    def _create_gemini_batch(self, body: JsonObject, model_path: str) -> JsonObject:
        results = []
        for item in body["batch"]["inputConfig"]["requests"]["requests"]:
            response = self._run_batched_call(gemini, f"{model_path}:generateContent", item["request"])
            results.append({"response": response} if response else {"error": {"code": 13}})
        name = f"batches/{token_hex(12)}"
        metadata = {"model": model_path.lstrip("/"), "state": "BATCH_STATE_PENDING"}
        final_fields = {"state": "BATCH_STATE_SUCCEEDED", "output": {"inlinedResponses": {"inlinedResponses": results}}}
        self._resources[name] = {"name": name, "done": True, "metadata": metadata | final_fields}
        return {"name": name, "metadata": metadata}

    def _run_batched_call(self, wire_format: ModuleType, path: str, body: JsonObject) -> JsonObject | None:
        """Return the response to one call of a batch, or None if the script fails it."""
        exchange = self._run_script(replace(wire_format.parse_request(path, body), is_batch=True))
        return wire_format.build_response(exchange) if exchange.reply.status == HTTPStatus.OK else None

    def _store_openai_file(self, content: RawBody) -> str:
        file_id = f"file-{token_hex(12)}"
        self._resources[f"files/{file_id}/content"] = content
        return file_id


def _encode_json_lines(documents: list[JsonObject]) -> RawBody:
    return RawBody("application/octet-stream", "".join(f"{json.dumps(document)}\n" for document in documents).encode())
