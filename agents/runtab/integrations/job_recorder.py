"""Records the results of a batch or a background response, when they are fetched.

Every id is derived from the job's, so the tracker stores each result once, whichever processes fetch it. The tracker
moves the steps below the one that started the job, if it has that, and stops counting that step's estimate.
"""

from hashlib import sha256
from typing import TYPE_CHECKING

from runtab.client import get_client
from runtab.core.providers.job_results import JobResult, ResultsReader
from runtab.core.providers.json_utils import JsonObject
from runtab.core.providers.unreadable import UNREADABLE_USAGE
from runtab.step_data import Scope
from runtab.tracing.step import Step, create_default_scope, get_parent_step, serialize_content

if TYPE_CHECKING:
    from runtab.core.protocol import Call


class JobRecorder:
    """Call `record_document` with each JSON object of one response, and `finish` if all of it has been read.

    The results of a batch are children of a step that `finish` records. Until that exists they are not below the
    estimate, which therefore stays while any result is missing.
    """

    def __init__(self, reader: ResultsReader, provider: str, context: dict[str, str]) -> None:
        self._reader = reader
        self._provider = provider
        self._context = context
        self._calls: list[Call] = []
        self._has_all_usage = True
        trace_id = _derive_id("trace", reader.job_id)
        if parent := get_parent_step():
            self._scope = Scope(parent.scope.agent, trace_id, user=parent.scope.user, tags=parent.scope.tags)
        else:
            self._scope = create_default_scope(trace_id)

    def record_document(self, document: JsonObject) -> None:
        reader = self._reader
        pending_jobs = get_client().pending_jobs
        for result in reader.read_document(document):
            if reader.is_known_job or reader.job_id in pending_jobs:
                self._record_result(result)
                if reader.is_single_call:
                    pending_jobs.settle_job(reader.job_id, self._calls)

    def finish(self) -> None:
        reader = self._reader
        if reader.is_single_call or not (reader.is_complete and self._has_all_usage):
            return
        pending_jobs = get_client().pending_jobs
        step = self._create_step("other", "Batch results", "batch")
        if reader.results_file_id:
            step.name = "Batch ended"
            step.call = {"job_id": reader.results_file_id}
            pending_jobs.rename_job(reader.job_id, reader.results_file_id)
        else:
            if not self._calls:
                step.call = {"cost_usd": "0"}
            pending_jobs.settle_job(reader.job_id, self._calls)
        step.end()

    def _record_result(self, result: JobResult) -> None:
        response = result.parser.response
        model = response.model or self._reader.model or "unknown"
        step = self._create_step("model", model, f"result {result.key}")
        call: Call = {"model": model, "provider": self._provider, "usage": response.usage}
        if not response.has_final_usage:
            call["usage"] = UNREADABLE_USAGE
            self._has_all_usage = False
        if response.id:
            call["response_id"] = response.id
        if context := self._context | response.context:
            call["context"] = context
        if response.unreported:
            call["unreported"] = response.unreported
        if response.cost_usd:
            call["cost_usd"] = response.cost_usd
        step.call = call
        if not self._reader.is_single_call:
            step.fields["parent_id"] = self._derive_step_id("batch")
            step.fields["attributes"] = {"custom_id": result.key}
        step.output = serialize_content([message.to_dict() for message in result.parser.get_output_messages()])
        if response.error:
            step.fail(response.error.type, response.error.message)
        self._calls.append(call)
        step.end()
        for index, nested_call in enumerate(response.nested_calls):
            sibling = self._create_step("model", nested_call.model, f"nested call {index} of {result.key}")
            sibling.call = {"model": nested_call.model, "provider": self._provider, "usage": nested_call.usage}
            sibling.call["context"] = context
            sibling.fields["parent_id"] = step.id
            self._calls.append(sibling.call)
            sibling.end()

    def _create_step(self, kind: str, name: str, key: str) -> Step:
        step = Step(kind, name)
        step.id = self._derive_step_id(key)
        step.parent = None
        step.scope = self._scope
        step.fields = {"result_of": self._reader.job_id}
        return step

    def _derive_step_id(self, key: str) -> str:
        return _derive_id(key, self._reader.job_id)[:16]


def _derive_id(key: str, job_id: str) -> str:
    return sha256(ascii((key, job_id)).encode()).hexdigest()[:32]
