"""Tools: one definition provides the schema that a model receives and the steps that the tracker records."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from runtab.tools.decorator import tool
from runtab.tools.execution_context import ExecutionContext
from runtab.tools.result import failed

if TYPE_CHECKING:
    from runtab.tools.agent import Agent
    from runtab.tools.definition import Tool
    from runtab.tools.toolbox import Toolbox, collect_tools

__all__ = ["Agent", "ExecutionContext", "Tool", "Toolbox", "collect_tools", "failed", "tool"]

# The module of each name that is imported on first use. A process that only records tool calls needs none of them.
_LAZY_EXPORTS = {"Agent": "agent", "Tool": "definition", "Toolbox": "toolbox", "collect_tools": "toolbox"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY_EXPORTS[name]}"), name)
