"""Rejects the query parameters that an endpoint does not declare, and repeats of one that takes one value.

Ninja would ignore them, and so answer a different question than the caller asked.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.http import HttpRequest
from ninja.errors import HttpError


def reject_unknown_parameters(view: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the function of a Ninja operation, which is called after authentication."""
    query_models = [model for model in view._ninja_operation.models if model.__ninja_param_source__ == "query"]  # type: ignore[attr-defined]
    known_names = [name for model in query_models for name in model.__ninja_flatten_map__]
    list_names = {name for model in query_models for name in model.__ninja_collection_fields__}

    @wraps(view)
    def check_and_call(request: HttpRequest, **arguments: Any) -> Any:
        for name in request.GET if request.META.get("QUERY_STRING") else ():
            if name not in known_names:
                accepted_names = ", ".join(known_names) or "none"
                raise HttpError(422, f"This endpoint has no parameter {name[:50]!r}. It takes {accepted_names}.")
            if name not in list_names and len(request.GET.getlist(name)) > 1:
                raise HttpError(422, f"`{name}` takes one value, got {len(request.GET.getlist(name))}.")
        return view(request, **arguments)

    return check_and_call
