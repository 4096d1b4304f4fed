"""`Toolbox` and `collect_tools`: declare a set of tools to a model, and dispatch the calls that it requests."""

import inspect
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from runtab.tools import formats
from runtab.tools.decorator import RECORDER_ATTRIBUTE, find_recorder, validate_timeout
from runtab.tools.definition import Tool
from runtab.tools.formats import react_text
from runtab.tools.formats.base import ParamList, ToolRequest
from runtab.tools.result import Outcome

type ProviderName = Literal["openai", "openai-responses", "anthropic", "gemini"]

RECOMMENDED_MAX_TOOLS = 20
DEFAULT_MAX_PARALLEL = 8

_VALID_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # accepted by every provider


def collect_tools(*sources: Any, timeout_s: float | None = None, max_parallel: int = DEFAULT_MAX_PARALLEL) -> Toolbox:
    """Build a toolbox from functions, `Tool`s, toolboxes, lists of these, and objects or modules with `@tool` members.

    `timeout_s` applies to the tools that have no timeout of their own. At most `max_parallel` calls run concurrently.
    """
    toolbox = Toolbox(_iter_tools(sources), timeout_s=timeout_s, max_parallel=max_parallel)
    if len(toolbox) > RECOMMENDED_MAX_TOOLS:
        warnings.warn(
            f"The toolbox has {len(toolbox)} tools. Above {RECOMMENDED_MAX_TOOLS}, models select tools less "
            "accurately, and every definition is billed on every call. Consider splitting them among sub-agents.",
            stacklevel=2,
        )
    return toolbox


class Toolbox:
    """A collection of tools with unique names. Iteration yields the tools; `in` and indexing take a name."""

    def __init__(
        self, tools: Iterable[Tool], *, timeout_s: float | None = None, max_parallel: int = DEFAULT_MAX_PARALLEL
    ) -> None:
        if not isinstance(max_parallel, int) or max_parallel < 1:
            raise ValueError(f"max_parallel must be an integer of at least 1, not {max_parallel!r}.")
        validate_timeout(timeout_s)
        self._timeout_s = timeout_s
        self._max_parallel = max_parallel
        self._tools: dict[str, Tool] = {}
        for tool in tools:
            if not _VALID_TOOL_NAME.fullmatch(tool.name):
                raise ValueError(
                    f"{tool.name!r} cannot be a tool's name. Use up to 64 ASCII letters, digits, _ and -, "
                    "starting with a letter or _."
                )
            if tool.name in self._tools:
                raise ValueError(f"Two tools are named {tool.name!r}. Rename one with @tool(name=...).")
            self._tools[tool.name] = tool

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools.values())

    def __len__(self) -> int:
        return len(self._tools)

    def __contains__(self, name: object) -> bool:
        return name in self._tools

    def __getitem__(self, name: str) -> Tool:
        return self._tools[name]

    def __repr__(self) -> str:
        return f"<Toolbox: {', '.join(self._tools)}>"

    def schemas(self, provider: ProviderName, *, strict: bool = False) -> ParamList:
        """Return the `tools` argument of a model call, in the format of `provider`."""
        return formats.get_format(provider).build_schemas(list(self), strict)

    def dispatch(self, reply: Any) -> ParamList:
        """Run the tool calls in `reply`. Return the messages to append to the conversation: none if it has no call."""
        tool_format, requests = formats.parse_reply(reply)
        return tool_format.build_result_messages(requests, self._execute_requests(requests)) if requests else []

    async def dispatch_async(self, reply: Any) -> ParamList:
        """Like `dispatch`, but async tools run on the caller's event loop and other tools on threads."""
        tool_format, requests = formats.parse_reply(reply)
        if not requests:
            return []
        return tool_format.build_result_messages(requests, await self._execute_requests_async(requests))

    def call(self, name: str, arguments: Any = None, call_id: str = "") -> Outcome:
        """Dispatch one call, independently of any provider's format. `arguments` is a dict or its JSON."""
        [outcome] = self._execute_requests([ToolRequest(name, arguments, call_id)])
        return outcome

    async def call_async(self, name: str, arguments: Any = None, call_id: str = "") -> Outcome:
        """The async version of `call`."""
        [outcome] = await self._execute_requests_async([ToolRequest(name, arguments, call_id)])
        return outcome

    def text_prompt(self) -> str:
        """Return instructions that list the tools and describe the ReAct text format."""
        return react_text.build_prompt(self)

    def dispatch_text(self, reply: str) -> react_text.Turn:
        """Parse a reply in the ReAct text format, and run its action if it has one."""
        parsed_reply = react_text.parse_reply(reply)
        return react_text.build_turn(parsed_reply, self._execute_requests(self._build_text_requests(parsed_reply)))

    async def dispatch_text_async(self, reply: str) -> react_text.Turn:
        """The async version of `dispatch_text`."""
        parsed_reply = react_text.parse_reply(reply)
        outcomes = await self._execute_requests_async(self._build_text_requests(parsed_reply))
        return react_text.build_turn(parsed_reply, outcomes)

    def _build_text_requests(self, reply: react_text.ParsedReply) -> list[ToolRequest]:
        if reply.action is None:
            return []
        schema = self[reply.action].parameters if reply.action in self else {}
        return [ToolRequest(reply.action, react_text.parse_action_input(reply.action_input, schema))]

    # The executor imports asyncio and pydantic-core, which a process that only declares its tools does not need.

    def _execute_requests(self, requests: Sequence[ToolRequest]) -> list[Outcome]:
        from runtab.tools import executor, invocation

        invocations = invocation.build_invocations(requests, self._tools, self._timeout_s)
        return executor.run_invocations(invocations, self._max_parallel)

    async def _execute_requests_async(self, requests: Sequence[ToolRequest]) -> list[Outcome]:
        from runtab.tools import executor, invocation

        invocations = invocation.build_invocations(requests, self._tools, self._timeout_s)
        return await executor.run_invocations_async(invocations, self._max_parallel)


def _iter_tools(source: Any) -> Iterator[Tool]:
    """Yield the tools in one argument of `collect_tools`, recursively."""
    if isinstance(source, Tool):
        yield source
    elif isinstance(source, Toolbox | list | tuple | Iterator):
        for item in source:
            yield from _iter_tools(item)
    elif not find_recorder(source) and (members := _find_tool_members(source)):
        yield from _iter_tools(members)
    elif callable(source) and not inspect.isclass(source):
        yield Tool.from_function(source)
    else:
        raise TypeError(f"Expected a function, a Tool, or an object with @tool methods, but got {source!r:.80}.")


def _find_tool_members(container: Any) -> list[Any]:
    """Return the members of an object or a module that are tools. The lookup is static, so no property runs."""
    if inspect.isroutine(container):
        return []
    return [
        getattr(container, name)
        for name in dir(container)
        if not name.startswith("__") and _is_tool(inspect.getattr_static(container, name, None))
    ]


def _is_tool(member: Any) -> bool:
    function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    return isinstance(function, Tool) or inspect.getattr_static(function, RECORDER_ATTRIBUTE, None) is not None
