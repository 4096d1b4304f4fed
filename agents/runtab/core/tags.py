"""The tags of a step, shared so that the SDK and the tracker agree on them.

A step has one value for each key. In a mapping, the tag `team:core` is the item `"team": "core"`. A plain tag, such as
`nightly`, has no value: it is the item `":nightly": ""`, whose key no other tag can have.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from runtab.core.names import normalize_name

MAX_TAGS = 50  # for each step

type Tags = Mapping[str, str]


def parse_tags(tags: Iterable[str]) -> dict[str, str]:
    """Split each of `tags` at its first colon. Of the tags with one key, and of too many tags, the last are kept."""
    parsed: dict[str, str] = {}
    for tag in tags:
        text = normalize_name(tag).replace("\n", " ")
        key, _, value = map(str.strip, text.partition(":"))
        if key and value:
            key = key.replace(",", "_")  # a comma separates the dimensions of `group_by`
            parsed.pop(key, None)
            parsed[key] = value
        elif text:
            parsed[f":{text}"] = ""
    return parsed if len(parsed) <= MAX_TAGS else dict([*parsed.items()][-MAX_TAGS:])


def format_tags(tags: Tags) -> list[str]:
    """Return `tags` as the protocol has them. This is the inverse of `parse_tags`."""
    return [f"{key}:{value}" if value else key[1:] for key, value in tags.items()]


def override_tags(outer: Tags, inner: Tags) -> Tags:
    """Return `inner`, after as many as fit of the tags of `outer` that have other keys."""
    inherited = [item for item in sorted(outer.items()) if item[0] not in inner]
    return {**dict(inherited[: max(0, MAX_TAGS - len(inner))]), **inner}


def is_plain_tag(key: str) -> bool:
    return key.startswith(":")


def encode_tags(tags: Tags) -> str:
    """Return `tags` as the tracker stores them: sorted lines between newlines, or "" if there are none."""
    lines = "".join(encode_tag(key, value)[1:] for key, value in sorted(tags.items()))
    return lines and f"\n{lines}"


def encode_tag(key: str, value: str) -> str:
    """Return the text that encoded tags contain if and only if they have this tag."""
    return f"\n{key}\n" if is_plain_tag(key) else f"\n{key}:{value}\n"


@lru_cache(maxsize=4096)
def decode_tags(encoded: str) -> Tags:
    items = ((line, line.partition(":")) for line in encoded.split("\n") if line)
    return {key or line: value if key else "" for line, (key, _, value) in items}


@lru_cache(maxsize=4096)
def merge_tags(outer: str, inner: str) -> str:
    """Return `override_tags` of two encoded sets, encoded."""
    return encode_tags(override_tags(decode_tags(outer), decode_tags(inner)))
