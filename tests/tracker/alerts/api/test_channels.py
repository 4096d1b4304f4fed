import json

import pytest

from tests.support.alerts import evaluate_alerts
from tests.support.api import Api
from tests.support.steps import make_model_step
from tracker.accounts.models import Project
from tracker.alerts import channel_services
from tracker.alerts.models import Channel

EMAIL_CHANNEL = {
    "kind": "email",
    "url": "smtp://mail.example.com",
    "sender": "a@example.com",
    "recipients": ["b@example.com"],
}


def test_channel_secrets_are_not_returned_after_creation(api):
    channels = [
        api.post("/channels", body)
        for body in (
            {"kind": "webhook", "url": " https://s3cret.example.com/s3cret "},
            {"kind": "slack", "url": "https://hooks.example.com/s3cret"},
            {**EMAIL_CHANNEL, "username": "s3cret", "password": "s3cret"},
            {"kind": "apprise", "url": "https://discord.com/api/webhooks/1234/s3cret"},
        )
    ]
    assert [bool(channel["secret"]) for channel in channels] == [True, False, False, False]
    path = f"/channels/{channels[0]['id']}"
    later_responses = json.dumps(
        [api.get("/channels"), api.get(path), api.patch(path, {"min_severity": "critical", "name": " "})]
    )
    assert "s3cret" not in later_responses + json.dumps(channels)
    assert channels[0]["secret"] not in later_responses
    assert api.get(path)["min_severity"] == "critical"
    assert api.get(path)["name"] == "Webhook"


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        ({"kind": "pigeon", "url": "https://example.com/s3cret"}, "pigeon"),
        ({"kind": "webhook"}, "url"),
        ({"kind": "webhook", "url": "file:///s3cret"}, "scheme"),
        ({"kind": "webhook", "url": "https://example.com/s3cret" + "x" * 5000}, "at most"),
        ({"kind": "webhook", "url": "https://example.com/\ud800hush"}, "url"),
        ({"kind": "webhook", "url": "http://localhost/s3cret"}, "RUNTAB_WEBHOOK_ALLOW_HOSTS"),
        ({"kind": "slack", "url": "http://2130706433/s3cret"}, "RUNTAB_WEBHOOK_ALLOW_HOSTS"),
        ({"kind": "slack", "url": "http://[::1]/s3cret"}, "RUNTAB_WEBHOOK_ALLOW_HOSTS"),
        ({"kind": "webhook", "url": "https://example.com", "secret": "s3cret"}, "secret"),
        ({"kind": "webhook", "url": "https://example.com", "agent": "bot"}, "agent"),
        ({"kind": "webhook", "url": "https://example.com", "name": "\ud800"}, "name"),
        ({**EMAIL_CHANNEL, "url": "smtp://me:s3cret@127.0.0.1"}, "RUNTAB_WEBHOOK_ALLOW_HOSTS"),
        ({**EMAIL_CHANNEL, "recipients": ["b@example.com\r\nBcc: c@example.com"]}, "not an email address"),
        ({**EMAIL_CHANNEL, "password": "s3cret\0"}, "password"),
        ({"kind": "apprise", "url": "json://127.0.0.1/s3cret"}, "pagerduty://"),
        ({"kind": "apprise", "url": "discord://1234/s3cret?template=/etc/hostname"}, "no options"),
    ],
)
def test_invalid_channel_is_rejected_without_echoing_secrets(api, body, expected_text):
    response = api.request("post", "/channels", body)
    assert response.status_code == 422
    assert Channel.objects.count() == 0
    assert expected_text in response.text
    assert "s3cret" not in response.text


def test_channel_with_nul_characters_is_stored(api):
    body = {"kind": "webhook", "url": "https://example.com/a\0b", "name": "a\0b", "agents": ["c\0"]}
    assert api.post("/channels", body)["name"] == "a\ufffdb"


def test_channel_beyond_project_limit_is_rejected(api, monkeypatch):
    monkeypatch.setattr(channel_services, "MAX_CHANNELS", 1)
    assert [api.request("post", "/channels", EMAIL_CHANNEL).status_code for _ in range(2)] == [201, 409]


def test_writes_require_admin_key_of_same_project(api):
    api.send(make_model_step(model="made-up"))
    alert = f"/alerts/{evaluate_alerts()[0].id}"
    channel = f"/channels/{api.post('/channels', EMAIL_CHANNEL)['id']}"
    reads = [("get", path) for path in (alert, channel, f"{channel}/messages")]
    writes = [("patch", channel), ("delete", channel)]
    writes += [("post", path) for path in (f"{alert}/acknowledge", f"{channel}/test", f"{channel}/messages/m/retry")]
    reader = Api(api.project, "read")
    agent = Api(api.project, "ingest")
    outsider = Api(Project.objects.create(name="b"))

    def get_statuses(caller, calls):
        return {caller.request(method, path, {}).status_code for method, path in calls}

    assert get_statuses(reader, reads) == {200}
    assert get_statuses(reader, [*writes, ("post", "/channels")]) == {403}
    assert get_statuses(agent, reads + writes) == {403}
    assert get_statuses(outsider, reads + writes) == {404}
    assert outsider.get("/alerts")["results"] == outsider.get("/channels")["results"] == []


@pytest.mark.parametrize(
    ("changes", "expected_password"),
    [
        ({"recipients": ["c@example.com"], "name": "Ops"}, "s3cret"),
        ({"url": "smtp://MAIL.example.com:587"}, "s3cret"),
        ({"url": "smtp://other.example.com", "password": "new"}, "new"),
        ({"url": "smtp://other.example.com", "username": "", "password": ""}, ""),
        ({"url": "smtp://me:new@other.example.com"}, ""),
        ({"url": "smtp://other.example.com"}, None),
        ({"url": "smtp://me@other.example.com"}, None),
        ({"url": "smtp://mail.example.com:2525"}, None),
        ({"url": "smtp://127.0.0.1", "password": "s3cret"}, None),
        ({"recipients": []}, None),
        ({"password": None}, None),
        ({"secret": "s3cret"}, None),
        ({"kind": "slack"}, None),
    ],
)
def test_stored_password_is_kept_only_for_its_own_server(api, changes, expected_password):
    """An `expected_password` of None means that the change is rejected."""
    channel = api.post("/channels", {**EMAIL_CHANNEL, "username": "me", "password": "s3cret"})
    stored_secrets = Channel.objects.get().secrets
    response = api.request("patch", f"/channels/{channel['id']}", changes)
    assert "s3cret" not in response.text
    if expected_password is None:
        assert response.status_code == 422
        assert Channel.objects.get().secrets == stored_secrets
    else:
        assert response.status_code == 200
        assert Channel.objects.get().secrets["password"] == expected_password


def test_channel_changes_are_audited_without_their_values(api):
    path = f"/channels/{api.post('/channels', {'kind': 'slack', 'url': 'https://example.com/s3cret'})['id']}"
    for _ in range(2):
        api.patch(path, {"name": "Ops", "url": "https://example.com/other-s3cret"})
    api.delete(path)
    assert [entry["summary"] for entry in api.get("/audit", category="channels")["results"]] == [
        "deleted the channel Ops",
        "changed the channel Slack: name, to Ops; url",
        "added the slack channel Slack",
    ]
