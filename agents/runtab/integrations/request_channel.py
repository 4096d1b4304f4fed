"""What an attempt can do with the connection and credentials of its request, before that is sent."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from runtab.core.providers.json_utils import JsonObject


class SideResponse(NamedTuple):
    status: int
    document: Any  # the parsed body, or None if it is not JSON


class RequestChannel(ABC):
    @property
    @abstractmethod
    def url(self) -> str:
        """The request's absolute, percent-encoded URL."""

    @property
    @abstractmethod
    def can_sign(self) -> bool:
        """Whether the request is unsigned, or its signer is known. A side request needs that."""

    @property
    @abstractmethod
    def can_rewrite_body(self) -> bool:
        """Whether the body is uncompressed JSON, and `can_sign`."""

    @property
    def account_id(self) -> int:
        """A hash of the request's credentials, or 0 if they are unknown."""
        return 0

    @abstractmethod
    def post_json(self, path: str, document: JsonObject) -> SideResponse:
        """POST `document` to the percent-encoded `path` on the same host, with the request's headers and query string.

        It is neither recorded nor limited, so `path` must be free of charge. Raises the HTTP library's own errors.
        """

    @abstractmethod
    async def post_json_async(self, path: str, document: JsonObject) -> SideResponse:
        """As `post_json`, for a request that is admitted with `begin_async`."""
