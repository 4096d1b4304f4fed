"""`runtab usage`: calls, tokens and cost, in total or by one or two dimensions."""

from collections.abc import Mapping
from typing import Any

from runtab.cli import output
from runtab.cli.api_client import ApiClient, create_parser
from runtab.cli.filters import add_filter_options
from runtab.cli.output import Column

MAX_PAGE_SIZE = 10_000  # the tracker ranks every group again for each page

_COUNT_HEADERS = {
    "model_calls": "MODEL CALLS",
    "tool_calls": "TOOL CALLS",
    "input_tokens": "INPUT TOKENS",
    "output_tokens": "OUTPUT TOKENS",
}


def main(arguments: list[str]) -> None:
    parser = create_parser("usage", "Print calls, tokens and cost.")
    parser.add_argument(
        "--group-by",
        "--by",
        default="agent",
        metavar="DIMENSIONS",
        help="one or two of agent, model, provider, tool, user, day, month and tag:KEY, with a comma (default: agent)",
    )
    add_filter_options(parser)
    parser.add_argument("--provider", help="only this provider")
    parser.add_argument("--tool", help="only this tool")
    params = vars(parser.parse_args(arguments))
    is_json = params.pop("json")
    report = _fetch_report(params)
    if is_json:
        output.print_json(report)
    else:
        _print_report(report, [dimension.strip() for dimension in params["group_by"].split(",")])


def _fetch_report(params: Mapping[str, object]) -> Any:
    """Return the report with the groups of every page."""
    client = ApiClient()
    params = {**params, "limit": MAX_PAGE_SIZE}
    report = client.get_json("/usage", params)
    while report["next"]:
        page = client.get_json("/usage", {**params, "cursor": report["next"]})
        report["groups"] += page["groups"]
        report["next"] = page["next"]
    return report


def _print_report(report: Mapping[str, Any], dimensions: list[str]) -> None:
    columns = [Column(dimension.removeprefix("tag:").upper()) for dimension in dimensions]
    columns += [Column(header, is_numeric=True) for header in (*_COUNT_HEADERS.values(), "COST")]
    rows = [[*(key or "(none)" for key in group["keys"]), *_format_usage(group)] for group in report["groups"]]
    if report["ungrouped"]["model_calls"] or report["ungrouped"]["tool_calls"]:
        rows.append(["(tools)" if dimensions == ["model"] else "(models)", *_format_usage(report["ungrouped"])])
    rows.append(["Total", *[""] * (len(dimensions) - 1), *_format_usage(report["totals"])])
    output.print_table(columns, rows)
    output.print_lines(output.list_cost_notes([report["totals"]]))


def _format_usage(usage: Mapping[str, Any]) -> list[str]:
    return [*(f"{usage[field]:,}" for field in _COUNT_HEADERS), output.format_cost(usage)]
