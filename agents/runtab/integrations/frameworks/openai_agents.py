"""The integration of the OpenAI Agents SDK.

Its hooks run in tasks of their own and never receive a tool's exception, and users turn its tracing off. So neither
can make a step current or report a failure, and this wraps the runner's functions.
"""

import sys
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from runtab.errors import find_budget_exceeded
from runtab.integrations.base import Integration
from runtab.integrations.frameworks.agent_steps import (
    begin_agent_step,
    call_as_agent,
    get_argument,
    raise_wrapped_rejection,
)
from runtab.integrations.patching import Args, Kwargs, Method, patch_on_import, wrap_on_import
from runtab.internal_errors import suppress_internal_errors
from runtab.tools.observation import ToolObservation, replay_or_run_tool_async
from runtab.tools.result import TOOL_TIMEOUT, parse_json_text
from runtab.tracing.step import Step, current_step


class _Handoffs:
    """The agent that has control of one invocation. Each agent that receives a handoff gets a sub-agent step."""

    def __init__(self, starting_agent: object) -> None:
        self._starting_agent = starting_agent
        self._active_agent = starting_agent
        self._step: Step | None = None

    def activate_agent(self, agent: Any) -> Step | None:
        """Return the step for a turn of `agent`, or None if that is the invocation's own step."""
        if agent is not self._active_agent:
            self.end_step(None)
            self._active_agent = agent
            self._step = None if agent is self._starting_agent else begin_agent_step(agent.name, is_sub_agent=True)
        return self._step

    def end_step(self, error: BaseException | None) -> None:
        if self._step:
            self._step.end(error)


_current_handoffs: ContextVar[_Handoffs | None] = ContextVar("runtab_handoffs", default=None)
_current_observation: ContextVar[ToolObservation | None] = ContextVar("runtab_observation", default=None)


class OpenAIAgentsIntegration(Integration):
    name = "openai_agents"

    def install(self) -> None:
        patch_on_import("agents.run", self._wrap_runner)

    def _wrap_runner(self, module: ModuleType) -> None:
        if "agents.run_internal" not in sys.modules:  # the host has a package of its own named `agents`
            return
        wrap_on_import("agents.run", "AgentRunner.run", self._run_agent)
        wrap_on_import("agents.run", "start_streaming", self._run_agent)
        wrap_on_import("agents.run", "run_single_turn", self._run_turn)
        wrap_on_import("agents.run_internal.run_loop", "run_single_turn_streamed", self._run_turn)
        wrap_on_import("agents.run_internal.tool_execution", "_invoke_function_tool_with_metadata", self._invoke_tool)
        wrap_on_import("agents.tool", "maybe_invoke_function_tool_failure_error_function", self._handle_tool_error)

    async def _run_agent(self, method: Method, runner: object, args: Args, kwargs: Kwargs) -> Any:
        if not self.is_enabled:
            return await method(*args, **kwargs)
        agent = get_argument(args, kwargs, 0, "starting_agent")
        agent_input = get_argument(args, kwargs, 1, "input") or kwargs.get("starting_input")
        handoffs = _Handoffs(agent)

        async def run_agent() -> Any:
            try:
                with _current_handoffs.set(handoffs):
                    result = await method(*args, **kwargs)
            except BaseException as error:
                handoffs.end_step(error)
                raise_wrapped_rejection(error)
                raise
            handoffs.end_step(None)
            return result

        recorded_input = agent_input if isinstance(agent_input, str | list) else None  # not a RunState
        return await call_as_agent(getattr(agent, "name", None), recorded_input, run_agent, (), {})

    async def _run_turn(self, method: Method, instance: None, args: Args, kwargs: Kwargs) -> Any:
        step = None
        if handoffs := _current_handoffs.get():
            with suppress_internal_errors:
                step = handoffs.activate_agent(get_argument(args, kwargs, 1, "bindings").public_agent)
        with current_step.set(step or current_step.get()):
            return await method(*args, **kwargs)

    async def _invoke_tool(self, method: Method, instance: None, args: Args, kwargs: Kwargs) -> Any:
        run_tool = partial(self._run_tool, method, args, kwargs)
        if not (self.is_enabled and "function_tool" in kwargs):
            return await run_tool()
        return await replay_or_run_tool_async(kwargs["function_tool"].name, kwargs.get("arguments"), run_tool)

    async def _run_tool(self, method: Method, args: Args, kwargs: Kwargs) -> Any:
        observation = None
        if self.is_enabled:
            with suppress_internal_errors:
                tool = kwargs["function_tool"]
                arguments = parse_json_text(kwargs["arguments"] or "{}")
                observation = ToolObservation(self.name, tool.name, arguments, kwargs["context"].tool_call_id)
        if observation is None:
            return await method(*args, **kwargs)
        async with observation:
            with _current_observation.set(observation):
                result = await method(*args, **kwargs)
            with suppress_internal_errors:
                observation.result = result.output
                if result.timed_out:
                    observation.step.fail(TOOL_TIMEOUT, f"{tool.name} did not finish in {tool.timeout_seconds:g} s.")
        return result

    def _handle_tool_error(self, method: Method, instance: None, args: Args, kwargs: Kwargs) -> Any:
        """Record an exception that becomes a message for the model. Raise BudgetExceeded, which must not."""
        observation = _current_observation.get()
        if observation and (error := kwargs.get("error")) is not None:
            if budget_error := find_budget_exceeded(error):
                raise budget_error
            observation.fail(type(error).__name__, error)
        return method(*args, **kwargs)
