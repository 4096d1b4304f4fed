"""`Tool`: a function with the name, description and schema that a model receives."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from runtab.core.money import Amount
from runtab.tools.decorator import find_recorder, tool
from runtab.tools.strict_schema import Schema, StrictDialect, build_strict_schema

if TYPE_CHECKING:  # imported on first use, because it imports pydantic
    from runtab.tools.argument_schema import ArgumentSchema


class Tool:
    """A tool that a model can call.

    If `parameters` is a JSON Schema, `function` receives the arguments as keywords. If it is None, the schema is
    generated from the type hints of `function`.
    """

    def __init__(
        self,
        name: str,
        description: str,
        parameters: Schema | None,
        function: Callable[..., Any],
        *,
        cost_usd: Amount | None = None,
        timeout_s: float | None = None,
    ) -> None:
        self._set_function(tool(function, name=name, description=description, cost_usd=cost_usd, timeout_s=timeout_s))
        if parameters is not None:
            from runtab.tools.argument_schema import ExplicitArgumentSchema

            self.argument_schema = ExplicitArgumentSchema(name, self.function, copy.deepcopy(parameters))

    @classmethod
    def from_function(cls, function: Callable[..., Any]) -> Self:
        """Create a tool from a function or a bound method. `@tool` is applied if it has not been already."""
        instance = cls.__new__(cls)
        instance._set_function(function if find_recorder(function) else tool(function))
        return instance

    def _set_function(self, function: Callable[..., Any]) -> None:
        recorder = find_recorder(function)
        assert recorder
        self.function = function
        self.recorder = recorder
        self.name = recorder.name

    @cached_property
    def argument_schema(self) -> ArgumentSchema:
        from runtab.tools.argument_schema import TypeHintArgumentSchema

        return TypeHintArgumentSchema(self.name, self.function)

    @property
    def description(self) -> str:
        return self.recorder.description or self.argument_schema.json_schema.get("description", "")

    @property
    def parameters(self) -> Schema:
        """A copy of the JSON Schema of the arguments."""
        return {"properties": {}, **copy.deepcopy(self.argument_schema.json_schema)}

    def build_declaration(self, schema_key: str, dialect: StrictDialect | None = None) -> dict[str, Any]:
        """Return the name, the description and, under `schema_key`, the schema. A `dialect` makes the schema strict."""
        schema = build_strict_schema(self.parameters, dialect, self.name) if dialect else self.parameters
        if schema.get("description") == self.description:
            del schema["description"]
        declaration: dict[str, Any] = {"name": self.name}
        if self.description:
            declaration["description"] = self.description
        declaration[schema_key] = schema
        return declaration

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"
