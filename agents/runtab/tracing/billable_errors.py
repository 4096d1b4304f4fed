"""Decides whether the provider may have billed a call that raised.

Exception classes are matched by name, because the host may use any HTTP library.
"""

from collections.abc import Iterator

from runtab.internal_errors import is_from_signal_handler

MAX_CAUSE_DEPTH = 8  # a chain of causes can be cyclic
# A gateway sends these when it got no usable response from the provider, which may still bill the call.
UNKNOWN_OUTCOME_STATUSES = (502, 504)

_NOT_SENT_ERRORS = {
    "ClientConnectorError",
    "ConnectError",
    "ConnectionRefusedError",
    "ConnectionTimeoutError",
    "ConnectTimeout",
    "ConnectTimeoutError",
    "EndpointConnectionError",
    "gaierror",
    "LocalProtocolError",
    "NewConnectionError",
    "PoolTimeout",
    "ProxyError",
    "SSLCertVerificationError",
    "UnsupportedProtocol",
    "WriteTimeout",
}
_CREDENTIAL_ERRORS = {"BotoCoreError", "FileNotFoundError", "GoogleAuthError"}
_CONNECTION_LOST_ERRORS = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ClientResponseError",
    "EndOfStream",
    "HTTPException",
    "OSError",
    "RequestError",
}


def is_billable_block_error(error: BaseException) -> bool:
    """For any error in a `model_call` block: return True unless the request was not sent, or was rejected."""
    was_sent = _get_class_names(error).isdisjoint(_NOT_SENT_ERRORS)
    return was_sent and not any(map(_has_unbilled_status, _iter_causes(error)))


def is_billable_attempt_error(error: BaseException) -> bool:
    """For an HTTP attempt with no response: return True if it was interrupted, or its connection was lost."""
    class_names = _get_class_names(error)
    was_interrupted = not isinstance(error, Exception) or any(map(is_from_signal_handler, _iter_causes(error)))
    was_disconnected = not class_names.isdisjoint(_CONNECTION_LOST_ERRORS)
    return (was_interrupted or was_disconnected) and class_names.isdisjoint(_NOT_SENT_ERRORS | _CREDENTIAL_ERRORS)


def _has_unbilled_status(error: BaseException) -> bool:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # boto3
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(error, "status_code", None) or getattr(response, "status_code", None)
    return isinstance(status, int) and status >= 400 and status not in UNKNOWN_OUTCOME_STATUSES


def _get_class_names(error: BaseException) -> set[str]:
    return {error_class.__name__ for cause in _iter_causes(error) for error_class in type(cause).__mro__}


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its `__cause__` chain. `__context__` is skipped: it may be an earlier attempt's error."""
    for _ in range(MAX_CAUSE_DEPTH):
        if error is None:
            return
        yield error
        error = error.__cause__
