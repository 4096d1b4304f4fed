"""Propagates the current step to the body of a web framework's streaming response."""

from collections.abc import AsyncIterable, Iterable, Sized
from functools import partial
from typing import Any

from runtab.integrations.base import Integration
from runtab.integrations.patching import Args, Kwargs, Method, wrap_on_import
from runtab.internal_errors import suppress_internal_errors
from runtab.tracing.returned_stream import AsyncReturnedStream, SyncReturnedStream
from runtab.tracing.step import get_parent_step

# The module, the class, and the name of the constructor's first parameter, which takes the body.
_RESPONSE_CLASSES = (
    ("starlette.responses", "StreamingResponse", "content"),
    ("sse_starlette.sse", "EventSourceResponse", "content"),
    ("django.http.response", "StreamingHttpResponse", "streaming_content"),
    ("werkzeug.wrappers.response", "Response", "response"),
)
_FILE_ATTRIBUTES = ("read", "file", "filelike")  # of a file or a WSGI file wrapper, which a server sends by its type


class StreamingResponseIntegration(Integration):
    name = "streaming_response"

    def install(self) -> None:
        for module_name, class_name, parameter in _RESPONSE_CLASSES:
            wrap_on_import(module_name, f"{class_name}.__init__", partial(self._construct_response, parameter))

    def _construct_response(self, parameter: str, method: Method, response: Any, args: Args, kwargs: Kwargs) -> Any:
        if self.is_enabled:
            with suppress_internal_errors:
                if args:
                    args = (_bind_body_to_step(args[0]), *args[1:])
                elif parameter in kwargs:
                    kwargs[parameter] = _bind_body_to_step(kwargs[parameter])
        return method(*args, **kwargs)


def _bind_body_to_step(body: Any) -> Any:
    """Wrap a body that is computed as it is read. Return any other body unchanged."""
    if isinstance(body, Sized) or any(hasattr(body, name) for name in _FILE_ATTRIBUTES):
        return body
    step = get_parent_step()
    if isinstance(body, AsyncIterable):
        is_wrapped = step and not isinstance(body, Iterable)  # each framework has its own preference between the two
        return AsyncReturnedStream(body, step) if is_wrapped else body
    # Wrapped even outside a run: Starlette reads each item in a new context, which loses a run that the body begins.
    return SyncReturnedStream(body, step) if isinstance(body, Iterable) else body
