"""The integration of botocore's signers. Its requests are intercepted in urllib3, and aiobotocore's in aiohttp."""

from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any

from runtab.core.providers.endpoints import find_endpoint
from runtab.integrations.http.interceptor import HttpLibraryIntegration
from runtab.integrations.http.request import HttpRequest, normalize_headers
from runtab.integrations.patching import Args, Kwargs, Method, wrap_on_import
from runtab.internal_errors import suppress_internal_errors


class BotocoreIntegration(HttpLibraryIntegration):
    """Keeps the signer of each model call, so that a request which is rewritten after admission gets a new signature.

    boto3, aiobotocore, LiteLLM and the Bedrock clients of anthropic and openai all sign with these classes.
    """

    name = "botocore"

    def install(self) -> None:
        wrap_on_import("botocore.auth", "SigV4Auth.add_auth", self._add_auth)
        wrap_on_import("botocore.crt.auth", "CrtSigV4Auth.add_auth", self._add_auth)

    def _add_auth(self, add_auth: Method, auth: object, args: Args, kwargs: Kwargs) -> Any:
        result = add_auth(*args, **kwargs)
        with suppress_internal_errors:
            request = args[0] if args else kwargs["request"]
            path = request.url.partition("?")[0]
            is_model_call = find_endpoint(request.method or "", path) and "Authorization" in request.headers
            if is_model_call and (interceptor := self.get_interceptor()):
                authorization = request.headers["Authorization"]
                interceptor.add_signer(authorization, partial(_sign_request, add_auth, authorization))
        return result


def _sign_request(add_auth: Method, old_authorization: str, request: HttpRequest) -> HttpRequest:
    """Return `request` with a new signature, over the same headers as `old_authorization`."""
    from botocore.awsrequest import AWSRequest

    signed_names = old_authorization.partition("SignedHeaders=")[2].partition(",")[0].split(";")
    signed_headers = {name: request.headers[name] for name in signed_names if name in request.headers}
    if "x-amz-content-sha256" in signed_headers:
        signed_headers["x-amz-content-sha256"] = sha256(request.body).hexdigest()
    aws_request = AWSRequest(method=request.method, url=request.url, headers=signed_headers, data=request.body)
    add_auth(aws_request)
    return replace(request, headers=request.headers | normalize_headers(aws_request.headers.items()))
