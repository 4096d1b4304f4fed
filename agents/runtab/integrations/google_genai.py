"""Lets the HTTP layer see that the caller has closed or dropped an asynchronous google-genai stream."""

from typing import Any

from runtab.integrations.base import Integration
from runtab.integrations.patching import Args, Kwargs, Method, wrap_on_import


class GoogleGenAIIntegration(Integration):
    """`HttpResponse` stores its own iterator. That reference cycle would keep a hold until the next collection."""

    name = "google_genai"

    def install(self) -> None:
        wrap_on_import("google.genai._api_client", "HttpResponse.__aiter__", self._create_iterator)

    def _create_iterator(self, method: Method, response: Any, args: Args, kwargs: Kwargs) -> Any:
        return response.async_segments() if self.is_enabled else method(*args, **kwargs)
