"""Records the invocation of a framework's graph or agent as a run, or as a part of the enclosing run."""

from typing import Any

from runtab.client import get_client
from runtab.core.names import normalize_name
from runtab.errors import find_budget_exceeded
from runtab.integrations.patching import Args, Kwargs, Method
from runtab.step_data import Scope
from runtab.tracing import wrappers
from runtab.tracing.run import RunFactory
from runtab.tracing.step import Step, get_parent_step, serialize_content

# The result objects of OpenAI Agents and CrewAI also hold the agents and their clients, which are not recorded.
_OUTPUT_ATTRIBUTES = {"RunResult": "final_output", "CrewOutput": "raw", "LiteAgentOutput": "raw"}


def resolve_agent_name(name: object) -> str | None:
    """Return the name of the step for an invocation, or None if the current step already stands for it.

    An unnamed invocation has a step only outside any run, where it takes the process's default agent.
    """
    agent_name = normalize_name(name.strip()) if isinstance(name, str) else ""
    parent = get_parent_step()
    if parent is None:
        return agent_name or get_client().config.default_agent
    is_current_agent = agent_name == (parent.name if parent.kind == "agent" else parent.scope.agent)
    return None if is_current_agent or not agent_name else agent_name


def begin_agent_step(name: str, agent_input: Any = None, *, is_sub_agent: bool = False) -> Step:
    """Begin the step of an invocation.

    Directly inside `runtab.run`, spend stays with the agent that the user named, unless `is_sub_agent`. The
    scope for `name` then encloses that agent's, so that the budgets of both names apply.
    """
    step = RunFactory(name, {}).begin_step(
        b"" if agent_input is None else serialize_content(_drop_history(agent_input))
    )
    parent = step.parent
    if parent and parent.kind == "agent" and not (is_sub_agent or parent.scope.is_from_framework):
        step.scope = Scope(parent.scope.agent, step.scope.trace_id, step.scope)
    step.scope.is_from_framework = True
    return step


def call_as_agent(
    name: object, agent_input: Any, method: Method, args: Args, kwargs: Kwargs, *, is_sub_agent: bool = False
) -> Any:
    """Call `method`, which may be async or a generator function, inside the step of the agent `name`."""
    agent_name = resolve_agent_name(name)
    if agent_name is None:
        return method(*args, **kwargs)

    def begin_step(args: Args, kwargs: Kwargs) -> Step:
        return begin_agent_step(agent_name, agent_input, is_sub_agent=is_sub_agent)

    return wrappers.wrap_in_step(method, begin_step, _end_agent_step, record_items=False)(*args, **kwargs)


def raise_wrapped_rejection(error: BaseException) -> None:
    """Raise the BudgetExceeded that a framework has wrapped in `error`, if there is one."""
    budget_error = find_budget_exceeded(error)
    if budget_error is not None and budget_error is not error:
        raise budget_error from None


def get_argument(args: Args, kwargs: Kwargs, index: int, name: str) -> Any:
    """Return the argument that was passed at position `index` or as the keyword `name`, or None."""
    return args[index] if len(args) > index else kwargs.get(name)


def is_instance_by_name(value: object, class_name: str) -> bool:
    """Like `isinstance`, for a class of a library that may not be installed."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


def _end_agent_step(step: Step, result: Any, error: BaseException | None) -> None:
    if is_instance_by_name(error, "GraphBubbleUp"):  # LangGraph pauses or leaves a subgraph with these
        error = None
    if isinstance(result, wrappers.YieldedItems):
        result = None
    for class_name, attribute in _OUTPUT_ATTRIBUTES.items():
        if is_instance_by_name(result, class_name):
            result = getattr(result, attribute, None)
    wrappers.end_with_result(step, _drop_history(result), error)


def _drop_history(value: Any) -> Any:
    """Keep only the last message of a graph's state. The model calls record the others, which are slow to serialize."""
    if isinstance(value, dict) and isinstance(messages := value.get("messages"), list):
        return {**value, "messages": messages[-1:]}
    return value
