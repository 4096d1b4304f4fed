"""Sample data of every kind, for the tests of exports, upgrades and access control."""

from django.test import override_settings

from tests.support.accounts import create_member
from tests.support.api import Api
from tests.support.holds import request_hold
from tests.support.segments import build_segments
from tests.support.steps import as_running, make_agent_step, make_model_step, make_tool_step
from tracker.accounts.login_tokens import create_login_link
from tracker.accounts.projects import get_or_create_project
from tracker.alerts import delivery, services
from tracker.alerts.jobs import evaluate_changes
from tracker.common.timestamps import DAY_US, SLOT_US, now_us
from tracker.operations.transfer import format
from tracker.prices.models import PriceRule
from tracker.runs.models import Step
from tracker.savings.jobs import analyze_outdated_days
from tracker.usage.rollups import merge_pending_deltas

SPECIAL_CHARACTER_TEXT = 'naïve 東京 🙂 "quoted" back\\slash \\N tab\tline\nbreak \u2028 end'


def populate_project(project, webhook_url):
    """Fill `project` and a second project with sample data, and return an `Api` for `project`."""
    api = Api(project)
    create_member(project, "owner", "admin", owner=True)
    create_login_link(create_member(project, "viewer").user)
    api.patch("/project", {"time_zone": "Asia/Kolkata", "retention_days": 36_500})
    api.post("/prices", {"model": "house", "input_usd_per_million": "1.5", "output_usd_per_million": "6"})
    with override_settings(WEBHOOK_ALLOW_HOSTS=["127.0.0.1"]):
        channel = api.post("/channels", {"kind": "webhook", "url": webhook_url})
    api.post("/report-schedules", {"kind": "weekly_digest", "channel_id": channel["id"]})
    api.post("/statements", {"month": "2026-01", "group_by": "user"})
    api.post("/budgets", {"agent": "bot", "period": "total", "limit_usd": "0.005", "action": "alert"})
    api.post("/budgets", {"agent": "*", "period": "day", "limit_tokens": 1_000_000, "action": "stop"})
    api.delete(f"/budgets/{api.post('/budgets', {'period': 'month', 'limit_usd': '9'})['id']}")
    for days_ago, user in enumerate(("acme", "Zoë")):
        run = make_agent_step(start_us=now_us() - days_ago * DAY_US - 10**7, user=user, input=SPECIAL_CHARACTER_TEXT)
        run["conversation"] = "bot"
        failure = make_tool_step(run, status="error", error_type="Timeout", error_message=SPECIAL_CHARACTER_TEXT)
        api.send(run, make_model_step(run, output={"text": "hello"}), make_model_step(run, model="house"), failure)
    api.client.post("/api/v1/reconciliation-imports?provider=openai", "date,cost\n2026-11-12,1", "text/csv")
    api.send(as_running(make_agent_step("sleeper")))
    Api(get_or_create_project("staging")).send(make_model_step(model="unheard-of"))
    merge_pending_deltas()
    evaluate_changes()
    analyze_outdated_days()
    slot_us = (now_us() - DAY_US) // SLOT_US * SLOT_US
    build_segments(project, slot_us - SLOT_US, slot_us + SLOT_US)
    return api


def build_url_parameters(api):
    """Return a valid value for every URL parameter, in a project that `populate_project` has filled."""
    project = api.project
    budget = api.post("/budgets", {"agent": "paused-agent", "period": "day", "limit_usd": "0.001", "action": "pause"})
    paused = request_hold(api, make_model_step(agent="paused-agent"))
    alert = project.alerts.earliest("id")
    channel = project.channels.get()
    message = delivery.claim_message(channel.id)
    step = Step.objects.filter(project=project, kind="model").earliest("id")
    return {
        "trace_id": step.run.trace_id,
        "run_id": step.run.trace_id,
        "other_trace_id": step.run.trace_id,
        "conversation_id": "bot",
        "span_id": step.span_id,
        "budget_id": budget["id"],
        "statement_id": project.statements.get().id,
        "schedule_id": project.report_schedules.get().id,
        "approval_id": paused["approval_id"],
        "alert_id": alert.id,
        "mute_id": services.create_mute(alert, 1, "owner").id,
        "channel_id": channel.id,
        "kind": channel.kind,
        "message_id": message.public_id,
        "message_number": message.id,
        "rule_id": PriceRule.objects.get(project=project).id,
        "provider": "openai",
        "account_id": project.provider_accounts.get().id,
        "key_id": project.keys.earliest("id").id,
        "member_id": project.members.get(user__username="viewer").id,
    }


def get_all_rows():
    return {
        table: list(model._base_manager.order_by("pk").values())
        for table, model in format.get_exported_models().items()
    }
