"""`runtab runs`: the runs that match some filters."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from runtab.cli import output
from runtab.cli.api_client import ApiClient, create_parser
from runtab.cli.filters import add_filter_options
from runtab.cli.output import Column

MAX_PAGE_SIZE = 500

_COLUMNS = [
    *map(Column, ("ID", "STARTED", "AGENT", "USER", "STATUS")),
    *(Column(header, is_numeric=True) for header in ("SECONDS", "TOKENS", "COST")),
]


def main(arguments: list[str]) -> None:
    parser = create_parser("runs", "Print runs, newest first. Times are in this machine's time zone.")
    add_filter_options(parser)
    parser.add_argument("--status", help="running, ok, error, cancelled, stopped or abandoned")
    parser.add_argument("--text", help="only runs whose content or errors contain this")
    parser.add_argument("--min-cost-usd", metavar="AMOUNT", help="only runs that cost at least this")
    parser.add_argument("--sort", help="started, cost, tokens or duration, highest first (default: started)")
    parser.add_argument("--limit", type=int, default=20, help="the maximum number of runs (default: 20)")
    params = vars(parser.parse_args(arguments))
    is_json = params.pop("json")
    page = _fetch_runs(params.pop("limit"), params)
    if is_json:
        output.print_json(page)
    elif page["results"]:
        output.print_table(_COLUMNS, map(_format_run, page["results"]))
        output.print_lines(output.list_cost_notes(page["results"]))
        if page["next"]:
            output.print_lines(["More runs match. Raise --limit to see them."])
    else:
        output.print_lines(["No run matches."])


def _fetch_runs(limit: int, params: Mapping[str, object]) -> dict[str, Any]:
    """Return up to `limit` runs as one page, whose `next` is the API's cursor of the rest."""
    client = ApiClient()
    runs: list[Any] = []
    cursor = None
    while True:
        page = client.get_json("/runs", {**params, "limit": min(limit - len(runs), MAX_PAGE_SIZE), "cursor": cursor})
        runs += page["results"]
        cursor = page["next"]
        if not cursor or len(runs) >= limit:
            return {**page, "results": runs}


def _format_run(run: Mapping[str, Any]) -> list[str]:
    return [
        run["id"],
        f"{datetime.fromisoformat(run['started_at']).astimezone():%Y-%m-%d %H:%M}",
        run["agent"],
        run["user"],
        run["status"],
        f"{run['duration_us'] / 10**6:,.1f}",
        f"{run['input_tokens'] + run['output_tokens']:,}",
        output.format_cost(run),
    ]
