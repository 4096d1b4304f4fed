"""Content expiry, and deletion on request."""

import pytest

from tests.support.api import Api
from tests.support.steps import as_running, make_agent_step, make_model_step, make_tool_step
from tracker.accounts.models import Project
from tracker.common.timestamps import DAY_US, now_us
from tracker.ledger.verify import find_mismatches
from tracker.operations import retention
from tracker.runs.content import decompress_content
from tracker.runs.models import Content, Step


def send_run(api, marker, days_ago=0, parent=None, **fields):
    run = make_agent_step(
        "bot", parent, start_us=now_us() - days_ago * DAY_US - 10**7, input=f"input {marker}", **fields
    )
    api.send(as_running(run))
    failure = make_tool_step(run, status="error", error_type="Timeout", error_message=f"error {marker}")
    api.send(run, make_model_step(run, output=f"output {marker}"), failure)
    return run


def get_stored_markers():
    """Return the markers of the runs whose text is still stored, and assert that none is only partly stored."""
    texts = [
        text
        for row in Content.objects.all()
        for step in decompress_content(row.data).values()
        for text in step.values()
    ]
    texts += Step.objects.exclude(error_message="").values_list("error_message", flat=True)
    markers = {text.split()[1] for text in texts}
    assert set(texts) == {f"{field} {marker}" for marker in markers for field in ("input", "output", "error")}
    return markers


def get_spend_reports(api):
    return api.get("/usage", group_by="user"), api.get("/budgets"), list(find_mismatches())


def test_content_does_not_expire_by_default(api):
    send_run(api, "ancient", days_ago=4000)
    assert retention.delete_expired_content() is False
    assert get_stored_markers() == {"ancient"}


def test_expired_content_is_deleted_in_batches_without_changing_spend(api, monkeypatch):
    monkeypatch.setattr(retention, "DELETE_BATCH_SIZE", 2)
    api.post("/budgets", {"period": "total", "limit_usd": "1"})
    send_run(Api(Project.objects.create(name="other")), "elsewhere", days_ago=31)
    send_run(api, "recent", days_ago=29)
    retained_bytes = api.get("/project")["content_bytes"]
    for _ in range(3):
        send_run(api, "old", days_ago=31)
    before = get_spend_reports(api)
    chunk_count = Content.objects.count()
    assert api.patch("/project", {"retention_days": 30})["content_bytes"] > retained_bytes > 0

    assert retention.delete_expired_content() is True
    assert Content.objects.count() == chunk_count - 2
    while retention.delete_expired_content():
        pass
    assert get_stored_markers() == {"recent", "elsewhere"}
    assert api.get("/project")["content_bytes"] == retained_bytes
    assert get_spend_reports(api) == before


def test_deleting_run_content_retains_its_steps(api):
    run = send_run(api, "secret")
    send_run(api, "retained")
    before = get_spend_reports(api)
    assert Api(Project.objects.create(name="other")).delete(f"/content?run={run['trace_id']}") == {"runs": 0}

    assert api.delete(f"/content?run={run['trace_id'].upper()}") == {"runs": 1}
    assert get_stored_markers() == {"retained"}
    assert get_spend_reports(api) == before
    assert len(api.get(f"/runs/{run['trace_id']}")["steps"]) == 3


def test_deleting_user_content_retains_that_of_other_users_in_shared_runs(api):
    send_run(Api(Project.objects.create(name="other")), "namesake", user="acme")
    send_run(api, "nobody")
    send_run(api, "alone", user="acme")
    send_run(api, "guest-of-acme", user="globex", parent=send_run(api, "host", user="acme"))
    send_run(api, "guest", user="acme", parent=send_run(api, "host-of-acme", user="globex"))
    before = get_spend_reports(api)

    assert api.delete("/content?user=acme") == {"runs": 3}
    assert get_stored_markers() == {"namesake", "nobody", "guest-of-acme", "host-of-acme"}
    assert get_spend_reports(api) == before


def test_deleting_user_content_rewrites_a_shared_chunk(api):
    batch = make_agent_step("batch")
    acme_step, globex_step = (make_model_step(batch, user=user, input=f"for {user}") for user in ("acme", "globex"))
    api.send(batch, acme_step, globex_step)

    api.delete("/content?user=acme")
    row = Content.objects.get()
    assert decompress_content(row.data) == {globex_step["id"]: {"input": "for globex"}}
    assert row.size == len(row.data)


@pytest.mark.parametrize("query", ["", "user=%20", "user=a&run=b"])
def test_content_deletion_requires_exactly_one_target(api, query):
    send_run(api, "retained")
    assert api.request("delete", f"/content?{query}").status_code == 422
    assert api.delete("/content?user=%00") == {"runs": 0}
    assert get_stored_markers() == {"retained"}
