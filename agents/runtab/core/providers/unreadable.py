"""Paid endpoints that no wire format parses. A call to one is an unpriced step, which a dollar budget refuses.

Any POST to a provider is presumed to be paid unless it is listed here as free, so a new endpoint is never missed.
"""

import re
from collections.abc import Mapping
from functools import lru_cache

from runtab.core.providers.json_utils import JsonObject
from runtab.core.providers.request import ModelRequest
from runtab.core.providers.response import ResponseParser

UNREADABLE_USAGE = {"unreadable_requests": 1}  # no model has a rate for this key

_PROVIDER_HOST_PATTERN = re.compile(
    r"(\w+\.)?api\.(openai|anthropic|deepseek|groq|cohere|voyageai)\.com"
    r"|(\w+\.)?api\.(mistral|x|perplexity|cerebras|fireworks|cohere|together)\.ai"
    r"|api\.together\.xyz|openrouter\.ai|api\.([\w.]+\.)?elevenlabs\.io"
    r"|(generativelanguage|([\w-]+-)?aiplatform(\.\w+\.rep)?)\.googleapis\.com"
    r"|bedrock-(agent-)?runtime(-fips)?\.[\w-]+\.amazonaws\.com"
    r"|[\w-]+\.openai\.azure\.com"
)
# The providers' own libraries identify a provider behind any base URL.
_PROVIDER_USER_AGENT_PATTERN = re.compile(
    r"(?P<openai>(?:OpenAI|Agents)/Python)|(?P<anthropic>Anthropic\w*/Python)|(?P<google>google-genai-sdk/)"
)

# Resources that are free to create and change, with everything below them. Their storage may be billed by the day.
_FREE_RESOURCES = (
    "auth_tokens",
    "assistants",
    "audio/voice_consents",
    "compliance",
    r"(?<!mistral\.ai/v1/)conversations",  # Mistral's endpoint of this name calls a model
    "credentials",
    "environments",
    "files",
    "history_stores",
    "memory_stores",
    "moderations",
    "oauth2?",
    "organizations?",
    "reasoningEngines/[^/]+/sessions",
    "skills",
    "traces",
    "tunnels",
    "uploads?",
    "user_profiles",
    "vaults",
    "vector_stores",
    "webhook_endpoints",
    "webhooks",
)
# The ends of other free paths.
_FREE_PATH_ENDS = (
    "archive|cancel|hangup|pause|reject|stop",
    "computeTokens|countTokens|count-tokens(:rawPredict)?|count_tokens|input_tokens|(de)?tokenize(-text)?",
    "client_secrets|realtime/(transcription_)?sessions",
    "fetchPredictOperation|fileSearchStores|models",
    "chat/completions/[^/]+",  # updates the metadata of a stored completion
    "agents(/(?!sessions|automations)[^/]+)?",
    "evals(/[^/]+)?",
    "threads(/(?!runs)[^/]+(/messages(/[^/]+)?)?)?",
)
_FREE_URL_PATTERN = re.compile(rf"/({'|'.join(_FREE_RESOURCES)})([/:]|$)|[/:]({'|'.join(_FREE_PATH_ENDS)})/?$")
# The segment after a collection that has named members, or any other segment with a digit that is not a version.
_ID_SEGMENT_PATTERN = re.compile(
    r"(?:(?<=/models/)|(?<=/projects/)|(?<=/deployments/))[^/:]+|(?<=/)(?!v\d\w{0,6}(?:/|$))[^/:.]*\d[^/:]*"
)


@lru_cache(maxsize=1024)
def find_default_provider(host: str, user_agent: str) -> str | None:
    """Return None unless `host` or the User-Agent header `user_agent` shows that a request goes to a model provider.

    Otherwise return the genai-prices id that applies if the URL implies none.
    """
    if match := _PROVIDER_USER_AGENT_PATTERN.search(user_agent):
        return match.lastgroup
    return "openai" if _PROVIDER_HOST_PATTERN.fullmatch(host) else None


def is_free_endpoint(host: str, path: str) -> bool:
    return _FREE_URL_PATTERN.search(host + path) is not None


def build_endpoint_name(method: str, path: str) -> str:
    """Return the name that takes the place of a model in a step. It omits the ids in `path`."""
    return f"{method} {_ID_SEGMENT_PATTERN.sub('{id}', path)}"


def parse_request(body: JsonObject) -> ModelRequest:
    """Describe a call whose `body` has only the endpoint's name, as `model`."""
    return ModelRequest(
        model=body["model"],
        messages=[],
        max_output_tokens=0,
        is_conversation=False,
        max_usage=UNREADABLE_USAGE,
        derived_usage=UNREADABLE_USAGE,
        is_derived_usage_exact=True,
    )


class UnreadableParser(ResponseParser):
    """Reads nothing, so the response is complete once its headers have arrived."""

    def parse_headers(self, headers: Mapping[str, str]) -> None:
        self.response.is_finished = True
        self.is_stream_done = True

    def _parse_body(self, body: JsonObject) -> None:
        pass
