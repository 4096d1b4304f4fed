import pytest

from tests.support.api import Api
from tracker.accounts.models import Project


def make_heartbeat(count, process="a" * 16, service="bot", what="content"):
    counts = [{"what": what, "reason": "no_room", "count": count}]
    return {"drops": {"process": process, "service": service, "counts": counts}}


def list_drops(api):
    return [{name: drop[name] for name in ("service", "what", "count")} for drop in api.get("/drops")["results"]]


def test_drop_counts_are_summed_over_processes_but_not_over_repeats(api):
    for count in (5, 9, 9, 5):
        api.post("/heartbeat", make_heartbeat(count))
    api.post("/heartbeat", make_heartbeat(1, process="b" * 16))
    api.post("/heartbeat", make_heartbeat(2, what="paid_steps"))
    assert list_drops(api) == [
        {"service": "bot", "what": "paid_steps", "count": 2},
        {"service": "bot", "what": "content", "count": 10},
    ]
    assert list_drops(Api(Project.objects.create(name="other"))) == []


def test_ingest_key_can_report_drops_but_not_read_them(project, api):
    ingest_api = Api(project, "ingest")
    ingest_api.post("/heartbeat", make_heartbeat(1, service="a\0b"))
    assert ingest_api.request("get", "/drops").status_code == 403
    assert list_drops(api) == [{"service": "a\ufffdb", "what": "content", "count": 1}]


def test_heartbeat_fields_are_optional(api):
    assert api.request("post", "/heartbeat", {}).status_code == 204


@pytest.mark.parametrize(
    "body",
    [
        make_heartbeat(-1),
        make_heartbeat(10**30),
        make_heartbeat(1, what="x"),
        make_heartbeat(1, service="\ud800"),
        {"trace_ids": ["x"]},
        {"trace_ids": ["a" * 32] * 5001},
    ],
)
def test_invalid_heartbeat_is_rejected(api, body):
    assert api.request("post", "/heartbeat", body).status_code == 422
    assert list_drops(api) == []
