"""Separates a request's runtab key from its provider key. Either may be in any place that a client puts a key."""

from typing import NamedTuple
from urllib.parse import unquote

from runtab.gateway.errors import ErrorFormat, GatewayError

RUNTAB_KEY_PREFIX = "rt_"
RUNTAB_KEY_HEADER = "x-runtab-key"
KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
KEY_PARAMETERS = ("key", "access_token", "api-key", "api_key")

_DEFAULT_KEY_HEADERS = {"openai": "authorization", "anthropic": "x-api-key", "google": "x-goog-api-key"}
_MIN_SECRET_LENGTH = 8  # a shorter key is a placeholder, and could occur in any text


class Credentials(NamedTuple):
    runtab_keys: list[str]  # at least one; the first authenticates the request
    provider_headers: dict[str, str]
    provider_parameters: list[str]  # as `name=value`, percent-encoded
    secrets: list[bytes]  # every key, of either kind

    def has_runtab_key(self, text: str) -> bool:
        return any(key in text for key in self.runtab_keys)

    def mask_runtab_keys(self, body: bytes) -> bytes:
        """Overwrite the runtab keys in a request `body`. A coding agent can read its own key into a prompt."""
        return _mask_secrets(body, [key.encode() for key in self.runtab_keys])

    def mask_all_keys(self, body: bytes) -> bytes:
        """Overwrite every key in the `body` of an error response, which can quote the key that it rejects."""
        return _mask_secrets(body, self.secrets)


def extract_credentials(
    headers: dict[str, str], parameters: list[str], default_provider_key: str, error_format: ErrorFormat
) -> Credentials:
    """Return the keys in `headers` and in the query `parameters`. Raise GatewayError if there is no runtab key.

    `default_provider_key` is used if the caller sent no provider key.
    """
    runtab_keys = [_strip_scheme(headers[RUNTAB_KEY_HEADER])] if headers.get(RUNTAB_KEY_HEADER) else []
    provider_keys = []
    provider_headers = {}
    provider_parameters = []
    for name in KEY_HEADERS:
        key = _strip_scheme(headers.get(name, ""))
        if key.startswith(RUNTAB_KEY_PREFIX):
            runtab_keys.append(key)
        elif key:
            provider_keys.append(key)
            provider_headers[name] = headers[name]
    for parameter in filter(is_key_parameter, parameters):
        key = unquote(parameter.partition("=")[2])
        if key.startswith(RUNTAB_KEY_PREFIX):
            runtab_keys.append(key)
        elif key:
            provider_keys.append(key)
            provider_parameters.append(parameter)
    if not runtab_keys or not all(runtab_keys):
        message = "The runtab gateway needs a runtab key, in the X-Runtab-Key header or in place of the provider's key."
        raise GatewayError(401, "missing_runtab_key", message)

    if default_provider_key and not provider_keys:
        provider_keys.append(default_provider_key)
        name = "api-key" if "api-key" in headers else _DEFAULT_KEY_HEADERS[error_format]  # the former is Azure's
        provider_headers[name] = f"Bearer {default_provider_key}" if name == "authorization" else default_provider_key
    secrets = [key.encode() for key in runtab_keys + provider_keys]
    return Credentials(runtab_keys, provider_headers, provider_parameters, secrets)


def is_key_parameter(parameter: str) -> bool:
    return unquote(parameter.partition("=")[0]).lower() in KEY_PARAMETERS


def _strip_scheme(header_value: str) -> str:
    """Return the key in `Bearer KEY` or in `KEY`. A client that has no key may send the scheme alone."""
    words = header_value.split()
    return words[-1] if words and words[-1].lower() != "bearer" else ""


def _mask_secrets(body: bytes, secrets: list[bytes]) -> bytes:
    for secret in secrets:
        if len(secret) >= _MIN_SECRET_LENGTH:
            body = body.replace(secret, b"*" * len(secret))
    return body
