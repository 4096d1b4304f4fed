"""The capability that records Pydantic AI's runs and tools. It is imported only after the host has imported that."""

from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import SkipToolExecution, ToolFailedError, ToolRetryError

from runtab.errors import find_budget_exceeded
from runtab.integrations.frameworks.agent_steps import call_as_agent
from runtab.internal_errors import suppress_internal_errors
from runtab.tools.observation import ToolObservation, replay_or_run_tool_async
from runtab.tools.result import INVALID_ARGUMENTS, parse_json_text

_REPORTER = "pydantic_ai"


class RecordingCapability(AbstractCapability[Any]):
    async def wrap_run(self, ctx: Any, *, handler: Any) -> Any:
        result = None

        async def run_agent() -> Any:
            nonlocal result
            result = await handler()
            return result.output

        name = None
        with suppress_internal_errors:
            name = ctx.agent.name
        await call_as_agent(name, ctx.prompt, run_agent, (), {})
        return result

    async def wrap_tool_validate(self, ctx: Any, *, call: Any, tool_def: Any, args: Any, handler: Any) -> Any:
        try:
            return await handler(args)
        except (ValidationError, ModelRetry) as error:
            async with _observe_call(call) as observation:
                observation.fail(INVALID_ARGUMENTS, error)
            raise

    async def wrap_tool_execute(self, ctx: Any, *, call: Any, tool_def: Any, args: Any, handler: Any) -> Any:
        return await replay_or_run_tool_async(call.tool_name, call.args, partial(self._run_tool, call, args, handler))

    async def _run_tool(self, call: Any, args: Any, handler: Any) -> Any:
        async with _observe_call(call) as observation:
            try:
                observation.result = await handler(args)
            except ApprovalRequired, CallDeferred, SkipToolExecution:
                observation.end_paused()
                raise
            except (ToolRetryError, ToolFailedError) as error:  # each wraps the exception that the tool raised
                observation.end(error.__cause__ or error)
                if budget_error := find_budget_exceeded(error):
                    raise budget_error from None
                raise
        return observation.result


def _observe_call(call: Any) -> ToolObservation:
    arguments = parse_json_text(call.args) if isinstance(call.args, str) else call.args
    return ToolObservation(_REPORTER, call.tool_name, arguments or {}, call.tool_call_id)
