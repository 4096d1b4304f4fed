"""The filters of the Savings page: `{% load savings %}`."""

from django import template
from django.utils.html import format_html_join

register = template.Library()


@register.filter(name="code_spans")
def render_code_spans(text: str) -> str:
    """Escape `text`, and render each part between backticks as code."""
    parts = (("code" if index % 2 else "span", part) for index, part in enumerate(text.split("`")))
    return format_html_join("", "<{0}>{1}</{0}>", parts)
