"""`runtab budgets`, which lists budgets, and `runtab budgets apply`, which makes them match a file."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from runtab.cli import output
from runtab.cli.api_client import ApiClient, InvalidRequestError, create_parser
from runtab.cli.budget_file import read_budget_file
from runtab.cli.output import Column
from runtab.core.money import format_amount, to_nanos

_COLUMNS = [
    Column("ID", is_numeric=True),
    *map(Column, ("NAME", "BUDGET", "ACTION")),
    *(Column(header, is_numeric=True) for header in ("SPENT", "HELD", "LEFT")),
    Column("NOTES"),
]
_OPERATION_SYMBOLS = {"create": "+", "update": "~", "delete": "-"}


def main(arguments: list[str]) -> None:
    parser = create_parser("budgets", "List the budgets, or make them match a TOML file.")
    parser.add_argument("command", nargs="?", choices=["list", "apply"], default="list", help="default: list")
    parser.add_argument("file", nargs="?", help="for apply: a file with one [budgets.NAME] table for each budget")
    parser.add_argument("--dry-run", action="store_true", help="for apply: print the difference, and change nothing")
    parser.add_argument("--prune", action="store_true", help="for apply: delete named budgets that the file omits")
    parser.add_argument("--search", metavar="TEXT", help="for list: only budgets whose name or scope contains this")
    options = parser.parse_intermixed_args(arguments)
    if options.command == "list":
        if options.file or options.dry_run or options.prune:
            parser.error("a file, --dry-run and --prune need the command `apply`")
        _list_budgets(options.search, is_json=options.json)
    elif not options.file or options.search:
        parser.error("`apply` needs a file, and takes no --search")
    else:
        _apply_file(options.file, dry_run=options.dry_run, prune=options.prune, is_json=options.json)


def _list_budgets(search_text: str | None, *, is_json: bool) -> None:
    page = ApiClient().get_json("/budgets", {"q": search_text})
    if is_json:
        output.print_json(page)
    elif page["results"]:
        output.print_table(_COLUMNS, map(_format_budget, page["results"]))
    else:
        output.print_lines(["No budget matches." if search_text else "The project has no budgets."])


def _format_budget(budget: Mapping[str, Any]) -> list[str]:
    unit = budget["unit"]
    amounts = [to_nanos(budget[field]) if unit == "usd" else budget[field] for field in ("spent", "held", "left")]
    notes = [f"Overrides {budget['overrides']}."] if budget["overrides"] else []
    notes += [condition["message"] for condition in budget["conditions"]]
    return [
        str(budget["id"]),
        "" if budget["name"] == budget["description"] else budget["name"],
        budget["description"],
        budget["action"],
        *(format_amount(amount, unit) for amount in amounts),
        " ".join(notes),
    ]


def _apply_file(path: str, *, dry_run: bool, prune: bool, is_json: bool) -> None:
    file = read_budget_file(path)
    try:
        result = ApiClient().post_json("/budgets/apply", {"budgets": file.budgets, "dry_run": dry_run, "prune": prune})
    except InvalidRequestError as error:
        messages = [f"{file.describe_location(keys)}: {message}" for keys, message in error.problems]
        raise InvalidRequestError([([], message) for message in (*messages, "nothing was changed.")]) from None
    if is_json:
        output.print_json(result)
    else:
        output.print_lines(_describe_result(result))


def _describe_result(result: Mapping[str, Any]) -> Iterator[str]:
    for change in result["changes"]:
        yield f"{_OPERATION_SYMBOLS[change['operation']]} {change['name']}: {change['description']}"
        for field, values in change["fields"].items():
            old_text, new_text = (json.dumps(values[key], ensure_ascii=False) for key in ("old", "new"))
            yield (
                f"    {field}: {old_text} -> {new_text}"
                if change["operation"] == "update"
                else f"    {field}: {new_text}"
            )
    counts = Counter(change["operation"] for change in result["changes"])
    unchanged = f"{len(result['unchanged'])} unchanged"
    if not counts:
        yield f"No changes: {unchanged}."
    elif result["dry_run"]:
        planned = ", ".join(f"{counts[operation]} to {operation}" for operation in _OPERATION_SYMBOLS)
        yield f"Dry run: {planned}, {unchanged}. Nothing was changed."
    else:
        yield f"{', '.join(f'{counts[operation]} {operation}d' for operation in _OPERATION_SYMBOLS)}, {unchanged}."
    if result["undeclared"]:
        yield f"Not in the file, and kept without --prune: {', '.join(result['undeclared'])}"
