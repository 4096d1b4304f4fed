"""The Spend page, and the lists of agents, models and end users."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from django.http.response import HttpResponseBase
from django.shortcuts import render

from runtab.core.money import NANOS_PER_USD, to_usd
from tracker.common.schemas import Name
from tracker.common.timestamps import now_us
from tracker.dashboard.agent_states import load_agent_states
from tracker.dashboard.charts.colors import NEUTRAL_COLOR, assign_series_colors
from tracker.dashboard.charts.time_series import build_spend_chart
from tracker.dashboard.csv_export import USAGE_COLUMNS, build_csv_response, build_usage_cells
from tracker.dashboard.decorators import PageRequest, read_only_view
from tracker.dashboard.filter_controls import FilterField, build_filter_chips, build_tag_fields
from tracker.dashboard.formatting import choose_decimal_places
from tracker.dashboard.query_params import build_time_range_context, parse_query_params, parse_time_range
from tracker.dashboard.spend_table import FIELD_LABELS, SpendLinks, TableRow, format_group_name, get_field_label
from tracker.runs.dimension_filters import NO_VALUE
from tracker.usage.groups import NAME_FIELDS, PERIOD_FIELDS, Ranking, format_group_key, parse_group_by
from tracker.usage.insights.overview import AgentActivity, build_agent_activities
from tracker.usage.insights.spend import SpendQuery, SpendRow
from tracker.usage.params import PagedUsageParams
from tracker.usage.row_source import TAG_PREFIX
from tracker.usage.tags import list_narrow_tags, list_tag_keys

PAGE_SIZE = 50
MAX_TAG_SELECTS = 4
MIN_TOTAL_IN_CENTS_NANOS = 10 * NANOS_PER_USD  # from this total on, a table shows whole cents
PREFERRED_GROUPING = "tag:team"  # the default, in a project that has this key

_PERIODS = ("today", "7d", "this_month", "last_month")
_LIST_TITLES = {"agent": "Agents", "model": "Models", "user": "End users"}


class SpendPageParams(PagedUsageParams):
    q: Name = ""


class TagSelect(NamedTuple):
    key: str
    choices: dict[str, str]
    selected_tag: str


class SpendPage:
    """The period, filters and page number that a request selects."""

    def __init__(self, request: PageRequest) -> None:
        self.request = request
        self.params = parse_query_params(request, SpendPageParams)
        time_params, time_range = parse_time_range(request, default_period="this_month")
        self.time_context = build_time_range_context(time_params, time_range, _PERIODS)
        self.query = SpendQuery(request.project_state, time_range, self.params.build_filter())
        self.links = SpendLinks(self.query, self.params, self.time_context["time_query"])

    def rank_page(self, group_by: Sequence[str]) -> Ranking:
        return self.query.rank_groups(group_by, PAGE_SIZE, self.params.offset, self.params.q)

    def export_csv(self, group_by: Sequence[str]) -> HttpResponseBase:
        rows = (
            [
                *format_group_key(row.key, group_by, self.query.period.zone),
                *build_usage_cells(row.usage),
                "" if row.previous_cost_nanos is None else to_usd(row.previous_cost_nanos),
            ]
            for row in self.query.iterate_all_rows(group_by, self.params.q)
        )
        return build_csv_response("spend", [*group_by, *USAGE_COLUMNS, "previous_cost_usd"], rows)

    def build_context(self, group_by: Sequence[str], ranking: Ranking, rows: list[TableRow]) -> dict[str, Any]:
        """Return the context of the filters, the table and the page links."""
        offset = self.params.offset
        tag_selects = _build_tag_selects(self.request.project.id, self.params.tag)
        selected_tags = {select.selected_tag for select in tag_selects}
        fields = [FilterField(name, FIELD_LABELS[name], getattr(self.params, name)) for name in NAME_FIELDS]
        fields += build_tag_fields(tag for tag in self.params.tag if tag not in selected_tags)
        totals = self.query.sum_usage()
        places = choose_decimal_places(row.usage.cost_nanos for row in rows)
        return {
            **self.time_context,
            "rows": rows,
            "places": 2 if totals.cost_nanos >= MIN_TOTAL_IN_CENTS_NANOS else places,
            "previous_runs_url": self.links.build_previous_runs_url(),
            "search": self.params.q,
            "tag_selects": tag_selects,
            "filter_fields": fields,
            "chips": build_filter_chips(self.request.GET, fields),
            "run_filters": self.links.get_run_filters(),
            "column_labels": [get_field_label(field) for field in group_by],
            "shows_change": not any(field in PERIOD_FIELDS for field in group_by),
            "totals": totals,
            "previous_totals": self.query.sum_usage(self.query.period.get_previous_range()),
            "group_count": ranking.group_count,
            "first_number": offset + 1,
            "last_number": offset + len(ranking.keys),
            "previous_cursor": str(max(0, offset - PAGE_SIZE)) if offset else None,
            "next_cursor": str(offset + PAGE_SIZE) if offset + PAGE_SIZE < ranking.group_count else None,
        }


@read_only_view
def spend_report(request: PageRequest) -> HttpResponseBase:
    """Show spend by one or two dimensions. `?csv` exports every group."""
    page = SpendPage(request)
    tag_fields = [TAG_PREFIX + key for key in list_tag_keys(request.project.id)]
    default_field = PREFERRED_GROUPING if PREFERRED_GROUPING in tag_fields else "agent"
    # The form has a select for each dimension, and both may have the same value.
    group_by = parse_group_by(",".join(dict.fromkeys(request.GET.getlist("group_by")))) or [default_field]
    if "csv" in request.GET:
        return page.export_csv(group_by)

    query = page.query
    ranking = page.rank_page(group_by)
    series_field = next((field for field in group_by if field not in PERIOD_FIELDS), "provider")
    is_ranking_charted = group_by == [series_field] and not (page.params.offset or page.params.q)
    names = [name for (name,) in ranking.keys] if is_ranking_charted else query.list_costliest_names(series_field)
    spend = query.build_series(series_field, names)
    series_names = [series.name for series in spend.series if series.name is not None]
    colors = (
        request.palette.assign_chart_colors(series_names)
        if series_field == "agent"
        else assign_series_colors(series_names)
    )
    figure = build_spend_chart(
        request.project.id,
        query.period,
        spend,
        get_color=lambda name: colors[name],
        get_run_filters=lambda name: page.links.get_run_filters([series_field], [name]),
        get_label=lambda name: format_group_name(series_field, name),
    )

    def get_row_color(row: SpendRow) -> str:
        return colors.get(dict(zip(group_by, row.key, strict=True)).get(series_field, ""), NEUTRAL_COLOR)

    rows = [page.links.build_row(group_by, row, get_row_color(row)) for row in query.build_rows(group_by, ranking.keys)]
    is_under_way = query.period.since_us <= now_us() < query.period.until_us
    context = {
        **page.build_context(group_by, ranking, rows),
        "figure": figure,
        "shows_forecast": is_under_way,
        "forecast_nanos": query.forecast_month_end() if is_under_way else None,
        "name_choices": FIELD_LABELS,
        "tag_choices": {
            field: get_field_label(field) for field in (*tag_fields, *group_by) if field not in FIELD_LABELS
        },
        "first_field": group_by[0],
        "second_field": "".join(group_by[1:]),
    }
    return render(request, "dashboard/spend.html", context)


@read_only_view
def name_list(request: PageRequest, field: str) -> HttpResponseBase:
    """List the values of `field` whose names contain `?q=`, by cost. `?csv` exports them all."""
    page = SpendPage(request)
    if "csv" in request.GET:
        return page.export_csv([field])
    activities: Sequence[AgentActivity] = ()
    if field == "agent" and not page.query.filters.get_conditions():
        ranking = _rank_all_agents(page)
        activities = build_agent_activities(page.query, [name for (name,) in ranking.keys])
        rows = [SpendRow((agent.name,), agent.usage, agent.previous_cost_nanos) for agent in activities]
    else:
        ranking = page.rank_page([field])
        rows = page.query.build_rows([field], ranking.keys)
    table_rows = [page.links.build_row([field], row, "var(--accent)") for row in rows]
    context = {
        **page.build_context([field], ranking, table_rows),
        "title": _LIST_TITLES[field],
        "field": field,
        "rows_with_activities": list(zip_longest(table_rows, activities)),
        "shows_runs": bool(activities),
        "agent_states": load_agent_states(request.project.id) if field == "agent" else None,
    }
    return render(request, "dashboard/name_list.html", context)


def _rank_all_agents(page: SpendPage) -> Ranking:
    """Return a page of the agents that have usage, followed by those that have none, such as suspended ones."""
    keys, _ = page.query.rank_groups(["agent"], limit=None)
    keys += sorted(set(page.request.project.agents.values_list("name")).difference(keys))
    search = page.params.q.casefold()
    keys = [key for key in keys if search in key[0].casefold()]
    return Ranking(keys[page.params.offset :][:PAGE_SIZE], len(keys))


def _build_tag_selects(project_id: int, active_tags: Sequence[str]) -> list[TagSelect]:
    selects = []
    for key, values in list_narrow_tags(project_id, MAX_TAG_SELECTS).items():
        choices = {f"{key}:{value}": f"{key}: {value}" for value in (*values, NO_VALUE)}
        selects.append(TagSelect(key, choices, next((tag for tag in active_tags if tag in choices), "")))
    return selects
