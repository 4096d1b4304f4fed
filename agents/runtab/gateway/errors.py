"""The gateway's own errors, encoded as each provider's clients expect them."""

from typing import Any, Literal, Self

import orjson

from runtab.errors import BudgetExceeded

type ErrorFormat = Literal["openai", "anthropic", "google"]

_ANTHROPIC_TYPES = {401: "authentication_error", 402: "billing_error", 404: "not_found_error", 413: "request_too_large"}
_GOOGLE_STATUSES = {401: "UNAUTHENTICATED", 402: "FAILED_PRECONDITION", 403: "PERMISSION_DENIED", 404: "NOT_FOUND"}


class GatewayError(Exception):
    """Becomes a response with `status`. The message is stored and sent to the caller, so it never contains a key."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = {"content-type": "application/json", "x-runtab-error": code}
        if status < 500:
            self.headers["x-should-retry"] = "false"  # OpenAI's and Anthropic's clients obey it

    @classmethod
    def from_budget_error(cls, error: BudgetExceeded) -> Self:
        gateway_error = cls(402, "budget_exceeded", str(error))
        gateway_error.headers["x-runtab-reason"] = error.reason
        return gateway_error

    def encode_body(self, error_format: ErrorFormat) -> bytes:
        return orjson.dumps(self._build_document(error_format))

    def encode_event(self, error_format: ErrorFormat) -> bytes:
        """Return the server-sent event that ends a stream with this error."""
        document = self._build_document(error_format)
        if error_format == "openai":  # the Responses API has these fields at the top level
            document |= {"type": "error", "code": self.code, "message": str(self)}
        event_field = b"" if error_format == "google" else b"event: error\n"
        return b"%bdata: %b\n\n" % (event_field, orjson.dumps(document))

    def _build_document(self, error_format: ErrorFormat) -> dict[str, Any]:
        is_server_error = self.status >= 500
        if error_format == "google":
            status = _GOOGLE_STATUSES.get(self.status, "UNAVAILABLE" if is_server_error else "INVALID_ARGUMENT")
            return {"error": {"code": self.status, "message": str(self), "status": status}}
        error_type = "api_error" if is_server_error else "invalid_request_error"
        if error_format == "anthropic":
            error_type = _ANTHROPIC_TYPES.get(self.status, error_type)
            return {"type": "error", "error": {"type": error_type, "message": str(self)}}
        if self.status == 402:
            error_type = "insufficient_quota"
        return {"error": {"message": str(self), "type": error_type, "param": None, "code": self.code}}
