"""Input that a request refers to by id, and the token-count endpoints that reveal its size."""

import math
import re

from runtab.testing.script import BYTES_PER_TOKEN

COUNT_PATH_PATTERN = re.compile(r"(/responses/input_tokens|/messages/count_tokens|:countTokens|/count-tokens)$")
_REFERENCE_PATTERN = re.compile(
    r'"(?:file_id|file_uri|fileUri|cachedContent|conversation|previous_(?:response|message|interaction)_id)":\s*"([^"]*)"'
)


def count_stored_tokens(raw_body: bytes, tokens_by_id: dict[str, int]) -> int:
    """Return the tokens of the files and conversations that `raw_body` refers to. An unknown id counts as 0."""
    references = _REFERENCE_PATTERN.findall(raw_body.decode(errors="replace"))
    # A response's id is a prefix of its format, an underscore, and the id of its exchange.
    return sum(tokens_by_id.get(name) or tokens_by_id.get(name.rpartition("_")[2], 0) for name in references)


def build_count_response(raw_body: bytes, tokens_by_id: dict[str, int]) -> dict[str, int]:
    """Return the count of a request's input, under the field of each format. The JSON syntax counts as text."""
    count = math.ceil(len(raw_body) / BYTES_PER_TOKEN) + count_stored_tokens(raw_body, tokens_by_id)
    return dict.fromkeys(("input_tokens", "inputTokens", "totalTokens"), count)
