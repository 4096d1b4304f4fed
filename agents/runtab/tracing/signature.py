"""Inspects the parameters of a function that `@agent` or `@tool` decorates, and names the arguments of its calls."""

import functools
import inspect
import re
from annotationlib import Format, ForwardRef
from collections.abc import Callable
from inspect import Parameter
from typing import Any, get_args, get_origin

# The types of the arguments that runtab and other frameworks inject. These contain credentials and whole histories, so
# they are neither recorded nor shown to a model.
_INJECTED_TYPE_NAMES = frozenset(
    {
        "AsyncCallbackManagerForToolRun",
        "CallbackManagerForToolRun",
        "ExecutionContext",
        "InjectedState",
        "InjectedStore",
        "InjectedToolArg",
        "InjectedToolCallId",
        "RunContext",
        "RunContextWrapper",
        "RunnableConfig",
        "ToolContext",
        "ToolRuntime",
    }
)
_POSITIONAL_KINDS = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
# A quoted string in a subscript, such as the description in `Annotated[str, "A city"]`.
_STRING_LITERAL = re.compile(r"""(["']).*?\1(?=[,\])])""")


class FunctionSignature:
    """A function's parameters, inspected once at decoration.

    An annotation may name a class that is not defined yet, such as the enclosing class or a `TYPE_CHECKING` import.
    Such an annotation is a `ForwardRef` in `parameters`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        self.parameters = list(signature.parameters.values())
        self.return_annotation = signature.return_annotation
        self.namespace = _get_globals(function)
        self.positional_names = [parameter.name for parameter in self.parameters if parameter.kind in _POSITIONAL_KINDS]
        self._var_positional_name = next(
            (parameter.name for parameter in self.parameters if parameter.kind is Parameter.VAR_POSITIONAL), "args"
        )
        self._type_names = {
            parameter.name: _find_type_names(parameter.annotation, self.namespace) for parameter in self.parameters
        }
        self.is_unbound_method = _is_unbound_method(function, self.positional_names)
        self.hidden_names = [name for name, types in self._type_names.items() if types & _INJECTED_TYPE_NAMES]
        if self.is_unbound_method:
            self.hidden_names.append(self.positional_names[0])

    def find_parameter(self, annotated_type: type) -> str | None:
        """Return the name of the first parameter whose annotation mentions `annotated_type`."""
        return next((name for name, types in self._type_names.items() if annotated_type.__name__ in types), None)

    def name_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by parameter name, without `self`, `cls` and injected arguments."""
        names = self.positional_names
        arguments: dict[str, Any] = {}
        index = 0
        try:
            for value in args:  # on this hot path, a manual index is twice as fast as `zip` or `enumerate`
                arguments[names[index]] = value
                index += 1
        except IndexError:
            arguments[self._var_positional_name] = args[index:]
        if kwargs:
            arguments |= kwargs
        for name in self.hidden_names:
            arguments.pop(name, None)
        return arguments


def unwrap_function(function: Callable[..., Any]) -> Any:
    """Return the original function under any decorators and partials."""
    unwrapped = inspect.unwrap(function)
    return unwrap_function(unwrapped.func) if isinstance(unwrapped, functools.partial) else unwrapped


def _get_globals(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the namespace in which the string annotations of `function` are evaluated."""
    unwrapped = unwrap_function(function)
    return getattr(unwrapped if inspect.isroutine(unwrapped) else type(unwrapped).__call__, "__globals__", {})


def _is_unbound_method(function: Callable[..., Any], positional_names: list[str]) -> bool:
    """Return whether `function` is defined in a class body and still takes its `self` or `cls`."""
    enclosing_scope = getattr(function, "__qualname__", "").rpartition(".")[0]
    is_in_class = bool(enclosing_scope) and not enclosing_scope.endswith("<locals>")
    return is_in_class and positional_names[:1] in (["self"], ["cls"])


def _find_type_names(annotation: Any, namespace: dict[str, Any]) -> set[str]:
    """Return the names of the classes in `annotation`, without evaluating its strings or forward references."""
    if isinstance(annotation, ForwardRef):
        annotation = annotation.evaluate(format=Format.STRING)
    if isinstance(annotation, str):
        identifiers = re.findall(r"\w+", _STRING_LITERAL.sub("", annotation))
        return {_resolve_import_alias(identifier, namespace) for identifier in identifiers}
    origin = get_origin(annotation) or annotation
    names = {(origin if isinstance(origin, type) else type(origin)).__name__}
    for argument in get_args(annotation):
        if not isinstance(argument, str):
            names |= _find_type_names(argument, namespace)
    return names


def _resolve_import_alias(identifier: str, namespace: dict[str, Any]) -> str:
    value = namespace.get(identifier)
    return value.__name__ if isinstance(value, type) else identifier
