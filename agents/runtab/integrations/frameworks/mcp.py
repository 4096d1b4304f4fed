"""The integration of the MCP client, which has no callback for a tool call."""

from contextvars import ContextVar
from typing import Any

from runtab.integrations.base import Integration
from runtab.integrations.frameworks.agent_steps import get_argument, is_instance_by_name
from runtab.integrations.patching import Args, Kwargs, Method, wrap_on_import
from runtab.tools.observation import ToolObservation, replay_or_run_tool_async
from runtab.tools.tool_step import MCP_REPORTER

# `Client.call_tool` calls its session once, or again for each input that the server asks for.
_calling_session: ContextVar[object] = ContextVar("runtab_mcp_session", default=None)


class McpIntegration(Integration):
    name = MCP_REPORTER

    def install(self) -> None:
        wrap_on_import("mcp.client.session", "ClientSession.call_tool", self._call_tool)
        wrap_on_import("mcp.client.client", "Client.call_tool", self._call_tool)

    async def _call_tool(self, method: Method, client: Any, args: Args, kwargs: Kwargs) -> Any:
        if not self.is_enabled or client is _calling_session.get():
            return await method(*args, **kwargs)
        name = str(get_argument(args, kwargs, 0, "name"))
        arguments = get_argument(args, kwargs, 1, "arguments") or {}

        async def run_tool() -> Any:
            async with ToolObservation(self.name, name, arguments) as observation:
                with _calling_session.set(getattr(client, "session", None)):
                    observation.result = await method(*args, **kwargs)
                if is_instance_by_name(observation.result, "InputRequiredResult"):
                    observation.end_paused()
            return observation.result

        return await replay_or_run_tool_async(name, arguments, run_tool)
