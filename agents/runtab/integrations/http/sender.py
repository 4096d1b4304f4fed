"""What the interceptor requires of whatever sends a request: an HTTP library, a gateway, or a store of responses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runtab.integrations.http.request import HttpRequest

if TYPE_CHECKING:
    from runtab.integrations.http.observer import ResponseObserver

# Takes the object whose finalization means that the caller has dropped the response.
type ObserverFactory = Callable[[object], ResponseObserver]


@dataclass(slots=True)
class HttpResponse:
    """A response whose headers have arrived."""

    status: int
    headers: Mapping[str, str]  # found by lowercase name
    native: Any  # the library's own response


class BaseSender(ABC):
    """Sends one request of the caller. `request` describes it, with an empty body until the interceptor needs that."""

    request: HttpRequest
    is_provider_request = False  # True if it goes to a model provider, whatever its host and headers show
    added_credentials: tuple[str, ...] = ()  # those that `send` adds to `request`

    @abstractmethod
    def attach_observer(self, response: HttpResponse, create_observer: ObserverFactory) -> Any:
        """Return the library's response for the caller, with its body passing through a new observer."""

    def build_response(self, status: int, headers: dict[str, str], body: bytes) -> Any:
        """Return a response of the library for the caller, in place of sending the request. Checkpoints need it."""
        raise NotImplementedError


class Sender(BaseSender):
    @abstractmethod
    def read_request_body(self) -> bytes:
        """Return the whole request body, and keep it available for `send`."""

    @abstractmethod
    def send(self, replacement: HttpRequest | None) -> HttpResponse:
        """Send the caller's request, or `replacement` in its place to the same host."""

    @abstractmethod
    def read_response_body(self, response: HttpResponse) -> bytes:
        """Return the decoded body of a `response` that the caller will not receive, and release its connection."""


class AsyncSender(BaseSender):
    """The asynchronous counterpart of `Sender`."""

    @abstractmethod
    async def read_request_body(self) -> bytes: ...

    @abstractmethod
    async def send(self, replacement: HttpRequest | None) -> HttpResponse: ...

    @abstractmethod
    async def read_response_body(self, response: HttpResponse) -> bytes: ...
