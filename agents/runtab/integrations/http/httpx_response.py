"""Attaches an observer to an httpx or httpx2 response, below whatever the client library and the caller do with it."""

from collections.abc import Callable
from functools import cache
from typing import Any

from runtab.integrations.http.observer import ResponseObserver


def observe_httpx_response(response: Any, observer: ResponseObserver) -> None:
    """Pass the body of `response` through `observer`: now if a transport has read it, and otherwise as it is read."""
    if hasattr(response, "_content"):
        response._content = b"".join(observer.wrap_iterator(iter([response._content])))
    else:
        response._runtab_observer = observer
        response.__class__ = _build_observed_class(response.__class__)


@cache
def _build_observed_class(response_class: Any) -> type:
    """Return a subclass of `response_class` that reads and closes through its `_runtab_observer`.

    Methods set on the instance would form a reference cycle, and keep the response alive after its caller drops it.
    """

    def build_iterator_method(name: str, wrap: Callable[[ResponseObserver, Any], Any]) -> Callable[..., Any]:
        is_raw = name.endswith("raw")

        def iterate_chunks(self: Any, *args: Any, **kwargs: Any) -> Any:
            chunks = getattr(response_class, name)(self, *args, **kwargs)
            if self._runtab_observer.has_started:  # iter_bytes calls iter_raw
                return chunks
            if is_raw:
                self._runtab_observer.set_content_encoding(self.headers.get("content-encoding", ""))
            return wrap(self._runtab_observer, chunks)

        return iterate_chunks

    def close(self: Any) -> None:
        self._runtab_observer.close()
        response_class.close(self)

    async def aclose(self: Any) -> None:
        self._runtab_observer.close()
        await response_class.aclose(self)

    def reduce_to_base_class(self: Any) -> object:
        state = {name: value for name, value in self.__getstate__().items() if name != "_runtab_observer"}
        return response_class.__new__, (response_class,), state

    namespace = {
        "__module__": response_class.__module__,
        "__reduce__": reduce_to_base_class,
        "iter_bytes": build_iterator_method("iter_bytes", ResponseObserver.wrap_iterator),
        "iter_raw": build_iterator_method("iter_raw", ResponseObserver.wrap_iterator),
        "aiter_bytes": build_iterator_method("aiter_bytes", ResponseObserver.wrap_async_iterator),
        "aiter_raw": build_iterator_method("aiter_raw", ResponseObserver.wrap_async_iterator),
        "close": close,
        "aclose": aclose,
    }
    return type(response_class.__name__, (response_class,), namespace)
