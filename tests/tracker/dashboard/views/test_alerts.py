import pytest
from playwright.sync_api import expect
from standardwebhooks import Webhook

from tests.support.alerts import deliver_alerts, evaluate_alerts
from tests.support.pages import audit_page, get_page_url, open_browser_page, sign_in_as
from tests.support.receivers import SmtpReceiver
from tests.support.steps import make_model_step
from tracker.alerts.models import Alert, Channel, Message, RuleSettings
from tracker.dashboard.views import alerts


def trigger_alert(api, model="unknown-model"):
    api.send(make_model_step(model=model, agent="bot"))
    [alert] = evaluate_alerts()
    return alert


@pytest.mark.django_db(transaction=True)
def test_webhook_setup_retry_and_mute_work_in_browser(api, project, admin, receiver, live_server, chromium):
    with open_browser_page(chromium, live_server.url, admin) as page:
        page.goto(get_page_url("alerts", project))
        page.get_by_role("link", name="Add a channel").click()
        page.get_by_role("link", name="Webhook").click()
        page.get_by_label("URL", exact=True).fill(receiver.url)
        audit_page(page)
        page.get_by_role("button", name="Add channel").click()
        secret = page.locator("#secret").text_content()
        page.get_by_role("button", name="Send a test").click()
        expect(page.get_by_text("took the test message")).to_be_visible()
        Webhook(secret).verify(receiver.requests[0].body, receiver.requests[0].headers)
        assert secret not in page.content()
        assert receiver.url not in page.content()

        receiver.status = 503
        trigger_alert(api)
        deliver_alerts()
        page.get_by_role("link", name="Delivery log").click()
        page.get_by_role("button", name="Retry now").click()
        expect(page.get_by_text("will be tried again")).to_be_visible()
        receiver.status = 200
        deliver_alerts()
        assert Message.objects.get().status == "sent"
        assert len(receiver.alerts) == 2

        page.get_by_role("link", name="Inbox").click()
        page.get_by_text("Mute", exact=True).click()
        page.get_by_role("button", name="For a day").click()
        expect(page.get_by_text("Nothing needs attention")).to_be_visible()
        assert trigger_alert(api, "second").muted
        page.get_by_role("button", name="Unmute").click()
        expect(page.get_by_role("heading", name="Muted")).to_be_hidden()
        assert not trigger_alert(api, "third").muted


def test_acknowledge_all_leaves_newer_alert_open(api, project, admin):
    first, seen, unseen = (trigger_alert(api, model) for model in "abc")
    assert sign_in_as(project, "viewer").post(get_page_url("alert_acknowledge", project, first.id)).status_code == 403
    admin.post(get_page_url("alert_acknowledge", project, first.id))
    response = admin.post(get_page_url("alerts_acknowledge", project), {"cursor": seen.id}, follow=True)
    assert "Acknowledged 1 alert." in response.text
    assert list(Alert.objects.open()) == [unseen]
    assert admin.get(get_page_url("alerts", project, all=1)).text.count("Acknowledged by admin") == 2


def test_inbox_applies_cursor_and_kind_filter(api, project, admin, monkeypatch):
    monkeypatch.setattr(alerts, "PAGE_SIZE", 2)
    oldest, *_ = (trigger_alert(api, model) for model in "abc")
    cursor = admin.get(get_page_url("alerts", project)).context["next_cursor"]
    assert [row.alert for row in admin.get(get_page_url("alerts", project, cursor=cursor)).context["rows"]] == [oldest]
    assert admin.get(get_page_url("alerts", project, kind="spike")).context["rows"] == []
    assert admin.get(get_page_url("alerts", project, cursor="x")).status_code == 400


def test_disabled_rule_raises_no_alert(api, project, admin):
    url = get_page_url("alert_rules", project)
    thresholds = {"spike_factor": 6, "spike_floor_nanos": "$1.50", "failure_percent": 10, "failure_min_calls": 5}
    admin.post(url, {**thresholds, "kinds_on": ["spike"]})
    assert RuleSettings.get_for_project(project.id).spike_floor_nanos == 1_500_000_000
    api.send(make_model_step(model="unknown-model"))
    assert evaluate_alerts() == []
    assert sign_in_as(project, "viewer").post(url, thresholds).status_code == 403


def test_saving_unchanged_rule_form_keeps_settings(project, admin):
    url = get_page_url("alert_rules", project)
    RuleSettings.objects.create(project=project, spike_floor_nanos=1_234_567_891, kinds_off=["spike"])
    form = admin.get(url).context["form"]
    assert admin.post(url, {field.name: field.value() for field in form}).status_code == 302
    saved_settings = RuleSettings.get_for_project(project.id)
    assert saved_settings.spike_floor_nanos == 1_234_567_891
    assert saved_settings.kinds_off == ["spike"]


def test_email_channel_can_be_created_edited_and_deleted(project, admin, receiver):
    routing = {"name": "Ops", "min_severity": "info"}
    with SmtpReceiver() as smtp:
        form_data = {
            "url": f"127.0.0.1:{smtp.port}",
            "sender": "tab@example.com",
            "recipients": "a@example.com; b@x.org",
        }
        admin.post(get_page_url("channel_new", project, "email"), {**routing, **form_data})
        channel = Channel.objects.get()
        admin.post(get_page_url("channel_test", project, channel.id))
    assert smtp.recipients == [["a@example.com", "b@x.org"]]
    admin.post(get_page_url("channel", project, channel.id), {**routing, "agents": " ada \r\n\r\nbob"})
    assert Channel.objects.get().agents == ["ada", "bob"]
    admin.post(get_page_url("channel_delete", project, channel.id))
    assert not Channel.objects.exists()


def test_invalid_channel_url_is_reported_on_url_field(project, admin):
    form_data = {"name": "Ops", "min_severity": "info", "url": "not a url"}
    for kind in ("webhook", "slack", "apprise"):
        assert list(admin.post(get_page_url("channel_new", project, kind), form_data).context["form"].errors) == ["url"]
