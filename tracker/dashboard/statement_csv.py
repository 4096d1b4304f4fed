"""A statement as CSV, for its page and for the API."""

from collections.abc import Iterable

from django.http import StreamingHttpResponse
from django.utils.text import slugify
from ninja import Router

from runtab.core.money import to_usd
from tracker.accounts.api_keys import ApiRequest, read_key
from tracker.dashboard.csv_export import build_csv_response
from tracker.db.transactions import read_snapshot
from tracker.statements import services
from tracker.statements.api import get_statement_or_404
from tracker.statements.lines import Line
from tracker.statements.models import Statement
from tracker.statements.schemas import AmountsOut, serialize_amounts

_CSV_RESPONSES = {200: {"description": "OK", "content": {"text/csv": {"schema": {"type": "string"}}}}}

router = Router(tags=["statements"], auth=read_key)


@router.get("/statements/{int:statement_id}/csv", openapi_extra={"responses": _CSV_RESPONSES})
def get_statement_csv(request: ApiRequest, statement_id: int) -> StreamingHttpResponse:
    """Return every line as it was issued, with its adjustment since then and its current cost."""
    with read_snapshot():
        statement = get_statement_or_404(request, statement_id)
        return export_statement(statement, services.query_lines(request.auth.project, statement))


def export_statement(statement: Statement, lines: Iterable[Line]) -> StreamingHttpResponse:
    month = f"{statement.month:%Y-%m}"
    header = ["statement_month", *statement.dimensions, *AmountsOut.model_fields, "adjustment_usd", "current_cost_usd"]
    rows = (
        [
            month,
            *line.keys,
            *serialize_amounts(line.issued).values(),
            to_usd(line.adjustment.cost_nanos),
            to_usd(line.current.cost_nanos),
        ]
        for line in lines
    )
    dimensions = slugify(" ".join(statement.dimensions).replace("tag:", ""))
    return build_csv_response(f"{'statement' if statement.id else 'draft'}-{month}-{dimensions}", header, rows)
