"""Encodes a tool's result as JSON that names its types, and decodes it to an equal value of the same types.

Containers, dataclasses and pydantic models are encoded member by member, so that a member keeps its type even where
its annotation is `Any` or a base class. Pydantic encodes every other class. Decoding calls nothing that the data names,
other than the import of a class's module and pydantic's validation.
"""

import dataclasses
import json
from base64 import b64decode, b64encode
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from datetime import datetime, timezone
from functools import reduce
from importlib import import_module
from typing import Any
from zoneinfo import ZoneInfo

_JSON_TYPES = frozenset((str, int, float, bool, type(None)))
_COLLECTION_TYPES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_FIELDS_SET = "__pydantic_fields_set__"


class ValueCodec:
    """In the encoded form, a JSON object with one key is a value of the kind that the key names.

    Methods raise an exception of any type for a value that they do not support, since they run its class's code.
    """

    def __init__(self) -> None:
        self._classes_by_name: dict[str, type] = {}
        self._adapters: dict[type, Any] = {}

    def encode_value(self, value: Any) -> bytes:
        # Not orjson, which changes NaN and large integers, and rejects lone surrogates.
        return json.dumps(self._encode(value, is_key=False), separators=(",", ":")).encode()

    def encode_key(self, value: Any) -> bytes:
        """Return bytes that identify `value` in any process. They cannot be decoded."""
        return json.dumps(self._encode(value, is_key=True), separators=(",", ":")).encode()

    def encode_partial_key(self, value: Any) -> bytes:
        """Like `encode_key`, with the name of its class in place of each member that is not supported."""
        with suppress(Exception):
            return self.encode_key(value)
        if type(value) is dict:
            return b"{%b}" % b",".join(sorted(map(self.encode_partial_key, value.items())))
        if type(value) in (list, tuple):
            return b"[%b]" % b",".join(map(self.encode_partial_key, value))
        return ascii(_get_class_name(type(value))).encode()

    def decode_value(self, data: bytes) -> Any:
        return json.loads(data, object_hook=self._decode_object)

    def _encode(self, value: Any, is_key: bool) -> Any:
        value_type = type(value)
        if value_type in _JSON_TYPES:
            return value
        if value_type is list:
            return [self._encode(item, is_key) for item in value]
        if value_type is bytes:
            return {"bytes": b64encode(value).decode()}
        if value_type is dict or value_type in _COLLECTION_TYPES.values():
            members = map(list, value.items()) if value_type is dict else value
            items = [self._encode(member, is_key) for member in members]
            return {value_type.__name__: sorted(items, key=repr) if is_key and value_type is not tuple else items}
        if value_type is OrderedDict:
            return {"OrderedDict": self._encode(list(value.items()), is_key)}
        if value_type is deque:
            return {"deque": self._encode([list(value), value.maxlen], is_key)}
        if value_type is defaultdict and isinstance(value.default_factory, type):
            return {"defaultdict": [_get_class_name(value.default_factory), self._encode(dict(value), is_key)]}
        if value_type is datetime and type(value.tzinfo) in (timezone, ZoneInfo):  # pydantic would replace the zone
            return {"datetime": [value.isoformat(), getattr(value.tzinfo, "key", None)]}
        class_name = _get_class_name(value_type)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {"namedtuple": [class_name, self._encode(list(value), is_key)]}
        if hasattr(value_type, "model_fields") and hasattr(value, _FIELDS_SET):
            return {"model": [class_name, self._encode(value.__getstate__(), is_key)]}
        if dataclasses.is_dataclass(value_type):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return {"dataclass": [class_name, self._encode(fields | getattr(value, "__dict__", {}), is_key)]}
        try:
            return {"pydantic": [class_name, self._dump_with_pydantic(value)]}
        except Exception:
            # An instance of a plain class is identified by its attributes. A subclass may have other state.
            attributes = getattr(value, "__dict__", None)
            if is_key and attributes and value_type.__bases__ == (object,) and not callable(value):
                return {"object": [class_name, self._encode(attributes, is_key)]}
            raise TypeError(f"pydantic cannot restore a {value_type.__qualname__}") from None

    def _dump_with_pydantic(self, value: Any) -> str:
        adapter = self._get_adapter(type(value))
        text: str = adapter.dump_json(value, warnings="error").decode()
        restored = adapter.validate_json(text)
        if type(restored) is not type(value) or restored != value:
            raise TypeError
        return text

    def _decode_object(self, encoded: dict[str, Any]) -> Any:
        [(kind, content)] = encoded.items()
        if kind == "dict":
            return dict(content)
        if kind == "OrderedDict":
            return OrderedDict(content)
        if kind == "deque":
            return deque(*content)
        if kind == "bytes":
            return b64decode(content)
        if kind == "datetime":
            moment = datetime.fromisoformat(content[0])
            return moment.astimezone(ZoneInfo(content[1])) if content[1] else moment
        if kind in _COLLECTION_TYPES:
            return _COLLECTION_TYPES[kind](content)
        class_name, state = content
        value_class: Any = self._find_class(class_name)
        if kind == "pydantic":
            return self._get_adapter(value_class).validate_json(state)
        if kind == "defaultdict":
            return defaultdict(value_class, state)
        if kind == "namedtuple":
            return value_class._make(state)
        instance = object.__new__(value_class)
        if kind == "model":
            _check_fields(class_name, set(value_class.model_fields), state["__dict__"])
            instance.__setstate__(state)
        else:
            _check_fields(class_name, {field.name for field in dataclasses.fields(value_class)}, state)
            for name, member in state.items():
                object.__setattr__(instance, name, member)  # it may be frozen
        return instance

    def _get_adapter(self, value_class: type) -> Any:
        if value_class not in self._adapters:
            from pydantic import TypeAdapter

            self._adapters[value_class] = TypeAdapter(value_class)
        return self._adapters[value_class]

    def _find_class(self, class_name: str) -> type:
        if class_name not in self._classes_by_name:
            self._classes_by_name[class_name] = _import_class(class_name) or _find_loaded_class(class_name)
        return self._classes_by_name[class_name]


def _get_class_name(value_class: type) -> str:
    return f"{value_class.__module__}:{value_class.__qualname__}"


def _import_class(class_name: str) -> type | None:
    module_name, _, qualified_name = class_name.partition(":")
    with suppress(ImportError, AttributeError):
        candidate = reduce(getattr, qualified_name.split("."), import_module(module_name))
        if isinstance(candidate, type):
            return candidate
    return None


def _find_loaded_class(class_name: str) -> type:
    """Return the latest class of this name, for one that a function defines, or a generic model with its parameters."""
    pending: list[type] = [object]
    visited_ids = set()
    while pending:
        candidate = pending.pop()
        if _get_class_name(candidate) == class_name:
            return candidate
        if id(candidate) not in visited_ids:
            visited_ids.add(id(candidate))
            pending += type.__subclasses__(candidate)
    raise LookupError(f"the class {class_name} does not exist")


def _check_fields(class_name: str, field_names: set[str], stored_fields: dict[str, Any]) -> None:
    if missing_names := field_names - stored_fields.keys():
        raise TypeError(f"the class {class_name} has the new field {min(missing_names)}")
