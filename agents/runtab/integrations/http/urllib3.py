"""The integration of urllib3, which requests and botocore use."""

from functools import partial
from typing import Any

from runtab.core.providers.endpoints import find_endpoint
from runtab.integrations.http.interceptor import HttpLibraryIntegration
from runtab.integrations.patching import Method, replace_on_import


class Urllib3Integration(HttpLibraryIntegration):
    """Wraps the method that sends one request on one connection: below retries and redirects."""

    name = "urllib3"

    def install(self) -> None:
        replace_on_import("urllib3", "HTTPConnectionPool._make_request", self._wrap_make_request)

    def _wrap_make_request(self, original: Method) -> Method:
        def make_request(*args: Any, **kwargs: Any) -> Any:
            if len(args) == 4:
                pool, _connection, http_method, target = args
                headers = kwargs.get("headers")
                # For a missing name, the `get` of urllib3's headers raises and catches KeyError, which is slow.
                user_agent = str(headers["User-Agent"]) if headers is not None and "User-Agent" in headers else ""
                endpoint = find_endpoint(http_method, target.partition("?")[0], pool.host, user_agent)
                if endpoint and (interceptor := self.get_interceptor()):
                    from runtab.integrations.http.urllib3_sender import Urllib3Sender  # imports urllib3

                    sender = Urllib3Sender(partial(original, pool), pool, args[1:], kwargs)
                    response = interceptor.send(sender, endpoint)
                    if kwargs.get("preload_content", True):
                        response.read(cache_content=True)
                    return response
            return original(*args, **kwargs)

        return make_request
