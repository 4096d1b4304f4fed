"""Serializes captured content to size-bounded JSON, and masks the secrets in it. Used by the SDK and the tracker."""

from runtab.core.redaction.masking import mask_json, mask_json_members, mask_text
from runtab.core.redaction.patterns import MASK
from runtab.core.redaction.serialization import (
    MAX_CONTENT_BYTES,
    convert_to_text,
    mask_and_truncate,
    serialize_value,
    serialize_with_limits,
)

__all__ = [
    "MASK",
    "MAX_CONTENT_BYTES",
    "convert_to_text",
    "mask_and_truncate",
    "mask_json",
    "mask_json_members",
    "mask_text",
    "serialize_value",
    "serialize_with_limits",
]
