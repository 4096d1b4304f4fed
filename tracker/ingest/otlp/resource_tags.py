"""Converts the custom attributes of an OTLP resource to run tags."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from runtab.core.names import MAX_NAME_LENGTH
from runtab.core.redaction import mask_text

MAX_RESOURCE_TAGS = 20

_ENVIRONMENT_KEY = "env"
_ENVIRONMENT_ATTRIBUTES = ("deployment.environment.name", "deployment.environment")
# The namespaces of OpenTelemetry's semantic conventions, and of the attributes that instrumentation libraries add.
_STANDARD_NAMESPACES = """
    android app aws azure browser cicd cloud cloudfoundry container deployment device enduser faas gcp gen_ai heroku
    host hw k8s langfuse logfire mainframe net network openshift oracle_cloud os otel process service session telemetry
    terminal user user_agent vcs webengine wsl zos
"""
_STANDARD_PREFIXES = tuple(f"{namespace}." for namespace in _STANDARD_NAMESPACES.split())


def build_resource_tags(attributes: Mapping[str, Any]) -> list[str]:
    """Return a `key:value` tag for the deployment environment, and for each custom attribute with a scalar value."""
    values = {key: value for key, value in attributes.items() if not key.startswith(_STANDARD_PREFIXES)}
    if environment := next(filter(None, map(attributes.get, _ENVIRONMENT_ATTRIBUTES)), None):
        values[_ENVIRONMENT_KEY] = environment
    keys = sorted(values, key=lambda key: (key != _ENVIRONMENT_KEY, key))[:MAX_RESOURCE_TAGS]
    tags = (_format_tag(key, values[key]) for key in keys)
    return [tag for tag in tags if tag]


def _format_tag(key: str, value: Any) -> str:
    """Return the tag, or "" if `key` or `value` is empty, or `value` is a collection, too long or a secret."""
    if isinstance(value, list | dict):
        return ""
    text = str(value).lower() if isinstance(value, bool) else str(value).strip()
    if not key or not text or len(key) + len(text) >= MAX_NAME_LENGTH or _contains_secret(f"{key}={text}"):
        return ""
    return f"{key.replace(':', '_')}:{text}"


@lru_cache(maxsize=1024)
def _contains_secret(text: str) -> bool:
    return mask_text(text) != text
