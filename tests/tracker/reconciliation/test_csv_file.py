from datetime import UTC, date
from zoneinfo import ZoneInfo

import pytest

from tracker.reconciliation.importers.csv_file import MAX_FILE_BYTES, parse_statement
from tracker.reconciliation.statement import StatementError

EXPECTED_COSTS = {
    date(2026, 11, 12): {"gpt-4o": {"other": 1_234_500_000_000}},
    date(2026, 11, 13): {},
    date(2026, 11, 14): {"gpt-4o": {"other": -1_250_000_000}},
}


def parse_text(text, zone=UTC):
    return parse_statement(text.encode(), zone)


@pytest.mark.parametrize(
    "text",
    [
        "date,model,cost_usd\n2026-11-12,gpt-4o,1234.5\n2026-11-14,gpt-4o,-1.25\n",
        '\ufeffDate,Model,Cost (USD)\r\n11/12/2026,GPT-4o,"$1,234.50"\r\n11/14/2026,gpt-4o,($1.25)\r\n',
        "sep=;\nDate;Model;Amount\n12.11.2026;gpt-4o;1.234,50\n14.11.2026;gpt-4o;-1,250\n",
        "November costs\n\nday\tmodel\tcost\n12/11/26\tgpt-4o\t1.2345E+03\n\t\t\n14/11/26\tgpt-4o\t\u22121.25\n",
        "date,model,cost\n46338,gpt-4o,1234.5\n46340,gpt-4o,-1.25\nTotal,,1233.25\nExported from the console\n",
        'date, model, cost\n"Nov 12, 2026", gpt-4o, 1000\n12-Nov-2026, gpt-4o, 234.5\n2026/11/14, gpt-4o, -1.25',
    ],
)
def test_spreadsheet_formats_give_the_same_costs(text):
    assert parse_text(text).costs == EXPECTED_COSTS


def test_openai_export_gives_costs_and_tokens_by_type():
    statement = parse_text(
        "start_time,end_time,start_time_iso,end_time_iso,amount_value,amount_currency,quantity,quantity_unit,line_item\n"
        '1794441600,1794528000,2026-11-12T00:00:00,,0.25,usd,100000,tokens,"gpt-4o-2024-08-06, input"\n'
        '1794441600,1794528000,2026-11-12T00:00:00,,0.125,usd,100,1000_tokens,"gpt-4o-2024-08-06, cached input"\n'
        "1794441600,1794528000,2026-11-12T00:00:00,,0.01,usd,1,,web search tool calls\n"
        "1794528000,1794614400,2026-11-13T00:00:00,,,,,,\n"
    )
    model_costs = {"input": 250_000_000, "cache_read": 125_000_000}
    assert statement.costs == {
        date(2026, 11, 12): {"gpt-4o-2024-08-06": model_costs, "": {"other": 10_000_000}},
        date(2026, 11, 13): {},
    }
    assert statement.tokens[date(2026, 11, 12)] == {"gpt-4o-2024-08-06": {"input": 100_000, "cache_read": 100_000}}


def test_timestamp_with_an_offset_gives_its_day_in_the_provider_time_zone():
    statement = parse_text("date,cost\n2026-11-12T03:00:00Z,1\n2026-11-12 03:00,2", ZoneInfo("America/Los_Angeles"))
    assert statement.costs == {
        date(2026, 11, 11): {"": {"other": 10**9}},
        date(2026, 11, 12): {"": {"other": 2 * 10**9}},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("date,cost\n", "no rows"),
        ("date,cost\n01/02/2026,1", "Line 2: Column 'date': '01/02/2026' may have the day or the month first"),
        ("date,cost\nNov 2026,1", "Line 2: Column 'date': 'Nov 2026' is not a date"),
        ("date,cost\n2026-11-12,1\n,2", "Line 3: Column 'date': '' is not a date"),
        ("date;cost\n2026-11-12;1,234", "Line 2: Column 'cost': '1,234' may have a decimal or a thousands separator"),
        ("date,cost\n2026-11-12,1,50", "Line 2 has 3 cells"),
        ("date,cost\n2026-11-12,€5", "'€5' is not a number"),
        ("date,cost\n2026-11-12,1e400", "Line 2: A cost must be at most"),
        ("date,cost,currency\n2026-11-12,5,EUR", "Line 2: The currency must be USD, got 'EUR'"),
        ("date,cost,Cost\n2026-11-12,5,6", "the column 'cost' twice"),
        ("date,cost\n2016-11-12,5\n2026-11-12,5", "at most 800 days"),
        pytest.param("x" * (MAX_FILE_BYTES + 1), "over 16 MiB", id="oversized"),
    ],
)
def test_invalid_or_ambiguous_file_is_rejected_with_its_cause(text, message):
    with pytest.raises(StatementError, match=message):
        parse_text(text)


def test_daily_total_row_is_not_a_charge():
    statement = parse_text("date,model,cost\n2026-11-12,gpt-4o,5\n2026-11-12,Total,5")
    assert statement.costs == {date(2026, 11, 12): {"gpt-4o": {"other": 5 * 10**9}}}
