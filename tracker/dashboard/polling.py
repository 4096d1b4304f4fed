"""Rendering for pages that refresh one element by polling their own URL with htmx."""

from collections.abc import Mapping
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.cache import patch_vary_headers

_TRIGGER_HEADER = "HX-Trigger"  # htmx sends the id of the element that made the request


def is_poll(request: HttpRequest, element_id: str = "live") -> bool:
    return request.headers.get(_TRIGGER_HEADER) == element_id


def render_polled_page(
    request: HttpRequest, template_name: str, context: Mapping[str, Any], element_id: str = "live"
) -> HttpResponse:
    """Render the whole page or, for a poll from `element_id`, only the template's partial of that name."""
    if is_poll(request, element_id):
        template_name = f"{template_name}#{element_id}"
    response = render(request, template_name, context)
    # Both variants have the same URL. Without Vary, the browser's Back button can show a cached partial as the page.
    patch_vary_headers(response, [_TRIGGER_HEADER])
    return response
