"""The JSON Schema of a tool's arguments, and validation of the arguments that a model sends."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from inspect import Parameter
from itertools import islice
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from runtab.tools.decorator import find_recorder
from runtab.tools.result import INVALID_ARGUMENTS, InvalidToolCallError
from runtab.tools.strict_schema import Schema, remove_unset_nulls, resolve_reference
from runtab.tracing.signature import FunctionSignature

MAX_REPORTED_VIOLATIONS = 10
MAX_VIOLATION_CHARS = 300

# With any of these keywords, a schema can accept a property that is not in its `properties`.
_EXTENDING_KEYWORDS = frozenset({"patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if"})
_VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class BoundArguments(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]


class _Violation(NamedTuple):
    path: Iterable[str | int]
    message: str


class ArgumentSchema(ABC):
    """Describes a tool's arguments to a model, and converts the model's arguments to those of a Python call."""

    json_schema: Schema

    def __init__(self, tool_name: str, function: Callable[..., Any]) -> None:
        self._signature = FunctionSignature(function)
        if self._signature.is_unbound_method:
            raise TypeError(f"The tool {tool_name!r} is a method: take it from an instance, not from its class.")
        # These are omitted from the schema, and a model cannot set them through `**kwargs`.
        self._hidden_names = {*self._signature.hidden_names, *_get_partial_keywords(function)}
        recorder = find_recorder(function)
        if recorder and recorder.context_parameter:
            self._hidden_names.add(recorder.context_parameter.name)

    def bind_arguments(self, arguments: Any) -> BoundArguments:
        """Validate a model's parsed `arguments`. Raise `InvalidToolCallError` with the violations if it is invalid."""
        if not isinstance(arguments, dict):
            raise _build_error([_Violation((), "they must be a JSON object")])
        if unexpected_names := self._find_unexpected_names(arguments):
            raise _build_error(_Violation((name,), "no such argument") for name in unexpected_names)
        return self._validate_arguments(remove_unset_nulls(arguments, self.json_schema, self.json_schema))

    def _find_unexpected_names(self, arguments: dict[str, Any]) -> list[str]:
        """Return the undeclared names. A schema with `properties` allows extra ones only if it says so."""
        schema = self.json_schema
        declared_names = schema.get("properties", {})
        additional_properties = schema.get("additionalProperties", "properties" not in schema)
        allows_extra = additional_properties is not False or not _EXTENDING_KEYWORDS.isdisjoint(schema)
        return [
            name
            for name in arguments
            if name not in declared_names and (name in self._hidden_names or not allows_extra)
        ]

    @abstractmethod
    def _validate_arguments(self, arguments: dict[str, Any]) -> BoundArguments: ...


class ExplicitArgumentSchema(ArgumentSchema):
    """Arguments that a JSON Schema describes. The function receives them as keywords."""

    def __init__(self, tool_name: str, function: Callable[..., Any], schema: Schema) -> None:
        # Deferred, because tools with type hints do not need these.
        from jsonschema import Draft202012Validator, SchemaError, validators
        from referencing import Registry

        super().__init__(tool_name, function)
        self.json_schema = {"type": "object", **schema}
        if self.json_schema["type"] != "object":
            raise ValueError(f"The schema of the tool {tool_name!r} must have type 'object', not {schema['type']!r}.")
        validator_class = validators.validator_for(self.json_schema, Draft202012Validator)
        try:
            validator_class.check_schema(self.json_schema)
        except SchemaError as error:
            raise ValueError(f"The schema of the tool {tool_name!r} is invalid: {error.message}") from None
        # The default registry would fetch any URL in a `$ref`.
        self._validator = validator_class(self.json_schema, registry=Registry())

    def _validate_arguments(self, arguments: dict[str, Any]) -> BoundArguments:
        if errors := list(islice(self._validator.iter_errors(arguments), MAX_REPORTED_VIOLATIONS)):
            raise _build_error(_Violation(error.absolute_path, error.message) for error in errors)
        return BoundArguments([], arguments)


class TypeHintArgumentSchema(ArgumentSchema):
    """Arguments that a function's type hints describe. A single pydantic model parameter is the whole schema."""

    def __init__(self, tool_name: str, function: Callable[..., Any]) -> None:
        super().__init__(tool_name, function)
        visible = [parameter for parameter in self._signature.parameters if parameter.name not in self._hidden_names]
        self._parameters = [parameter for parameter in visible if parameter.kind not in _VARIADIC_KINDS]
        allows_extra = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in visible)
        try:
            hints = self._evaluate_hints()
            single_model = _find_model(hints) if len(visible) == 1 else None
            self._is_single_model = single_model is not None
            self._model = single_model or self._build_model(tool_name, hints, allows_extra)
            schema = self._model.model_json_schema(schema_generator=_UntitledSchemaGenerator)
        except (NameError, PydanticUserError) as error:
            raise TypeError(f"The type hints of the tool {tool_name!r} give no JSON Schema: {error}") from error
        # The schema of a recursive model is a `$ref`, which no provider accepts at the root.
        self.json_schema = {"additionalProperties": False, **schema, **resolve_reference(schema, schema)}
        self.json_schema.pop("$ref", None)
        self.json_schema.pop("title", None)

    def _evaluate_hints(self) -> dict[str, Any]:
        """Evaluate the annotations of the visible parameters only. The others need not be defined at run time."""
        annotations = {
            parameter.name: parameter.annotation
            for parameter in self._parameters
            if parameter.annotation is not Parameter.empty
        }
        return get_type_hints(
            SimpleNamespace(__annotations__=annotations), self._signature.namespace, include_extras=True
        )

    def _build_model(self, tool_name: str, hints: dict[str, Any], allows_extra: bool) -> type[BaseModel]:
        """Create a pydantic model with one field per visible parameter."""
        fields: dict[str, Any] = {}
        for index, parameter in enumerate(self._parameters):
            hint = _add_description(hints.get(parameter.name, Any))
            default = ... if parameter.default is Parameter.empty else parameter.default
            fields[_get_field_name(index)] = (Annotated[hint, Field(alias=parameter.name)], default)
        return create_model(tool_name, __config__=ConfigDict(extra="allow" if allows_extra else "forbid"), **fields)

    def _validate_arguments(self, arguments: dict[str, Any]) -> BoundArguments:
        try:
            # In JSON mode, strict types accept their JSON representation, such as a string for a date.
            instance = self._model.model_validate_json(to_json(arguments))
        except ValidationError as error:
            details = error.errors(include_url=False)
            raise _build_error(_Violation(detail["loc"], detail["msg"]) for detail in details) from None
        args: list[Any] = []
        kwargs = {} if self._is_single_model else dict(instance.model_extra or {})
        for index, parameter in enumerate(self._parameters):
            field_name = _get_field_name(index)
            value = instance if self._is_single_model else getattr(instance, field_name)
            is_set = self._is_single_model or field_name in instance.model_fields_set
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                args.append(value)
            elif is_set or isinstance(parameter.default, FieldInfo):
                kwargs[parameter.name] = value
        return BoundArguments(args, kwargs)


class _UntitledSchemaGenerator(GenerateJsonSchema):
    """Omits field titles, which only repeat the field's name and would be billed on every model call."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _get_field_name(index: int) -> str:
    """The parameter's own name is only an alias, because a field cannot be named `_id`, `json` or `model_config`."""
    return f"argument_{index}_"


def _find_model(hints: dict[str, Any]) -> type[BaseModel] | None:
    """Return the first hint that is a pydantic model with named fields."""
    for hint in hints.values():
        model = get_args(hint)[0] if get_origin(hint) is Annotated else hint
        if inspect.isclass(model) and issubclass(model, BaseModel) and not model.__pydantic_root_model__:
            return model
    return None


def _add_description(hint: Any) -> Any:
    """Use the string in a hint such as `Annotated[str, "A city"]` as the field's description."""
    descriptions = [item for item in getattr(hint, "__metadata__", ()) if isinstance(item, str)]
    return Annotated[hint, Field(description=descriptions[0])] if descriptions else hint


def _get_partial_keywords(function: Callable[..., Any]) -> list[str]:
    """Return the names of the keyword arguments that `functools.partial` has bound, at any depth."""
    unwrapped = inspect.unwrap(function)
    if isinstance(unwrapped, functools.partial):
        return [*unwrapped.keywords, *_get_partial_keywords(unwrapped.func)]
    return []


def _build_error(violations: Iterable[_Violation]) -> InvalidToolCallError:
    messages = [
        f"{'.'.join(map(str, violation.path))}: {violation.message}".removeprefix(": ")[:MAX_VIOLATION_CHARS]
        for violation in islice(violations, MAX_REPORTED_VIOLATIONS)
    ]
    return InvalidToolCallError(INVALID_ARGUMENTS, f"The arguments are invalid: {'; '.join(messages)}.")
