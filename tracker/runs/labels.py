"""The model field that stores a run's agents, models, providers, tools and tags."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from django.db import models
from django.db.models import Q, Value
from django.db.models.functions import Length, StrIndex
from django.db.models.lookups import GreaterThan, GreaterThanOrEqual

type LabelKind = Literal["agent", "model", "provider", "tool", "tag", "tool_source", "handoff", "continued"]
type Label = tuple[LabelKind, str]  # kind and value


class LabelSetField(models.TextField):
    """A set of labels in one text column. Only this class reads or writes the encoding.

    Each label is a `kind:value` line with a newline before and after it, so a membership test is one substring search
    on either database, and needs no join. The methods take the encoded text, because the ledger has no model instances.
    """

    EMPTY = "\n"
    MAX_ENCODED_LENGTH = 8000

    def deconstruct(self) -> tuple[str, str, Sequence[Any], dict[str, Any]]:
        """Appear in migrations as a `TextField`, which is all that the schema depends on."""
        name, _, args, kwargs = super().deconstruct()
        return name, "django.db.models.TextField", args, kwargs

    @classmethod
    def add_labels(cls, encoded: str, labels: Iterable[Label]) -> str:
        """Return `encoded` with the new `labels`. Once it has reached `MAX_ENCODED_LENGTH`, the rest are dropped.

        The ledger depends on the kind `tool_source`, so that has twice the limit.
        """
        for kind, value in sorted(labels):
            line = cls._encode_label(kind, value)
            max_length = cls.MAX_ENCODED_LENGTH * (2 if kind == "tool_source" else 1)
            if len(encoded) < max_length and line not in encoded:
                encoded += line.removeprefix("\n")
        return encoded

    @classmethod
    def replace_values(cls, encoded: str, kind: LabelKind, replace: Callable[[str], str]) -> str:
        """Return `encoded` with `replace` applied to the value of each label of one kind."""
        prefix = f"{kind}:"
        lines = (
            prefix + replace(line.removeprefix(prefix)) if line.startswith(prefix) else line
            for line in encoded.split("\n")
        )
        return cls.EMPTY + "".join(f"{line}\n" for line in dict.fromkeys(lines) if line)

    @classmethod
    def has_label(cls, encoded: str, kind: LabelKind, value: str) -> bool:
        return cls._encode_label(kind, value) in encoded

    @classmethod
    def is_full(cls, encoded: str) -> bool:
        """Return whether `add_labels` may have dropped a label."""
        return len(encoded) >= cls.MAX_ENCODED_LENGTH

    @staticmethod
    def list_labels(encoded: str) -> list[tuple[str, str]]:
        return [line.partition(":")[::2] for line in encoded.split("\n") if line]

    @staticmethod
    def count_labels(encoded: str, kind: LabelKind) -> int:
        return encoded.count(f"\n{kind}:")

    @staticmethod
    def get_values(encoded: str, kind: LabelKind) -> list[str]:
        """Return the sorted values of the labels of one kind."""
        prefix = f"{kind}:"
        return sorted(line.removeprefix(prefix) for line in encoded.split("\n") if line.startswith(prefix))

    @classmethod
    def build_filter(cls, field_name: str, kind: LabelKind, value: str, *, is_prefix: bool = False) -> Q:
        """Return `has_label` as a query condition. The `contains` lookup would ignore case on SQLite only."""
        line = cls._encode_label(kind, value)
        return Q(GreaterThan(StrIndex(field_name, Value(line.removesuffix("\n") if is_prefix else line)), 0))

    @classmethod
    def build_full_filter(cls, field_name: str) -> Q:
        """Return `is_full` as a query condition."""
        return Q(GreaterThanOrEqual(Length(field_name), cls.MAX_ENCODED_LENGTH))

    @staticmethod
    def _encode_label(kind: LabelKind, value: str) -> str:
        return f"\n{kind}:{value.replace('\n', ' ')}\n"
