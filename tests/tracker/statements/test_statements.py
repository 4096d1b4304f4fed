from datetime import UTC, datetime

import pytest
import time_machine

from tests.support.alerts import deliver_alerts, list_open_alerts
from tests.support.pages import get_page_url, parse_csv_rows, sign_in_as
from tests.support.steps import make_model_step, make_step_with_cost
from tracker.accounts.project_lock import get_project_state
from tracker.common.timestamps import to_us
from tracker.ledger.reprice import advance_repricings
from tracker.statements import schedules
from tracker.statements.models import Schedule

MAY = {"month": "2026-05", "group_by": "tag:team"}


def get_time_us(month, day, hour=12):
    return to_us(datetime(2026, month, day, hour, tzinfo=UTC))


def list_costs(statement):
    return [(*line["keys"], line["cost_usd"], line["adjustment"]["cost_usd"]) for line in statement["lines"]]


def send_due_reports(receiver):
    """Run the job until it has no work, and return the reports that the receiver then gets."""
    request_count = len(receiver.requests)
    while schedules.send_due_report():
        pass
    deliver_alerts()
    return [report for request in receiver.requests[request_count:] for report in request.alerts]


@pytest.fixture(autouse=True)
def clock(api):
    with time_machine.travel(datetime(2026, 6, 17, tzinfo=UTC), tick=False) as traveler:
        api.send(
            make_step_with_cost(3, tags=["team:core"], start_us=get_time_us(5, 10)),
            make_step_with_cost(2, start_us=get_time_us(5, 31, hour=23)),
            make_model_step(model="house", tags=["team:=1+1"], start_us=get_time_us(5, 1, hour=0)),
            make_step_with_cost(40, tags=["team:core"], start_us=get_time_us(6, 1, hour=0)),
        )
        yield traveler


@pytest.fixture
def channel_id(api, receiver):
    return api.post("/channels", {"kind": "webhook", "url": receiver.url, "min_severity": "critical"})["id"]


def test_issued_statement_keeps_its_figures_and_shows_late_steps_and_repricing(api):
    draft = api.get("/statements/draft", **MAY)
    issued = api.post("/statements", MAY)
    assert draft["id"] is None
    assert list_costs(issued) == list_costs(draft) == [("core", "3", "0"), ("", "2", "0"), ("=1+1", "0", "0")]
    assert (issued["cost_usd"], issued["totals"]["unpriced_calls"]) == ("5", 1)

    api.send(make_step_with_cost("0.5", tags=["team:web"], start_us=get_time_us(5, 20)))
    api.post("/prices", {"model": "house", "input_usd_per_million": 1000, "output_usd_per_million": 0})
    api.post("/prices/reprice")
    while advance_repricings():
        pass
    api.patch("/project", {"time_zone": "Asia/Tokyo"})
    response = api.request("post", "/statements", MAY)
    adjusted = response.json()
    assert (response.status_code, adjusted["id"], adjusted["cost_usd"]) == (200, issued["id"], "5")
    assert list_costs(adjusted) == [("core", "3", "0"), ("", "2", "0"), ("=1+1", "0", "1"), ("web", "0", "0.5")]
    assert (adjusted["totals"]["adjustment"]["cost_usd"], adjusted["adjusted_line_count"]) == ("1.5", 2)

    page = api.get(f"/statements/{issued['id']}", offset=1, limit=2)
    assert (page["lines"], page["next"]) == (adjusted["lines"][1:3], 3)
    rows = parse_csv_rows(api.request("get", f"/statements/{issued['id']}/csv"))
    assert [(row["tag:team"], row["cost_usd"], row["current_cost_usd"]) for row in rows[2:]] == [
        ("'=1+1", "0", "1"),
        ("web", "0", "0.5"),
    ]
    assert [statement["id"] for statement in api.get("/statements")["results"]] == [issued["id"]]
    assert api.get("/statements", offset=1) == {"results": [], "next": None}


def test_lines_are_ordered_by_day_before_cost(api):
    assert list_costs(api.get("/statements/draft", month="2026-05", group_by="tag:team, day")) == [
        ("=1+1", "2026-05-01", "0", "0"),
        ("core", "2026-05-10", "3", "0"),
        ("", "2026-05-31", "2", "0"),
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"month": "2026-06"}, "June 2026 has not ended"),
        ({"month": "05/2026"}, "must have the form 2026-12"),
        ({"group_by": "colour"}, "`group_by` takes"),
        ({"group_by": " "}, "must name a dimension"),
    ],
)
def test_invalid_statement_is_not_issued(api, fields, message):
    response = api.request("post", "/statements", MAY | fields)
    assert (response.status_code, api.get("/statements")["results"]) == (422, [])
    assert message in response.json()["detail"]


def test_schedule_issues_and_sends_each_month_once(api, project, receiver, channel_id, clock):
    api.post("/statements", MAY)
    api.send(make_step_with_cost("0.5", start_us=get_time_us(5, 20)))
    fields = {"kind": "monthly_statement", "group_by": "tag:team", "channel_id": channel_id}
    schedule = api.post("/report-schedules", fields)
    assert api.post("/report-schedules", fields) == schedule
    assert schedule["next_at"] == "2026-07-01T06:00:00Z"
    clock.move_to(datetime(2026, 7, 1, 5, 59, tzinfo=UTC))
    assert send_due_reports(receiver) == []

    clock.shift(60)
    stale_schedule = Schedule.objects.get()
    [report] = send_due_reports(receiver)
    assert report["title"] == "Statement for June 2026 by team: $40.00"
    assert report["detail"] == "core: $40.00\nAdjustment to May since it was issued: +$0.50"
    schedules._send_report(stale_schedule, get_project_state(project))  # a second worker that read it at the same time
    assert send_due_reports(receiver) == list_open_alerts(api) == []

    clock.move_to(datetime(2026, 9, 2, tzinfo=UTC))
    assert [report["facts"]["month"] for report in send_due_reports(receiver)] == ["2026-07", "2026-08"]
    api.delete(f"/channels/{channel_id}")
    assert api.get("/report-schedules")["results"] == []


def test_digest_compares_the_latest_week_with_the_one_before(api, receiver, channel_id, clock):
    api.post("/report-schedules", {"kind": "weekly_digest", "group_by": "tag:team", "channel_id": channel_id})
    api.post("/budgets", {"name": "core", "tag": "team:core", "period": "total", "limit_usd": 50})
    clock.move_to(datetime(2026, 6, 29, 7, tzinfo=UTC))
    api.send(
        make_step_with_cost(5, tags=["team:core"], start_us=get_time_us(6, 21)),
        make_step_with_cost(1, tags=["team:core"], start_us=get_time_us(6, 22)),
        make_step_with_cost(2, tags=["team:web\rforged"], start_us=get_time_us(6, 28)),
    )
    [report] = send_due_reports(receiver)
    assert report["title"] == "Week of Jun 22 by team: $3.00, -$2.00 from the week before"
    assert report["detail"].splitlines() == [
        "web forged: $2.00 (+$2.00)",
        "core: $1.00 (-$4.00)",
        "Budget at 98%: $50.00 in total for tag team:core (core)",
    ]


def test_statement_is_sent_on_request_once(api, receiver, channel_id):
    statement_id = api.post("/statements", MAY)["id"]
    for _ in range(2):
        api.post(f"/statements/{statement_id}/send", {"channel_id": channel_id})
    [report] = send_due_reports(receiver)
    assert report["url"].endswith(f"/statements/{statement_id}")
    assert report["detail"].endswith("1 unpriced, 0 estimated")


@pytest.mark.parametrize("group_by", ["day,tag:team", "month"])
def test_time_zone_change_adds_no_adjustment_to_a_statement_by_period(api, group_by):
    issued = api.post("/statements", {**MAY, "group_by": group_by})
    api.patch("/project", {"time_zone": "Asia/Tokyo"})
    assert list_costs(api.get(f"/statements/{issued['id']}")) == list_costs(issued)


def test_line_of_a_statement_by_day_links_to_the_runs_of_that_day(project):
    admin = sign_in_as(project)
    rows = admin.get(get_page_url("statement_draft", project, month="2026-05", group_by="day")).context["rows"]
    totals = [admin.get(url).context["run_totals"].totals for _, url in rows]
    assert [total.cost_nanos for total in totals] == [0, 3 * 10**9, 2 * 10**9]
