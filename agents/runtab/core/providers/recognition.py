"""Tells a model call from another API's request to a similar path, on a host that is not a known provider's."""

import re
from urllib.parse import unquote

from runtab.core.providers.json_utils import JsonObject

INPUT_FIELDS = frozenset(
    ("messages", "input", "prompt", "contents", "content", "requests", "instances", "file", "previous_response_id")
)
BEDROCK_SIGNATURE_SCOPE = "/bedrock/aws4_request"  # in the Authorization header of a signed request
# A server with one model, or a proxy with a default, accepts requests to these paths that name none.
_OPTIONAL_MODEL_PATH = re.compile(r"/(?:chat/completions|v1/completions|v1/embeddings)/?\Z")
# Other model servers have Bedrock's path, so a call must also have one of its model ids or of its input fields.
_BEDROCK_PATH = re.compile(r"/model/(?P<model>.+)/(?:invoke|converse)[a-z-]*/?\Z")
_BEDROCK_MODEL = re.compile(
    r"^arn:aws|(?:^|\.)"
    r"(?:ai21|amazon|anthropic|cohere|deepseek|google|meta|mistral|openai|qwen|stability|twelvelabs|writer)\."
)
_BEDROCK_FIELDS = frozenset(("messages", "inputText", "max_gen_len", "max_tokens_to_sample"))


def is_model_request(url: str, path_model: str | None, document: JsonObject) -> bool:
    """Return whether `document`, sent to an endpoint's `url`, is input for a model, unlike a survey's response.

    `path_model` is the model that the endpoint's route took from the path, if there is one.
    """
    if path_model:
        match = _BEDROCK_PATH.search(_strip_query(url))
        return not match or bool(_BEDROCK_MODEL.search(match["model"])) or not _BEDROCK_FIELDS.isdisjoint(document)
    if INPUT_FIELDS.isdisjoint(document):
        return False
    return isinstance(document.get("model"), str) or bool(_OPTIONAL_MODEL_PATH.search(_strip_query(url)))


def _strip_query(url: str) -> str:
    return unquote(url.partition("?")[0])
