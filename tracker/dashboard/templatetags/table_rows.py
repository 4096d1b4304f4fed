"""Renders markup that a page repeats many times: the run list's rows, grouped spend's amounts, and a run's prompts.

A template partial for each row makes the whole request about a quarter slower than `format_html` does.
"""

from functools import cache

from django import template
from django.template import RequestContext
from django.utils import timezone
from django.utils.html import format_html, format_html_join

from tracker.common.page_urls import PageQuery, build_agent_url, build_page_url
from tracker.dashboard import formatting
from tracker.dashboard.spend_table import TableRow
from tracker.dashboard.templatetags.ui import (
    get_agent_color,
    render_cost,
    render_relative_change,
    render_run_badges,
    render_run_link,
    render_share_bar,
)
from tracker.run_analysis.summary import ContextPoint
from tracker.runs.models import Run

register = template.Library()

_RUN_ROW_HTML = (
    '<tr><th scope="row" class="fill">{run_link}</th>'
    '<td class="num strong">{cost}</td>'
    '<td class="num desktop-only">{tokens}</td>'
    '<td class="num desktop-only">{duration}</td>'
    '<td class="num desktop-only">{step_count}</td>'
    '<td class="statuses">{badges}</td>'
    '<td class="name-cell desktop-only">{agent_link}</td>'
    '<td class="name-cell desktop-only">{user_link}</td>'
    '<td class="num muted desktop-only">{start_time}</td></tr>'
)
_AMOUNT_CELLS_HTML = (
    '<td class="num strong"><a href="{runs_url}&amp;sort=cost">{cost}</a></td>'
    '<td class="desktop-only">{share_bar}</td>'
    "{change_cells}"
    '<td class="num desktop-only"><a href="{runs_url}&amp;sort=tokens">{tokens}</a></td>'
    '<td class="num desktop-only"><a href="{runs_url}">{model_calls}</a></td>'
)
_CHANGE_CELLS_HTML = (
    '<td class="num muted desktop-only"><a href="{runs_url}">{cost}</a></td><td class="num muted">{change}</td>'
)
_CONTEXT_BAR_HTML = (
    '<span data-step="{step_id}" title="Call {call_number}: {input_tokens} tokens, {cached_tokens} from the cache" '
    'style="--color: {color}; --size: {size_percent}%; --cached: {cached_percent}%"></span>'
)


@register.simple_tag(name="run_rows", takes_context=True)
def render_run_rows(context: RequestContext, runs: list[Run], filters: PageQuery) -> str:
    """Render a table row for each run. An end user's link adds that user to the active `filters`."""
    project_id = context["project"].id
    zone = timezone.get_current_timezone()
    decimal_places = formatting.choose_decimal_places(run.cost_nanos for run in runs)

    @cache
    def render_agent_link(agent_name: str) -> str:
        return _render_link(build_agent_url(project_id, agent_name), agent_name)

    @cache
    def render_user_link(user: str) -> str:
        return _render_link(build_page_url("runs", project_id, {**filters, "user": user}), user)

    rows = (
        {
            "run_link": render_run_link(context, run),
            "cost": render_cost(run, decimal_places),
            "tokens": formatting.format_compact(run.input_tokens + run.output_tokens),
            "duration": formatting.format_duration(run.elapsed_us),
            "step_count": formatting.format_count(run.step_count),
            "badges": render_run_badges(run),
            "agent_link": render_agent_link(run.agent),
            "user_link": render_user_link(run.user),
            "start_time": formatting.format_timestamp(run.started_us, zone=zone),
        }
        for run in runs
    )
    return format_html_join("\n", _RUN_ROW_HTML, rows)


@register.simple_tag(name="amount_cells")
def render_amount_cells(row: TableRow, total_nanos: int, decimal_places: int) -> str:
    """Render the cells under the partial `amount_headers`. A day or a month has no previous cost, and no change."""
    change_cells = ""
    if row.previous_cost_nanos is not None:
        change_cells = format_html(
            _CHANGE_CELLS_HTML,
            runs_url=row.previous_runs_url,
            cost=formatting.format_dollars(row.previous_cost_nanos, decimal_places),
            change=render_relative_change(row.usage.cost_nanos, row.previous_cost_nanos),
        )
    return format_html(
        _AMOUNT_CELLS_HTML,
        runs_url=row.runs_url,
        cost=render_cost(row.usage, decimal_places),
        share_bar=render_share_bar(row.usage.cost_nanos, total_nanos, row.color),
        change_cells=change_cells,
        tokens=formatting.format_compact(row.usage.tokens),
        model_calls=formatting.format_count(row.usage.model_calls),
    )


@register.simple_tag(name="context_bars", takes_context=True)
def render_context_bars(context: RequestContext, points: list[ContextPoint], max_input_tokens: int) -> str:
    """Render a bar for the prompt of each model call."""
    bars = (
        {
            "step_id": point.step_id,
            "call_number": formatting.format_count(point.call_number),
            "input_tokens": formatting.format_count(point.input_tokens),
            "cached_tokens": formatting.format_count(point.cache_read_tokens),
            "color": get_agent_color(context, point.agent),
            "size_percent": round(100 * point.input_tokens / max_input_tokens),
            "cached_percent": round(100 * point.cache_read_tokens / point.input_tokens),
        }
        for point in points
    )
    return format_html_join("", _CONTEXT_BAR_HTML, bars)


def _render_link(url: str, text: str) -> str:
    return format_html('<a href="{}">{}</a>', url, text) if text else ""
