"""Requests to the tracker's API, and the options that every client command has."""

import json
import sys
from argparse import ArgumentParser
from collections.abc import Mapping
from typing import Any, NoReturn
from urllib.parse import urlencode

from runtab.cli.output import escape_text
from runtab.config import DEFAULT_URL, get_setting, normalize_url
from runtab.transport import Transport, TransportError

REQUEST_TIMEOUT_S = 120


class InvalidRequestError(SystemExit):
    """A 422 response. `problems` has the location and the message of each. Uncaught, it exits with all of them."""

    def __init__(self, problems: list[tuple[list[Any], str]]) -> None:
        lines = [
            f"{'.'.join(map(str, location))}: {message}" if location else message for location, message in problems
        ]
        super().__init__("\n".join(f"runtab: {escape_text(line)}" for line in lines))
        self.problems = problems


def create_parser(command: str, description: str) -> ArgumentParser:
    parser = ArgumentParser(
        prog=f"runtab {command}",
        description=description,
        epilog=f"The tracker is RUNTAB_URL (default {DEFAULT_URL}), and the key is RUNTAB_API_KEY.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    return parser


def exit_with_error(message: str) -> NoReturn:
    sys.exit(f"runtab: {escape_text(message)}")


class ApiClient:
    """A client of the tracker that the environment names. A failed request exits the process with its cause."""

    def __init__(self) -> None:
        api_key = get_setting("api_key", None, "RUNTAB_API_KEY")
        if not api_key:
            exit_with_error("RUNTAB_API_KEY is not set. `runtab create-key --scope read` creates a key.")
        url = normalize_url(get_setting("url", None, "RUNTAB_URL") or DEFAULT_URL)
        if not url:
            exit_with_error("RUNTAB_URL must have the form http://host:port.")
        self._transport = Transport(url, api_key)

    def get_json(self, path: str, params: Mapping[str, object]) -> Any:
        """GET `path`. Parameters that are None are omitted, and a list repeats its parameter."""
        query = urlencode(
            {name: value for name, value in params.items() if value is not None},
            doseq=True,
            encoding=sys.getfilesystemencoding(),
            errors=sys.getfilesystemencodeerrors(),
        )
        return self._send_request("GET", f"{path}?{query}", None)

    def post_json(self, path: str, body: object) -> Any:
        return self._send_request("POST", path, json.dumps(body, default=str).encode())

    def _send_request(self, method: str, path: str, body: bytes | None) -> Any:
        url = self._transport.url
        try:
            status, content = self._transport.request(method, path, body, REQUEST_TIMEOUT_S)
        except TransportError as error:
            exit_with_error(f"cannot reach the tracker at {url} ({error}). Check RUNTAB_URL.")
        if not isinstance(content, dict):
            exit_with_error(f"found no tracker at {url} (HTTP {status}). Check RUNTAB_URL.")
        if status == 200:
            return content
        detail = content.get("detail", "")
        if status == 422 and isinstance(detail, list):
            # A location begins with the part of the request: `query`, or `body` and the name of its parameter.
            raise InvalidRequestError(
                [
                    (item["loc"][2 if item["loc"][0] == "body" else 1 :], item["msg"].removeprefix("Value error, "))
                    for item in detail
                ]
            )
        if status == 401:
            exit_with_error(f"the tracker at {url} does not accept RUNTAB_API_KEY (HTTP 401).")
        exit_with_error(f"{detail} (HTTP {status})")
