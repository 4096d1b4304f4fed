"""The agent, the end user and the tags that an API key is bound to. They replace whatever its sender reports."""

from collections.abc import Iterable
from typing import NamedTuple

from django.core.exceptions import ValidationError

from runtab.core.names import MAX_NAME_LENGTH, normalize_name
from runtab.core.tags import decode_tags, encode_tags, format_tags, is_plain_tag, parse_tags

MAX_BOUND_TAGS = 20


class KeyBinding(NamedTuple):
    user: str = ""
    tags: str = ""  # as `runtab.core.tags` encodes them
    agent: str = ""

    def list_tags(self) -> list[str]:
        return format_tags(decode_tags(self.tags))

    def apply_tags(self, reported_tags: Iterable[str]) -> list[str]:
        """Return the reported tags whose keys are not bound, followed by the bound tags."""
        bound_tags = decode_tags(self.tags)
        unbound_tags = (tag for tag in reported_tags if parse_tags([tag]).keys().isdisjoint(bound_tags))
        return [*unbound_tags, *format_tags(bound_tags)]


NO_BINDING = KeyBinding()


def clean_bound_name(field: str, name: str) -> str:
    if len(name) > MAX_NAME_LENGTH:
        raise ValidationError(f"`{field}` may have at most {MAX_NAME_LENGTH} characters, got {len(name)}.")
    return normalize_name(name)


def clean_bound_tags(raw_tags: Iterable[str]) -> str:
    """Return `raw_tags` encoded. Raise `ValidationError` unless each is `key:value`, with a key of its own."""
    tags: dict[str, str] = {}
    for tag in raw_tags:
        parsed = parse_tags([tag])
        if len(tag) > MAX_NAME_LENGTH or not parsed or any(map(is_plain_tag, parsed)):
            raise ValidationError(
                f"A tag must be key:value, in at most {MAX_NAME_LENGTH} characters, got {tag[:50]!r}."
            )
        if parsed.keys() & tags.keys():
            raise ValidationError(f"A key may be bound to one value of each tag key, got another in {tag[:50]!r}.")
        tags |= parsed
    if len(tags) > MAX_BOUND_TAGS:
        raise ValidationError(f"A key may be bound to at most {MAX_BOUND_TAGS} tags, got {len(tags)}.")
    return encode_tags(tags)
