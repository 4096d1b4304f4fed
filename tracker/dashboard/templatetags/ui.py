"""The filters and tags that all pages share: `{% load ui %}`."""

from collections.abc import Collection, Mapping
from decimal import Decimal
from functools import cache
from operator import attrgetter

import orjson
from django import template
from django.template import RequestContext
from django.utils.html import format_html, format_html_join
from django.utils.safestring import mark_safe

from tracker.common.page_urls import PageQuery, build_page_url, build_run_url
from tracker.common.timestamps import to_datetime
from tracker.dashboard import formatting
from tracker.dashboard.charts.figures import Figure, build_legend
from tracker.runs.models import Run

register = template.Library()

register.filter("count", formatting.format_count)
register.filter("compact", formatting.format_compact)
register.filter("percent", formatting.format_percent)
register.filter("duration", formatting.format_duration)
register.filter("timestamp", formatting.format_timestamp)
register.filter("relative_time", formatting.format_relative_time)

_STATUS_CSS_CLASSES = {
    "ok": "success",
    "running": "info",
    "handed off": "info",
    "error": "error",
    "stopped": "warning",
    "abandoned": "warning",
}


@register.simple_tag(name="decimal_places")
def choose_column_decimal_places(rows: Collection[object], *attribute_paths: str) -> int:
    """Return the argument of the filters `usd`, `signed_usd` and `cost` for columns of `rows`."""
    return formatting.choose_decimal_places(attrgetter(path)(row) for path in attribute_paths for row in rows)


@register.filter(name="usd")
def format_optional_usd(nanos: int | None, decimal_places: int | None = None) -> str:
    return formatting.NO_VALUE if nanos is None else formatting.format_dollars(nanos, decimal_places)


@register.filter(name="signed_usd")
def format_signed_usd(nanos: int, decimal_places: int | None = None) -> str:
    return ("+" if nanos > 0 else "") + formatting.format_dollars(nanos, decimal_places)


@register.filter(name="cents")
def format_cents(nanos: int, plus_sign: str = "") -> str:
    """Format an amount to the cent, as a bill shows it."""
    usd = round(Decimal(nanos).scaleb(-9), 2)
    sign = "\N{MINUS SIGN}" if usd < 0 else plus_sign if usd else ""
    return f"{sign}${abs(usd):,}"


@register.filter(name="signed_cents")
def format_signed_cents(nanos: int) -> str:
    return format_cents(nanos, plus_sign="+")


@register.filter(name="cost")
def render_cost(totals: formatting.HasCost, decimal_places: int | None = None) -> str:
    """Render a cost, with a marker and a tooltip if any call is unpriced or estimated."""
    if not (totals.unpriced_calls or totals.estimated_calls):
        return formatting.format_dollars(totals.cost_nanos, decimal_places)
    title = f"Calls: {totals.unpriced_calls:,} unpriced, {totals.estimated_calls:,} estimated"
    return format_html(
        '<span class="inexact" title="{}">{}</span>', title, formatting.format_cost(totals, decimal_places)
    )


@register.filter
def divide_by(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None


@register.simple_tag(name="relative_change")
def render_relative_change(current: float, previous: float, increase_is_bad: bool = False) -> str:
    """Render the change from `previous` to `current` as a percentage. It is colored only if `increase_is_bad`."""
    if current == previous:
        return mark_safe('<span class="change">0%</span>')
    if not previous:
        return mark_safe('<span class="change">from 0</span>')
    is_increase = current > previous
    direction = "up" if is_increase else "down"
    return format_html(
        '<span class="change {css_class}">{arrow}&#8239;{percent}</span>',
        css_class=direction if increase_is_bad else "",
        arrow="↑" if is_increase else "↓",
        percent=formatting.format_percent(abs(current / previous - 1)),
    )


@register.simple_tag(name="comparison")
def render_comparison(
    current: float | None, previous: float | None, previous_text: str, increase_is_bad: bool = False
) -> str:
    """Render the previous period's value as `previous_text`, preceded by the relative change if that is defined."""
    if previous is None:
        return "No runs before"
    if current is None or not previous:
        return format_html("{} before", previous_text)
    return format_html("{} · {} before", render_relative_change(current, previous, increase_is_bad), previous_text)


@register.simple_tag(name="sparkline")
def render_sparkline(call_counts: list[int], failure_counts: list[int]) -> str:
    """Render an SVG with one bar per hour or day, in which the failed calls are red."""
    max_count = max([1, *call_counts])

    def build_path(counts: list[int]) -> str:
        return "".join(f"M{x}.5 20v-{max(1.5, 20 * count / max_count):.1f}" for x, count in enumerate(counts) if count)

    return format_html(
        '<svg class="sparkline" viewBox="0 0 {width} 20" preserveAspectRatio="none" aria-hidden="true">'
        '<path d="{calls_path}"/><path class="failed" d="{failures_path}"/></svg>',
        width=len(call_counts),
        calls_path=build_path(call_counts),
        failures_path=build_path(failure_counts),
    )


@register.filter(name="time_element")
def render_time_element(timestamp_us: int) -> str:
    """Render a relative time, with the exact time as its tooltip."""
    return format_html(
        '<time datetime="{iso_time}" title="{local_time}">{relative_time}</time>',
        iso_time=to_datetime(timestamp_us).isoformat(),
        local_time=formatting.format_timestamp(timestamp_us, "M j Y, H:i:s T"),
        relative_time=formatting.format_relative_time(timestamp_us),
    )


@register.filter(name="status_badge")
def render_status_badge(status: str) -> str:
    return _render_badges(status)


@register.filter(name="run_badges")
def render_run_badges(run: Run) -> str:
    """Render a badge for the run's status, and one for each of its flags."""
    status = "handed off" if run.is_awaiting_worker else run.status
    return _render_badges(status, is_overrun=run.overrun, is_looping=run.looping, is_sample=_is_sample(run))


@register.filter
def has_sample_data(runs: list[Run]) -> bool:
    return any(map(_is_sample, runs))


@register.simple_tag(name="agent_color", takes_context=True)
def get_agent_color(context: RequestContext, agent_name: str) -> str:
    color: str = context["request"].palette.get_color(agent_name)
    return color


@register.simple_tag(name="page_url", takes_context=True)
def build_time_range_url(context: RequestContext, url_name: str, filters: PageQuery | None = None, **query: str) -> str:
    """Return the URL of a project page with `filters`, `query` and the current page's time range, if it has one."""
    time_query = context.get("time_query") or {}
    return build_page_url(url_name, context["project"].id, {**(filters or {}), **query, **time_query})


@register.simple_tag(name="agent_link", takes_context=True)
def render_agent_link(context: RequestContext, agent_name: str) -> str:
    """Render a link to the agent's page, with the agent's color."""
    return format_html(
        '<a class="agent" style="--color: {color}" href="{url}">{name}</a>',
        color=get_agent_color(context, agent_name),
        url=build_time_range_url(context, "agent", name=agent_name),
        name=agent_name,
    )


@register.simple_tag(name="run_link", takes_context=True)
def render_run_link(context: RequestContext, run: Run) -> str:
    """Render a link to the run's page, with its agent's color and its abbreviated id."""
    return format_html(
        '<a class="agent" style="--color: {color}" href="{url}">{name} <span class="mono muted">{short_id}</span></a>',
        color=get_agent_color(context, run.agent),
        url=build_run_url(run.project_id, run.trace_id),
        name=run.name,
        short_id=run.trace_id[:8],
    )


@register.simple_tag(name="select_options")
def render_select_options(labels_by_value: Mapping[str, str], selected_value: str) -> str:
    options = (
        (value, " selected" if value == selected_value else "", label) for value, label in labels_by_value.items()
    )
    return format_html_join("", '<option value="{}"{}>{}</option>', options)


@register.simple_tag(name="share_bar")
def render_share_bar(amount: int, total: int, color: str) -> str:
    """Render `amount` as a fraction of `total`: a bar and a percentage."""
    ratio = divide_by(amount, total)
    return format_html(
        '<span class="share"><span class="meter" style="--fill: {color}"><span style="width: {width}%"></span></span>'
        '<span class="num muted">{percent}</span></span>',
        color=color,
        width=round(100 * (ratio or 0)),
        percent=formatting.format_percent(ratio),
    )


@register.filter(name="fast_json_script")
def render_json_script(value: object, element_id: str) -> str:
    """Like Django's `json_script`, but about ten times as fast."""
    escaped_json = mark_safe(orjson.dumps(value).decode().replace("<", "\\u003c"))
    return format_html('<script type="application/json" id="{}">{}</script>', element_id, escaped_json)


@register.simple_tag(name="chart")
def render_chart(figure: Figure, chart_id: str, description: str, height: int = 260, show_legend: bool = True) -> str:
    """Render a legend, the element that static/js/charts.js draws in, and `figure` as JSON."""
    legend_entries = build_legend(figure) if show_legend else []
    return format_html(
        '<div class="legend">{legend}</div>'
        '<div class="chart" id="{chart_id}-plot" hx-preserve data-chart="{chart_id}" role="img" '
        'aria-label="{description}" style="height: {height}px"></div>{script}',
        legend=format_html_join("", '<span class="agent" style="--color: {}">{}</span>', legend_entries),
        chart_id=chart_id,
        description=description,
        height=height,
        script=render_json_script(figure, chart_id),
    )


@cache
def _render_badges(status: str, is_overrun: bool = False, is_looping: bool = False, is_sample: bool = False) -> str:
    badges = [(_STATUS_CSS_CLASSES.get(status, ""), formatting.format_status(status))]
    if is_overrun:
        badges.append(("error", "Overrun"))
    if is_looping:
        badges.append(("warning", "Looping"))
    if is_sample:
        badges.append(("desktop-only", "Sample"))
    return format_html_join(" ", '<span class="badge {}">{}</span>', badges)


def _is_sample(run: Run) -> bool:
    return run.has_label("tag", "sample")
