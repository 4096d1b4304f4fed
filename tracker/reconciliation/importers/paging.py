"""Reads the paged daily buckets that OpenAI's and Anthropic's admin APIs return."""

import json
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

import urllib3

from tracker.reconciliation.statement import StatementError

REQUEST_TIMEOUT_S = 20
MAX_PAGES = 200


def iter_buckets(url: str, headers: Mapping[str, str], params: list[tuple[str, str]]) -> Iterator[dict[str, Any]]:
    """Yield the `data` of every page. An error never quotes the response, which can contain the key."""
    query = params
    for _ in range(MAX_PAGES):
        try:
            # A redirect is not followed, because it would send the key to another host.
            response = urllib3.request(
                "GET", url, fields=query, headers=headers, timeout=REQUEST_TIMEOUT_S, retries=False
            )
        except urllib3.exceptions.HTTPError as error:
            raise StatementError(f"The provider could not be reached ({type(error).__name__}).") from None
        if response.status in (401, 403):
            raise StatementError(f"The provider rejected the key (HTTP {response.status}). It must be an admin key.")
        if response.status != 200:
            raise StatementError(f"The provider responded with HTTP {response.status}.")
        page = json.loads(response.data, parse_float=Decimal)
        yield from page["data"]
        if not page.get("has_more"):
            return
        query = [*params, ("page", page["next_page"])]
    raise StatementError(f"The provider's report has over {MAX_PAGES} pages.")
