"""Erasure of end users, and of every copy of deleted content."""

import json
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from unittest.mock import ANY

import pytest
from django.core.management import CommandError, call_command
from django.db import connection

from tests.support.alerts import deliver_alerts, evaluate_alerts
from tests.support.api import Api
from tests.support.database_dump import find_in_files, find_in_tables
from tests.support.forms import find_form
from tests.support.holds import create_blocking_budget, request_hold
from tests.support.pages import get_page_url, sign_in_as
from tests.support.segments import build_segments
from tests.support.steps import as_running, make_agent_step, make_model_step, make_tool_step
from tracker.accounts.models import Project
from tracker.alerts.models import Alert
from tracker.common.timestamps import DAY_US, now_us, to_us
from tracker.ledger.verify import find_mismatches
from tracker.operations import deleted_bytes, retention
from tracker.operations.erasure import history, services
from tracker.operations.models import Erasure
from tracker.runs.labels import LabelSetField
from tracker.runs.models import Step
from tracker.savings.jobs import analyze_outdated_days
from tracker.usage import tags as tag_register
from tracker.usage.rollups import merge_pending_deltas

pytestmark = pytest.mark.slow

USER = "zoë.quill@example.com"
OTHER_USER = "bystander"
LAST_MONTH_US = to_us(datetime(2026, 10, 5, tzinfo=UTC))


@pytest.fixture(autouse=True)
def fixed_clock(time_machine):
    time_machine.move_to("2026-11-18 12:00 +0000", tick=False)
    return time_machine


def populate_user(api, user):
    """Put the id of `user` in every kind of record, with content that contains `private-` and that id."""
    content = f"private-{user}"
    key = api.post("/keys", {"user": user, "name": f"for {user}"})
    api.delete(f"/budgets/{api.post('/budgets', {'user': user, 'period': 'month', 'limit_usd': '9'})['id']}")
    default_id = api.get("/budgets")["results"][0]["id"]
    exception = {"name": f"{user}-daily", "user": user, "period": "day", "limit_usd": "0.002", "overrides": default_id}
    api.patch(f"/budgets/{api.post('/budgets', exception)['id']}", {"limit_usd": "0.003"})
    for start_us in (LAST_MONTH_US, now_us() - 10**7):
        root = make_agent_step(user=user, conversation=f"chat-{user}", start_us=start_us, input=content, tags=["a:b"])
        sub_agent = make_agent_step("helper", root)
        api.send(as_running(root))
        api.send(root, sub_agent, make_model_step(sub_agent, output=content), make_tool_step(root, input=content))
        merge_pending_deltas()
    shared_root = make_agent_step("batch", user="host", input="shared")
    stopped_root = make_agent_step(f"stopped {len(user)}", user=user, status="stopped", error_message=content)
    api.send(shared_root, make_model_step(shared_root, user=user, input=content), stopped_root)

    assert request_hold(api, make_model_step(agent="held", user=user))["status"] == "granted"
    approval_id = request_hold(api, make_model_step(agent="paused", user=user))["approval_id"]
    evaluate_alerts()
    api.post(f"/approvals/{approval_id}/grant", {"amount": "1"})
    context_path = f"/contexts?trace_id={root['trace_id']}&span_id={root['id']}"
    assert api.request("post", context_path, {"agents": ["bot"], "limits": [], "user": user}).status_code < 300
    return key


def populate_project(api, receiver, *users):
    channel = api.post("/channels", {"kind": "webhook", "url": receiver.url})
    api.post("/budgets", {"user": "*", "period": "day", "limit_usd": "0.001"})
    api.post("/budgets", {"user": "*", "period": "total", "limit_usd": "0.01"})
    api.post("/budgets", {"period": "run", "limit_usd": "0.004"})
    create_blocking_budget(api, "5", agent="held", user="*")
    create_blocking_budget(api, "0.001", agent="paused", user="*", action="pause")
    for user in users:
        populate_user(api, user)
    build_segments(api.project, LAST_MONTH_US - DAY_US, LAST_MONTH_US + DAY_US)
    statement = api.post("/statements", {"month": "2026-10", "group_by": "agent,user"})
    api.post(f"/statements/{statement['id']}/send", {"channel_id": channel["id"]})
    evaluate_alerts()
    deliver_alerts()
    analyze_outdated_days()


def get_totals(api):
    statement_id = api.project.statements.get().id
    return {
        "by user": api.get_groups("user"),
        "by model": api.get("/usage", group_by="model"),
        "by agent": api.get("/usage", group_by="agent"),
        "statement": sorted(map(json.dumps, api.get(f"/statements/{statement_id}")["lines"])),
        "budgets": [(budget["id"], budget["spent"], budget["held"]) for budget in api.get("/budgets")["results"]],
        "conversations": sorted(api.project.conversation_set.values_list("run_count", "cost_nanos")),
    }


def restore_id(totals, pseudonym, user):
    totals["by user"][user] = totals["by user"].pop(pseudonym)
    totals["statement"] = sorted(line.replace(pseudonym, json.dumps(user)[1:-1]) for line in totals["statement"])
    return totals


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("max_vacuum_bytes", [0, deleted_bytes.MAX_VACUUM_BYTES])
def test_erased_id_and_content_are_in_no_table_or_file(api, receiver, monkeypatch, max_vacuum_bytes):
    monkeypatch.setattr(deleted_bytes, "MAX_VACUUM_BYTES", max_vacuum_bytes)
    user = f"{max_vacuum_bytes}{USER}"
    populate_project(api, receiver, OTHER_USER, user)
    totals = get_totals(api)
    other_user_columns = find_in_tables(OTHER_USER)
    expected_tables = """
        runs_run runs_step runs_runuser runs_conversation runs_content usage_usagedelta usage_rollup budgets_budget
        budgets_budgetversion budgets_counter budgets_hold budgets_approval budgets_publishedcontext alerts_alert
        alerts_occurrence audit_auditentry statements_statement accounts_apikey columnar_column
    """
    assert {column.split(".")[0] for column in find_in_tables(user)} >= set(expected_tables.split())

    erasure = api.post("/erasures", {"user": f" {user} "})
    assert (erasure["runs"], erasure["finished"]) == (4, True)
    assert find_in_tables(user) == set()
    assert find_in_files(user) == set()
    assert find_in_tables(OTHER_USER) >= other_user_columns - {"columnar_column.strings_json", "usage_usagedelta.user"}
    assert restore_id(get_totals(api), erasure["pseudonym"], user) == totals
    assert list(find_mismatches()) == []
    assert evaluate_alerts() == []
    assert erasure["pseudonym"] in api.get("/audit", category="project")["results"][0]["summary"]

    api.send(make_model_step(user=erasure["pseudonym"], model="gpt-4o-mini", input_tokens=1, output_tokens=1))
    assert evaluate_alerts() == []  # its thresholds are still known to have been reported
    assert api.post("/erasures", {"user": user}) == {"pseudonym": None, "runs": 0, "finished": True, "vacuum_due": ANY}


def test_job_finishes_an_erasure_and_every_total_is_right_throughout(api, receiver, monkeypatch, fixed_clock):
    monkeypatch.setattr(services, "REQUEST_TIMEOUT_S", -1)
    monkeypatch.setattr(history, "RUN_BATCH_SIZE", 2)
    monkeypatch.setattr(history, "STEP_BATCH_SIZE", 3)
    populate_project(api, receiver, USER)
    totals = get_totals(api)
    response = api.request("post", "/erasures", {"user": USER})
    assert response.status_code == 202
    assert api.post("/erasures", {"user": USER})["pseudonym"] == response.json()["pseudonym"]
    assert not services.advance_erasures()

    fixed_clock.shift(timedelta(minutes=1))
    while services.advance_erasures():
        assert list(find_mismatches()) == []
        assert evaluate_alerts() == []
    assert find_in_tables(USER) == set()
    assert restore_id(get_totals(api), response.json()["pseudonym"], USER) == totals


@pytest.mark.parametrize(("user", "other_user"), [("1", "1 0"), ("day", "day-2"), ("ann marie", "jo ann marie")])
def test_erasure_changes_no_other_id_amount_or_project(api, receiver, user, other_user):
    def get_texts():
        texts = [*Alert.objects.values_list("title", flat=True), *(entry.summary for entry in entries.all())]
        return sorted(texts)

    other_api = Api(Project.objects.create(name="other"))
    other_api.send(make_model_step(user=user))
    populate_project(api, receiver, user, other_user)
    entries = api.project.audit_entries.exclude(action="end_user_erased")
    texts = get_texts()

    pseudonym = api.post("/erasures", {"user": user})["pseudonym"]
    assert sorted(text.replace(pseudonym, user) for text in get_texts()) == texts
    assert sum(other_user in text for text in get_texts()) == sum(other_user in text for text in texts)
    mentions = [
        text for text in get_texts() if f"nd user {user}" in text.replace(other_user, "") or f"({user}-d" in text
    ]
    assert mentions == []
    assert set(api.get_groups("user")) == {pseudonym, other_user}
    assert set(other_api.get_groups("user")) == {user}


def test_erasure_keeps_members_agents_and_words_with_the_same_spelling_in_the_audit_log(api):
    api.post("/members", {"username": "ann@example.com"})
    api.post("/budgets", {"agent": "researcher", "period": "day", "limit_usd": "1"})
    api.post("/budgets", {"name": "trial of ann@example.com", "period": "day", "limit_usd": "2"})
    api.send(make_model_step(user="ann@example.com"), make_model_step(user="researcher"))
    summaries = api.project.audit_entries.exclude(action="end_user_erased").order_by("id").values_list("summary")
    *expected_summaries, _ = summaries.all()

    assert api.post("/erasures", {"user": "a budget of"})["pseudonym"] is None
    api.post("/erasures", {"user": "researcher"})
    pseudonym = api.post("/erasures", {"user": "ann@example.com"})["pseudonym"]
    *other_summaries, (budget_summary,) = summaries.all()
    assert other_summaries == expected_summaries
    assert f"(trial of {pseudonym})" in budget_summary


def test_erasure_of_a_short_id_keeps_the_messages_of_other_end_users_in_a_shared_run(api):
    other_messages = {"host": "HTTP 501 after 1 attempt", "1-b": "No room for end user 1-b"}
    root = make_agent_step(user="host", status="error", error_message="No room for end user 1")
    api.send(
        root,
        make_model_step(root, user="1"),
        *(make_tool_step(root, user=user, status="error", error_message=text) for user, text in other_messages.items()),
    )
    api.post("/erasures", {"user": "1"})
    assert dict(Step.objects.exclude(error_message="").values_list("user", "error_message")) == other_messages


@pytest.mark.parametrize(("user", "is_key_wide"), [(USER, False), (USER, True), ("zoë", False)])
def test_id_is_erased_from_tags_and_their_totals_are_unchanged(api, receiver, monkeypatch, user, is_key_wide):
    def get_tag_totals():
        return {
            "by customer": api.get_groups("tag:customer"),
            "statement": api.get(f"/statements/{statement['id']}")["lines"],
            "budgets": [[budget["tag"], budget["spent"], budget["held"]] for budget in api.get("/budgets")["results"]],
        }

    tag = f"customer:{user}"
    channel = api.post("/channels", {"kind": "webhook", "url": receiver.url})
    api.post("/keys", {"tags": [tag], "name": f"for {user}"})
    api.post("/budgets", {"tag": "customer:*", "period": "day", "limit_usd": "0.001"})
    budget = api.post("/budgets", {"name": f"{user}-total", "tag": tag, "period": "total", "limit_usd": "9"})
    api.patch(f"/budgets/{budget['id']}", {"limit_usd": "0.002"})
    create_blocking_budget(api, "5", agent="held", tag="customer:*")
    create_blocking_budget(api, "0.001", agent="paused", tag="customer:*", action="pause")
    for start_us, fields in ((LAST_MONTH_US, {"user": user}), (now_us() - 10**7, {})):
        root = make_agent_step(start_us=start_us, tags=[f"customer: {user}", user], **fields)
        api.send(root, make_model_step(root, tags=["env:prod"]))
    api.send(make_model_step(status="stopped", error_message=f"No room for tag {tag}", tags=[tag]))
    assert request_hold(api, make_model_step(agent="held"), tags=[tag])["status"] == "granted"
    assert request_hold(api, make_model_step(agent="paused"), tags=[tag])["approval_id"]
    merge_pending_deltas()
    if is_key_wide:
        monkeypatch.setattr(tag_register, "MAX_NARROW_KEY_VALUES", 0)
    build_segments(api.project, LAST_MONTH_US - DAY_US, LAST_MONTH_US + DAY_US)
    statement = api.post("/statements", {"month": "2026-10", "group_by": "tag:customer"})
    api.post(f"/statements/{statement['id']}/send", {"channel_id": channel["id"]})
    evaluate_alerts()
    deliver_alerts()
    totals = json.dumps(get_tag_totals(), ensure_ascii=False)

    pseudonym = api.post("/erasures", {"user": user})["pseudonym"]

    assert find_in_tables(user) == set()
    assert get_tag_totals() == json.loads(totals.replace(user, pseudonym))
    assert list(find_mismatches()) == []
    api.send(make_model_step(tags=[f"customer:{pseudonym}"], model="gpt-4o-mini", input_tokens=1, output_tokens=1))
    assert evaluate_alerts() == []


def test_tag_is_erased_from_the_runs_of_others_even_if_their_labels_are_full(api, monkeypatch):
    monkeypatch.setattr(LabelSetField, "MAX_ENCODED_LENGTH", 5)
    api.send(make_model_step(user=OTHER_USER, tags=[f"referrer:crm/{USER}"], input="kept"))
    pseudonym = api.post("/erasures", {"user": USER})["pseudonym"]
    assert list(api.get_groups("tag:referrer")) == [f"crm/{pseudonym}"]
    assert find_in_tables(USER) == set()
    assert find_in_tables("kept")


def test_short_id_stays_in_the_tags_that_have_another_meaning(api):
    api.send(
        make_model_step(user="1", tags=["customer:1", "tier:1", "release:1.2"]),
        make_model_step(user="2", tags=["customer:2", "tier:1"]),
        make_model_step(tags=["shard:1"]),
    )
    pseudonym = api.post("/erasures", {"user": "1"})["pseudonym"]
    tags = {tag for encoded in Step.objects.values_list("tags", flat=True) for tag in encoded.split()}
    assert tags == {f"customer:{pseudonym}", "customer:2", "tier:1", "release:1.2", "shard:1"}


@pytest.mark.django_db(transaction=True)
def test_large_sqlite_database_asks_for_a_vacuum_until_it_has_had_one(api, monkeypatch):
    def has_notice():
        return "runtab vacuum" in sign_in_as(api.project).get(get_page_url("settings", api.project)).text

    monkeypatch.setattr(deleted_bytes, "MAX_VACUUM_BYTES", 0)
    api.send(make_model_step(user=USER))
    is_sqlite = connection.vendor == "sqlite"
    assert api.post("/erasures", {"user": USER})["vacuum_due"] == has_notice() == is_sqlite
    with nullcontext() if is_sqlite else pytest.raises(CommandError, match="VACUUM FULL"):
        call_command("vacuum")
    assert not has_notice()


def test_erasing_the_id_of_a_pattern_keeps_budgets_for_each_end_user(api):
    api.post("/budgets", {"user": "*", "period": "day", "limit_usd": "1"})
    api.send(make_model_step(user="*"))
    assert api.post("/erasures", {"user": "*"})["runs"] == 1
    assert api.project.budgets.get().user == "*"
    assert list(find_mismatches()) == []
    assert api.request("post", "/erasures", {"user": " "}).status_code == 422


def test_page_erases_an_end_user_or_says_that_there_is_none(api):
    api.send(make_model_step(user=USER))
    admin = sign_in_as(api.project)
    form = find_form(admin.get(get_page_url("settings", api.project)), "Erase end user")
    assert "No end user has this id" in form.submit(admin, end_user=USER.upper()).text
    assert "The end user is erased." in form.submit(admin, end_user=USER, follow=True).text
    assert find_in_tables(USER) == set()
    assert not Erasure.objects.exists()


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("target", ["run", "user", "retention"])
def test_deleted_content_is_in_no_table_or_file(api, receiver, fixed_clock, target):
    content = f"confidential-{target}"
    api.post("/channels", {"kind": "webhook", "url": receiver.url})
    root = make_agent_step(user=USER, conversation="chat", input=content, status="stopped", error_message=content)
    api.send(as_running(root))
    api.send(root, make_model_step(root, output=content, attributes={"note": content}))
    evaluate_alerts()
    deliver_alerts()
    analyze_outdated_days()
    assert find_in_tables(content) == {"runs_content.data", "runs_step.error_message", "alerts_alert.detail"}

    if target == "retention":
        api.patch("/project", {"retention_days": 1})
        fixed_clock.shift(timedelta(days=2))
        retention.delete_expired_content()
        deleted_bytes.truncate_log_if_requested()
    else:
        api.delete(f"/content?{target}={root['trace_id'] if target == 'run' else USER}")
        assert api.get("/audit", category="project")["results"][0]["action"] == "content_erased"
    assert find_in_tables(content) == set()
    assert find_in_files(content) == set()


def test_old_step_expires_from_the_chunk_of_a_recent_one(api, fixed_clock):
    root = make_agent_step(start_us=now_us() - 40 * DAY_US, seconds=39 * 86_400, input="root text")
    api.send(root, *(make_model_step(root, start_us=now_us() - age * DAY_US, input=f"{age} days") for age in (40, 29)))
    api.patch("/project", {"retention_days": 30})
    for expected_texts in (["root text", "29 days"], ["root text"]):
        retention.delete_expired_content()
        assert [text for text in ("root text", "40 days", "29 days") if find_in_tables(text)] == expected_texts
        assert len(api.get("/runs", text="root text", period="90d")["results"]) == 1
        fixed_clock.shift(timedelta(days=2))
