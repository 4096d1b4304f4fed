from tests.support.pages import parse_csv_rows
from tracker.dashboard.csv_export import build_csv_response


def test_formulas_are_escaped_for_every_list_separator():
    cells = ["=a", " +a", "@a", "-a", "a;=b", "a\t=b", "-1.5", "a-b", "é"]
    rows = parse_csv_rows(build_csv_response("cells", ["cell"], ([cell] for cell in cells)))
    assert [row["cell"] for row in rows] == ["'=a", "' +a", "'@a", "'-a", "a;'=b", "a\t'=b", "-1.5", "a-b", "é"]
