"""Builds Plotly figures as plain dicts. `{% chart figure "id" "Description" %}` renders one on a page.

A key that ends in `color` takes any CSS color, such as `var(--accent)`, so a chart follows the theme.
"""

from collections.abc import Iterable
from datetime import tzinfo
from html import escape, unescape
from typing import Any, Literal, NamedTuple

from runtab.core.money import NANOS_PER_USD
from tracker.common.timestamps import to_datetime

type Trace = dict[str, Any]
type Figure = dict[str, Any]
type AxisUnit = Literal["usd", "count"]

MAX_LABEL_LENGTH = 40

_AXIS_DEFAULTS = {"fixedrange": True, "automargin": True, "zeroline": False, "ticklabelstandoff": 6}


class LegendEntry(NamedTuple):
    color: str
    name: str


def format_axis_time(timestamp_us: int, zone: tzinfo) -> str:
    """Return the naive local time in `zone`, because Plotly does not support time zones."""
    return to_datetime(timestamp_us, zone).replace(tzinfo=None).isoformat(" ", "seconds")


def to_float_usd(nanos: int) -> float:
    """Convert an amount to a y value. Pass the exact amount in the trace's `hover_texts`."""
    return nanos / NANOS_PER_USD


def build_bar_trace(
    *,
    name: str,
    x: Iterable[str],
    y: Iterable[float | None],
    color: str,
    urls: Iterable[str],
    hover_texts: Iterable[str] | None = None,
) -> Trace:
    """Return a bar series. A click on a bar opens its entry in `urls`."""
    return {
        **_build_trace(name, x, y, hover_texts),
        "type": "bar",
        "marker": {"color": color, "line": {"width": 0}},
        "customdata": list(urls),
    }


def build_line_trace(
    *, name: str, x: Iterable[str], y: Iterable[float], color: str, dash: str, hover_texts: Iterable[str]
) -> Trace:
    """Return a line series. `dash` is a Plotly dash style, such as `solid` or `dot`."""
    return {
        **_build_trace(name, x, y, hover_texts),
        "type": "scatter",
        "mode": "lines",
        "line": {"color": color, "width": 2, "dash": dash},
    }


def build_figure(traces: list[Trace], unit: AxisUnit, x_axis: dict[str, Any]) -> Figure:
    """Return a figure with stacked bars and the shared layout. `x_axis` has additional Plotly axis options."""
    max_y = max((y for trace in traces for y in trace["y"] if y), default=0)
    layout = {
        "barmode": "stack",
        "bargap": 0.35,
        "font": {"size": 11.5, "color": "var(--muted)"},
        "hovermode": "x unified",
        "hoverlabel": {
            "bgcolor": "var(--surface)",
            "bordercolor": "var(--border-strong)",
            "font": {"color": "var(--text)", "size": 12},
            "namelength": -1,
        },
        "showlegend": False,  # the page renders an HTML legend, which wraps like text
        "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
        "paper_bgcolor": "transparent",
        "plot_bgcolor": "transparent",
        "xaxis": {
            **_AXIS_DEFAULTS,
            "showgrid": False,
            "linecolor": "var(--border-strong)",
            "showspikes": False,
            **x_axis,
        },
        "yaxis": {
            **_AXIS_DEFAULTS,
            **_build_y_tick_options(unit, max_y),
            "gridcolor": "var(--border)",
            "rangemode": "tozero",
            "nticks": 6,
        },
    }
    return {"data": traces, "layout": layout}


def build_legend(figure: Figure) -> list[LegendEntry]:
    return [
        LegendEntry(color=(trace.get("marker") or trace["line"])["color"], name=unescape(trace["name"]))
        for trace in figure["data"]
    ]


def _build_trace(name: str, x: Iterable[str], y: Iterable[float | None], hover_texts: Iterable[str] | None) -> Trace:
    trace: Trace = {"name": _escape_label(name), "x": list(x), "y": list(y)}
    if hover_texts is not None:
        trace["hovertext"] = [text and _escape_label(text) for text in hover_texts]
        trace["hovertemplate"] = "%{hovertext}"
    return trace


def _build_y_tick_options(unit: AxisUnit, max_y: float) -> dict[str, Any]:
    if unit == "usd":
        show_cents = 0.05 <= max_y < 5
        return {"tickformat": "$,.2f" if show_cents else "$,~r"}
    if max_y < 5:  # avoid fractional ticks on a count
        return {"tickformat": "~s", "dtick": 1}
    return {"tickformat": "~s"}


def _escape_label(text: str) -> str:
    """Truncate and escape `text`, because Plotly parses labels as a subset of HTML that includes links."""
    if len(text) > MAX_LABEL_LENGTH:
        text = text[: MAX_LABEL_LENGTH - 1] + "…"
    return escape(text, quote=False)
