"""The integration of CrewAI. Its event handlers run on other threads and cannot stop a call, so this wraps methods."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from runtab.errors import BudgetExceeded, find_budget_exceeded
from runtab.integrations.base import Integration
from runtab.integrations.frameworks.agent_steps import call_as_agent, get_argument, is_instance_by_name
from runtab.integrations.patching import Args, Kwargs, Method, wrap_on_import
from runtab.tools.observation import ToolObservation, replay_or_run_tool, replay_or_run_tool_async
from runtab.tools.result import TOOL_FAILED, parse_json_text

_DEFAULT_CREW_NAME = "crew"

_is_in_agent: ContextVar[bool] = ContextVar("runtab_crewai_agent", default=False)


class _ToolRejection(BaseException):
    """Carries BudgetExceeded from a tool to its agent's method, past the handlers that would send it to the model."""

    def __init__(self, budget_error: BudgetExceeded) -> None:
        self.budget_error = budget_error


class CrewAIIntegration(Integration):
    name = "crewai"

    def install(self) -> None:
        for method_name in ("kickoff", "akickoff"):
            wrap_on_import("crewai.crew", f"Crew.{method_name}", self._run_crew)
        for method_name in ("execute_task", "aexecute_task", "kickoff", "kickoff_async"):
            wrap_on_import("crewai.agent.core", f"Agent.{method_name}", self._run_agent)
        for path in ("BaseTool.run", "BaseTool.arun", "Tool.run", "Tool.arun"):
            wrap_on_import("crewai.tools.base_tool", path, self._run_tool)
        for method_name in ("invoke", "ainvoke"):
            wrap_on_import("crewai.tools.structured_tool", f"CrewStructuredTool.{method_name}", self._run_tool)

    def _run_crew(self, method: Method, crew: Any, args: Args, kwargs: Kwargs) -> Any:
        if not self.is_enabled or getattr(crew, "stream", False):  # a streaming crew calls it again, with `stream` off
            return method(*args, **kwargs)
        name = None if crew.name == _DEFAULT_CREW_NAME else crew.name
        return call_as_agent(name, get_argument(args, kwargs, 0, "inputs"), method, args, kwargs)

    def _run_agent(self, method: Method, agent: Any, args: Args, kwargs: Kwargs) -> Any:
        if not self.is_enabled:
            return method(*args, **kwargs)

        def run_agent() -> Any:
            with _raising_tool_rejection():
                return method(*args, **kwargs)

        async def run_agent_async() -> Any:
            with _raising_tool_rejection():
                return await method(*args, **kwargs)

        task = get_argument(args, kwargs, 0, "task") or kwargs.get("messages")
        function = run_agent_async if inspect.iscoroutinefunction(method) else run_agent
        task_input = getattr(task, "description", task)
        role = getattr(agent, "_original_role", None) or agent.role  # without the inputs, which vary by run
        return call_as_agent(role, task_input, function, (), {}, is_sub_agent=agent.crew is not None)

    def _run_tool(self, method: Method, tool: Any, args: Args, kwargs: Kwargs) -> Any:
        if not self.is_enabled:
            return method(*args, **kwargs)
        arguments = get_argument(args, kwargs, 0, "input") if method.__name__.endswith("invoke") else kwargs or args

        async def run_tool_async() -> Any:
            with self._observing_tool(tool, arguments) as observation:
                observation.result = await method(*args, **kwargs)
            return observation.result

        def run_tool() -> Any:
            with self._observing_tool(tool, arguments) as observation:
                observation.result = method(*args, **kwargs)
            return observation.result

        if inspect.iscoroutinefunction(method):
            return replay_or_run_tool_async(tool.name, arguments, run_tool_async)
        return replay_or_run_tool(tool.name, arguments, run_tool)

    @contextmanager
    def _observing_tool(self, tool: Any, arguments: Any) -> Iterator[ToolObservation]:
        """Record a call under the name that the model knows the tool by."""
        name = sys.modules["crewai.utilities.string_utils"].sanitize_tool_name(tool.name)
        arguments = parse_json_text(arguments) if isinstance(arguments, str) else arguments or {}
        try:
            with ToolObservation(self.name, name, arguments) as observation:
                yield observation
                if is_instance_by_name(observation.result, "ToolFailure"):
                    observation.fail(TOOL_FAILED, observation.result.message)
        except Exception as error:
            if _is_in_agent.get() and (budget_error := find_budget_exceeded(error)):
                raise _ToolRejection(budget_error) from budget_error
            raise


@contextmanager
def _raising_tool_rejection() -> Iterator[None]:
    try:
        with _is_in_agent.set(True):
            yield
    except _ToolRejection as rejection:
        raise rejection.budget_error from None
