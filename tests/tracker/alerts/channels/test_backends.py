import json

import pytest
import requests
from aiosmtpd.smtp import AuthResult

from tests.support.alerts import deliver_alerts, evaluate_alerts
from tests.support.receivers import SmtpReceiver, serve_endless_response
from tests.support.steps import make_step_with_cost
from tracker.alerts.models import Message

pytestmark = pytest.mark.slow

HOSTILE_NAME = "<!channel> @everyone <b>*é*</b> [x](https://evil.test)\r\nBcc: spy@example.com =?utf-8?q?=0A?= \u202e"


def send_overruns(api, channel, agent=HOSTILE_NAME, runs=1):
    """Create `channel`, deliver an overrun alert for each run, and return the message's error."""
    api.post("/channels", channel)
    api.post("/budgets", {"period": "run", "limit_usd": "1"})
    api.send(*(make_step_with_cost("2", agent=agent) for _ in range(runs)))
    evaluate_alerts()
    deliver_alerts()
    return Message.objects.get().error


def test_slack_escapes_mentions_and_links_in_names(api, receiver, settings):
    assert send_overruns(api, {"kind": "slack", "url": receiver.url}) == ""
    [request] = receiver.requests
    title, detail, link = request.json["text"].split("\n")
    assert title.startswith("A run of &lt;!channel&gt; @\u200beveryone &lt;b&gt;")
    assert not any(mark in title + detail for mark in ("<", "@e", "://", "\u202e"))
    assert link.startswith(f"{settings.PUBLIC_URL}/p/{api.project.id}/runs/")
    assert request.json["mrkdwn"] is False


def test_batch_lists_first_alerts_and_links_to_inbox(api, receiver, settings):
    send_overruns(api, {"kind": "slack", "url": receiver.url}, "bot", runs=25)
    heading, *listed, footer = receiver.requests[0].json["text"].split("\n\n")
    assert heading == "25 alerts: run over its limit (25)"
    assert len(listed) == 10
    assert footer == f"And 15 more: {settings.PUBLIC_URL}/p/{api.project.id}/alerts"


def test_email_prevents_header_injection_by_names(api):
    with SmtpReceiver() as smtp:
        assert send_overruns(api, smtp.channel) == ""
    [mail] = smtp.mails
    assert smtp.recipients == [["ops@example.com"]]
    assert mail["Bcc"] is None
    assert mail.get_content_type() == "text/plain"
    assert mail["Subject"].startswith("[runtab] A run of <!channel> @everyone <b>*é*</b>")
    assert "\n" not in mail["Subject"]
    assert mail["Message-ID"] == f"<{Message.objects.get().public_id}@example.com>"
    assert "over its limit of $1.00" in mail.get_content()


@pytest.mark.filterwarnings("ignore:Session.login_data", "ignore:Requiring AUTH")
@pytest.mark.parametrize("scheme", ["smtp", "smtps"])
@pytest.mark.parametrize(
    ("password", "error"), [("p@ss", ""), ("x", "The mail server rejected the username and password.")]
)
def test_email_authenticates_over_tls(api, tls_context, scheme, password, error):
    def authenticate(server, session, envelope, mechanism, login):
        return AuthResult(success=login == (b"me", b"p@ss"), handled=False)

    options = (
        {"tls_context": tls_context} if scheme == "smtp" else {"ssl_context": tls_context, "auth_require_tls": False}
    )
    with SmtpReceiver(authenticator=authenticate, auth_required=True, **options) as smtp:
        channel = {**smtp.channel, "url": f"{scheme}://secure.test:{smtp.port}", "username": "me", "password": password}
        assert send_overruns(api, channel) == error
    assert len(smtp.mails) == (not error)


def test_email_never_sends_password_in_plaintext(api):
    logins = []
    with SmtpReceiver(authenticator=lambda *login: logins.append(login), auth_require_tls=False) as smtp:
        assert "STARTTLS" in send_overruns(api, {**smtp.channel, "url": f"smtp://me:s3cret@127.0.0.1:{smtp.port}"})
    assert logins == smtp.mails == []


def test_email_is_blocked_by_ssrf_guard(api, settings):
    settings.WEBHOOK_ALLOW_HOSTS = []
    with SmtpReceiver() as smtp:
        assert "RUNTAB_WEBHOOK_ALLOW_HOSTS" in send_overruns(
            api, {**smtp.channel, "url": f"smtp://mail.test:{smtp.port}"}
        )
    assert smtp.mails == []


def test_email_reports_temporary_smtp_failure(api):
    with SmtpReceiver() as smtp:
        smtp.reply = "451 Later, ops@example.com"
        assert send_overruns(api, smtp.channel) == "The mail server responded with code 451."


def test_email_limits_size_of_server_reply(api):
    with serve_endless_response(b"", b"220-" + b"x" * 1000 + b"\r\n", 0.002) as port:
        error = send_overruns(api, {**SmtpReceiver().channel, "url": f"smtp://127.0.0.1:{port}"})
    assert error == "The receiver closed the connection, or sent an invalid response."


@pytest.fixture
def apprise_requests(monkeypatch):
    """The HTTP requests that Apprise makes. A URL that contains `down` gets a redirect."""
    recorded_requests = []

    def record_request(adapter, request, **_):
        recorded_requests.append(request)
        response = requests.Response()
        response.request = request
        response.url = request.url
        response._content = b"{}"
        response.status_code = 307 if "down" in request.url else 200
        response.headers["Location"] = "https://elsewhere.test/"
        return response

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", record_request)
    return recorded_requests


def test_discord_escapes_mentions_and_markdown_in_names(api, apprise_requests):
    assert send_overruns(api, {"kind": "apprise", "url": "https://discord.com/api/webhooks/1234/t_k-n"}) == ""
    [request] = apprise_requests
    assert request.url == "https://discord.com/api/webhooks/1234/t_k-n"
    title = json.loads(request.body)["content"].splitlines()[0]
    assert title.startswith("A run of \\<!channel\\> @\u200beveryone \\<b\\>\\*é\\*\\</b\\> \\[x\\](https:\u200b//evil")


def test_telegram_escapes_html_in_names(api, apprise_requests):
    assert send_overruns(api, {"kind": "apprise", "url": "tgram://123456789:abc_DEF/-1001"}) == ""
    [request] = apprise_requests
    assert request.url == "https://api.telegram.org/bot123456789:abc_DEF/sendMessage"
    text = json.loads(request.body)["text"]
    assert "&lt;b&gt;" in text
    assert "<b>" not in text
    assert "@everyone" not in text
    assert text.count("\n") == 2


def test_pagerduty_receives_severity_and_message_id(api, apprise_requests):
    assert send_overruns(api, {"kind": "apprise", "url": "pagerduty://routing@key?region=eu"}, runs=30) == ""
    [request] = apprise_requests
    event = json.loads(request.body)
    assert request.url == "https://events.eu.pagerduty.com/v2/enqueue"
    assert event["dedup_key"] == Message.objects.get().public_id
    assert event["payload"]["severity"] == "critical"
    assert event["payload"]["summary"].endswith("/alerts")


def test_apprise_ignores_redirects_and_logs_nothing(api, apprise_requests, caplog):
    assert send_overruns(api, {"kind": "apprise", "url": "discord://1234/down"}).startswith("The service rejected")
    assert len(apprise_requests) == 1
    assert caplog.text == ""


def test_channel_test_endpoint_reports_result(api, receiver):
    path = f"/channels/{api.post('/channels', {'kind': 'webhook', 'url': receiver.url})['id']}/test"
    assert api.post(path) == {"ok": True, "error": ""}
    receiver.status = 404
    assert api.post(path) == {"ok": False, "error": "The receiver responded with status 404."}
    assert [alert["kind"] for alert in receiver.alerts] == ["test"]
    assert api.get("/alerts")["results"] == []
