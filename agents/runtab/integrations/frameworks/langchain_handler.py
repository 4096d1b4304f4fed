"""The callback handler that records LangChain's tools. It is imported only after the host has imported LangChain."""

from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler

from runtab.integrations.base import Integration
from runtab.integrations.frameworks.agent_steps import is_instance_by_name
from runtab.internal_errors import suppress_internal_errors
from runtab.tools.observation import ToolObservation
from runtab.tools.result import TOOL_FAILED, parse_json_text


class ToolCallbackHandler(BaseCallbackHandler):
    run_inline = True  # in the tool's own context, so that the step becomes current
    raise_error = True  # BudgetExceeded from `on_tool_start` prevents the call
    ignore_chain = ignore_chat_model = ignore_llm = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, integration: Integration) -> None:
        self._integration = integration
        self._observations: dict[UUID, ToolObservation] = {}

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **kwargs: Any) -> None:
        if not self._integration.is_enabled:
            return
        with suppress_internal_errors:
            arguments = input_str if kwargs.get("inputs") is None else kwargs["inputs"]
            call_id = kwargs.get("tool_call_id")
            observation = ToolObservation(self._integration.name, serialized["name"], arguments, call_id)
            observation.begin()
            self._observations[run_id] = observation

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if observation := self._observations.pop(run_id, None):
            observation.result = output
            if is_instance_by_name(output, "ToolMessage"):  # its ids differ between otherwise equal calls
                content = output.content
                observation.result = parse_json_text(content) if isinstance(content, str) else content
                if output.status == "error":
                    observation.fail(TOOL_FAILED, content)
            observation.end()

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if observation := self._observations.pop(run_id, None):
            if is_instance_by_name(error, "GraphInterrupt"):
                observation.end_paused()
            else:
                observation.end(None if is_instance_by_name(error, "GraphBubbleUp") else error)
