"""A chat stream reports usage only if its request sets `include_usage`, so that is set wherever it is accepted."""

from typing import NamedTuple

from runtab.core.providers import openai_chat
from runtab.core.providers.json_utils import JsonObject
from runtab.integrations.http.observer import EventFilter

_REJECTION_STATUS_CODES = (400, 422)
_MAX_REJECTING_SERVERS = 1024


class Server(NamedTuple):
    url: str
    model: str  # a gateway may forward `stream_options` to a different upstream for each model


class UsageOption:
    """The option in one request, whose resulting usage event is hidden from the caller.

    Servers word their rejection of the option in too many ways to recognize, so after any possible rejection the
    request is sent without it. If that succeeds, `server` is added to `rejecting_servers`.
    """

    def __init__(self, stream_options: JsonObject, server: Server, rejecting_servers: set[Server]) -> None:
        self.body_fields: JsonObject = {"stream_options": stream_options | {"include_usage": True}}
        self._server = server
        self._rejecting_servers = rejecting_servers

    def withdraw_if_rejected(self, status: int) -> bool:
        """Return whether the request must be sent again, in which case `body_fields` becomes empty."""
        if status not in _REJECTION_STATUS_CODES or self._server.url.startswith("https://api.openai.com/"):
            return False
        self.body_fields = {}
        return True

    def record_status(self, status: int) -> EventFilter | None:
        """Record the status of the final response. Return the filter of the events that the option added to it."""
        if self.body_fields:
            return openai_chat.is_usage_only_event
        if status < 300:
            if len(self._rejecting_servers) >= _MAX_REJECTING_SERVERS:
                self._rejecting_servers.clear()
            self._rejecting_servers.add(self._server)
        return None


def create_usage_option(
    url: str, document: JsonObject, provider: str, rejecting_servers: set[Server]
) -> UsageOption | None:
    """Return the option for a chat stream request, or None if its server reports usage anyway or rejects it."""
    stream_options = document.get("stream_options") or {}
    if provider == "openrouter" or not isinstance(stream_options, dict) or stream_options.get("include_usage"):
        return None
    server = Server(url.partition("?")[0], str(document.get("model")))
    return None if server in rejecting_servers else UsageOption(stream_options, server, rejecting_servers)
