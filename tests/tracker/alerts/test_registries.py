"""A rule or channel backend needs only its declaration and its registry entry to appear in the dashboard."""

from typing import Literal

import pytest

from tests.support.alerts import evaluate_alerts
from tests.support.pages import get_page_url, sign_in_as
from tests.support.steps import make_model_step
from tracker.alerts.channels import BACKENDS
from tracker.alerts.channels.base import ChannelBackend, FormField
from tracker.alerts.models import Alert, Channel, Severity
from tracker.alerts.rules import RULES
from tracker.alerts.rules.base import Rule, Trigger
from tracker.alerts.rules.context import build_dedup_key
from tracker.alerts.services import create_mute


class PagerBackend(ChannelBackend):
    label = "Pager"
    form_fields = (FormField(name="numbers", label="Pager numbers", parse=str.split),)

    kind: Literal["pager"]
    numbers: list[int]

    def send_message(self, envelope):
        raise NotImplementedError


def find_run_alerts(context):
    for run in context.runs:
        yield Alert(dedup_key=build_dedup_key("any_run", run.id), severity=Severity.INFO, title="A run", link="/")


def test_registered_rule_raises_alerts_and_appears_in_pages(api, project, monkeypatch):
    admin = sign_in_as(project)
    rule = Rule(
        kind="any_run",
        label="Run recorded",
        description="Any run is recorded",
        trigger=Trigger.CHANGE,
        find_alerts=find_run_alerts,
    )
    monkeypatch.setitem(RULES, rule.kind, rule)
    api.send(make_model_step())
    [alert] = evaluate_alerts()
    assert alert.kind == "any_run"
    assert "Any run is recorded" in admin.get(get_page_url("alert_rules", project)).text

    inbox = admin.get(get_page_url("alerts", project)).text
    assert '<option value="any_run">Run recorded</option>' in inbox
    assert "Run recorded ·" in inbox
    create_mute(alert, hours=1, actor="ada")
    assert "Run recorded, about the project" in admin.get(get_page_url("alerts", project)).text


def test_registered_backend_gets_dashboard_form(project, monkeypatch):
    admin = sign_in_as(project)
    monkeypatch.setitem(BACKENDS, "pager", PagerBackend)
    url = get_page_url("channel_new", project, "pager")
    assert url in admin.get(get_page_url("channels", project)).text
    assert "Pager numbers" in admin.get(url).text
    admin.post(url, {"name": "On call", "min_severity": "info", "numbers": "12 34"})
    assert Channel.objects.get().secrets == {"kind": "pager", "numbers": [12, 34]}


@pytest.mark.parametrize("kind", BACKENDS)
def test_backend_form_covers_required_fields(kind):
    backend = BACKENDS[kind]
    required_names = {name for name, field in backend.model_fields.items() if field.is_required()} - {"kind"}
    assert required_names <= {field.name for field in backend.form_fields} <= backend.model_fields.keys()
