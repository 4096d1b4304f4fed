"""Records what an agent does and costs, and stops it before it overspends."""

from importlib import import_module

TYPE_CHECKING = False  # importing `typing` for this constant would double the import time

if TYPE_CHECKING:
    from runtab.client import flush, init
    from runtab.errors import BudgetExceeded, CheckpointError
    from runtab.tools import Agent, ExecutionContext, Tool, Toolbox, collect_tools, failed, tool
    from runtab.tracing.model_call import ModelCall, model_call
    from runtab.tracing.run import Run, agent, current_run, run

__all__ = [
    "Agent",
    "BudgetExceeded",
    "CheckpointError",
    "ExecutionContext",
    "ModelCall",
    "Run",
    "Tool",
    "Toolbox",
    "agent",
    "collect_tools",
    "current_run",
    "failed",
    "flush",
    "init",
    "model_call",
    "run",
    "tool",
]

# Each module is imported on the first access to one of its names.
_NAMES_BY_MODULE = {
    "runtab.client": ("flush", "init"),
    "runtab.errors": ("BudgetExceeded", "CheckpointError"),
    "runtab.tools": ("Agent", "ExecutionContext", "Tool", "Toolbox", "collect_tools", "failed", "tool"),
    "runtab.tracing.model_call": ("ModelCall", "model_call"),
    "runtab.tracing.run": ("Run", "agent", "current_run", "run"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module_name, names in _NAMES_BY_MODULE.items():
            if name in names:
                value = getattr(import_module(module_name), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module 'runtab' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
