"""The integrations of LangChain's tools and LangGraph's graphs."""

from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from runtab.errors import find_budget_exceeded
from runtab.integrations.base import Integration
from runtab.integrations.frameworks.agent_steps import call_as_agent, get_argument, is_instance_by_name
from runtab.integrations.patching import Args, Kwargs, Method, patch_on_import, wrap_on_import
from runtab.internal_errors import suppress_internal_errors
from runtab.tools.observation import replay_or_run_tool, replay_or_run_tool_async
from runtab.tools.result import TOOL_FAILED
from runtab.tools.tool_step import ToolStep
from runtab.tracing.step import current_step, has_checkpoint

_DEFAULT_GRAPH_NAME = "LangGraph"


class LangChainIntegration(Integration):
    """Adds a callback handler to every callback manager. Replay wraps the tool, to replace its result."""

    name = "langchain"

    def install(self) -> None:
        patch_on_import("langchain_core.tracers.context", self._register_handler)
        wrap_on_import("langchain_core.tools.base", "BaseTool.run", self._run_tool)
        wrap_on_import("langchain_core.tools.base", "BaseTool.arun", self._run_tool_async)
        for function_name in ("_handle_tool_error", "_handle_validation_error"):
            wrap_on_import("langchain_core.tools.base", function_name, self._record_handled_error)

    def _run_tool(self, method: Method, tool: Any, args: Args, kwargs: Kwargs) -> Any:
        if not (self.is_enabled and has_checkpoint()):
            return method(*args, **kwargs)
        output = replay_or_run_tool(tool.name, _identify_input(tool, args, kwargs), partial(method, *args, **kwargs))
        return _set_call_id(output, kwargs)

    async def _run_tool_async(self, method: Method, tool: Any, args: Args, kwargs: Kwargs) -> Any:
        if not (self.is_enabled and has_checkpoint()):
            return await method(*args, **kwargs)
        tool_input = _identify_input(tool, args, kwargs)
        return _set_call_id(
            await replay_or_run_tool_async(tool.name, tool_input, partial(method, *args, **kwargs)), kwargs
        )

    def _record_handled_error(self, method: Method, instance: None, args: Args, kwargs: Kwargs) -> Any:
        """Fail the tool's step. For a call with no id, the callback receives the error's text as a normal result."""
        content = method(*args, **kwargs)
        if self.is_enabled and isinstance(step := current_step.get(), ToolStep) and step.status == "running":
            step.fail(TOOL_FAILED, content)
        return content

    def _register_handler(self, module: ModuleType) -> None:
        from runtab.integrations.frameworks.langchain_handler import ToolCallbackHandler

        handler = ToolCallbackHandler(self)
        module.register_configure_hook(ContextVar("runtab_handler", default=handler), inheritable=False)


class LangGraphIntegration(Integration):
    """Wraps a graph's public methods. With a callback, a streaming graph's step would be current in its consumer."""

    name = "langgraph"

    def install(self) -> None:
        for method_name in ("invoke", "ainvoke", "stream", "astream"):
            wrap_on_import("langgraph.pregel", f"Pregel.{method_name}", self._invoke_graph)
        wrap_on_import("langgraph.prebuilt.tool_node", "_handle_tool_error", self._handle_tool_error)

    def _invoke_graph(self, method: Method, graph: Any, args: Args, kwargs: Kwargs) -> Any:
        if not self.is_enabled:
            return method(*args, **kwargs)
        name = None
        with suppress_internal_errors:
            name = None if graph.name == _DEFAULT_GRAPH_NAME else graph.name
            for config in (get_argument(args, kwargs, 1, "config"), graph.config):
                name = name or (config or {}).get("run_name")
        return call_as_agent(name, get_argument(args, kwargs, 0, "input"), method, args, kwargs)

    def _handle_tool_error(self, method: Method, instance: None, args: Args, kwargs: Kwargs) -> Any:
        """Keep `handle_tool_errors` from converting BudgetExceeded to a message for the model."""
        if self.is_enabled and (budget_error := find_budget_exceeded(get_argument(args, kwargs, 0, "e"))):
            raise budget_error
        return method(*args, **kwargs)


def _identify_input(tool: Any, args: Args, kwargs: Kwargs) -> tuple[Any, bool]:
    """Return a call's input without the graph's state, and whether it has an id, which makes its result a message."""
    tool_input = get_argument(args, kwargs, 0, "tool_input")
    with suppress_internal_errors:
        tool_input = tool._filter_injected_args(tool_input) if isinstance(tool_input, dict) else tool_input
    return tool_input, bool(kwargs.get("tool_call_id"))


def _set_call_id(output: Any, kwargs: Kwargs) -> Any:
    """Give a replayed message this attempt's call id. LangChain generates one if the provider sends none."""
    if is_instance_by_name(output, "ToolMessage") and kwargs.get("tool_call_id"):
        output.tool_call_id = kwargs["tool_call_id"]
    return output
