import socket

import pytest

from tests.support.alerts import deliver_alerts, evaluate_alerts
from tests.support.pages import get_page_url, sign_in_as
from tests.support.receivers import HttpReceiver, SmtpReceiver
from tests.support.steps import make_model_step, make_step_with_cost
from tracker.alerts import delivery, services
from tracker.alerts.models import Alert, Channel, Delivery, Message

pytestmark = pytest.mark.slow


@pytest.fixture
def clock(time_machine):
    time_machine.move_to("2026-11-18 12:00 +0000", tick=False)
    return time_machine


@pytest.fixture
def channel(api, receiver, clock):
    api.post("/budgets", {"period": "run", "limit_usd": "1"})
    return api.post("/channels", {"kind": "webhook", "url": receiver.url})


def raise_overruns(api, count=1, agent="bot"):
    api.send(*(make_step_with_cost("2", agent=agent) for _ in range(count)))
    return evaluate_alerts()


def get_message_ids(receiver):
    return [request.headers["webhook-id"] for request in receiver.requests]


def test_single_alerts_are_delivered_without_delay(api, channel, receiver, clock):
    for expected_count in range(1, 21):
        raise_overruns(api)
        deliver_alerts()
        assert len(receiver.requests) == expected_count
        clock.shift(0.25)


def test_burst_of_1000_alerts_is_batched_into_few_messages(api, channel, receiver, clock):
    for tick in range(240):
        raise_overruns(api, 1000 * (tick + 1) // 240 - 1000 * tick // 240)
        deliver_alerts()
        clock.shift(0.25)
    clock.shift(20)
    deliver_alerts()

    sent_ids = [alert_id for request in receiver.requests for alert_id in request.json["data"]["alert_ids"]]
    assert sorted(sent_ids) == sorted(Alert.objects.values_list("id", flat=True))
    assert len(sent_ids) == 1000
    assert len(receiver.requests) <= 8
    assert max(len(request.body) for request in receiver.requests) < 100_000
    assert receiver.requests[0].json["data"]["title"] == "4 alerts: run over its limit (4)"


def test_sustained_low_rate_of_alerts_is_batched(api, channel, receiver, clock, monkeypatch):
    monkeypatch.setattr(delivery, "RATE_LIMIT_MESSAGES", 5)
    for _ in range(30):
        raise_overruns(api)
        deliver_alerts()
        clock.shift(1)
    assert [len(request.alerts) for request in receiver.requests] == [1, 1, 1, 1, 1, 20]


def test_failed_message_backs_off_until_expiry_and_can_be_retried(api, channel, receiver, clock):
    receiver.status = 503
    raise_overruns(api)
    backoffs_s = []
    for _ in range(14):
        deliver_alerts()
        backoffs_s.append((Message.objects.get().due_us - delivery.now_us()) // 10**6)
        clock.shift(backoffs_s[-1])
    assert backoffs_s == [*(2**power for power in range(12)), 3600, 3600]
    clock.shift(4 * 86400)
    deliver_alerts()
    assert Delivery.objects.pending().count() == 1
    clock.shift(86400)
    deliver_alerts()
    path = f"/channels/{channel['id']}/messages"
    [log_entry] = api.get(path)["results"]
    assert log_entry["status"] == "failed"
    assert log_entry["attempts"] == 16
    assert log_entry["error"] == "The receiver responded with status 503."

    receiver.status = 204
    api.post(f"{path}/{log_entry['id']}/retry")
    deliver_alerts()
    assert api.post(f"{path}/{log_entry['id']}/retry")["status"] == "sent"
    assert set(get_message_ids(receiver)) == {log_entry["id"]}
    assert len({request.body for request in receiver.requests}) == 1


def test_new_alert_skips_backoff_and_its_success_triggers_retries(api, channel, receiver):
    receiver.stop()
    [old] = raise_overruns(api)
    deliver_alerts()
    assert Message.objects.get().error == "Connection refused."
    receiver.start()
    [new] = raise_overruns(api)
    deliver_alerts()
    assert [alert["id"] for alert in receiver.alerts] == [new.id, old.id]


def test_message_is_resent_after_lease_expires(api, channel, receiver, clock):
    raise_overruns(api)
    claimed_message = delivery.claim_message(channel["id"])
    assert delivery.claim_message(channel["id"]) is None
    clock.shift(delivery.LEASE_US / 10**6)
    deliver_alerts()
    assert get_message_ids(receiver) == [claimed_message.public_id]


def test_alerts_are_routed_by_agent_and_severity(api, channel, receiver):
    with HttpReceiver() as pager, HttpReceiver() as team:
        api.post("/channels", {"kind": "webhook", "url": pager.url, "min_severity": "critical"})
        api.post("/channels", {"kind": "webhook", "url": team.url, "agents": [" bot "]})
        api.send(make_model_step(model="made-up", agent="bot"))
        raise_overruns(api, agent="other")
        deliver_alerts()
    assert [alert["kind"] for alert in receiver.alerts] == ["overrun", "unpriced"]
    assert [alert["kind"] for alert in pager.alerts] == ["overrun"]
    assert [alert["kind"] for alert in team.alerts] == ["unpriced"]


def test_muted_alert_is_recorded_but_not_delivered(api, channel, receiver, clock):
    [first] = raise_overruns(api)
    services.create_mute(first, 1, "ada")
    [muted] = raise_overruns(api)
    [other] = raise_overruns(api, agent="other")
    clock.shift(3600)
    [later] = raise_overruns(api)
    deliver_alerts()
    assert muted.muted
    assert {alert["id"] for alert in receiver.alerts} == {first.id, other.id, later.id}
    assert set(Alert.objects.open()) == {other, later}


def test_channel_deleted_during_send_leaves_no_rows(api, channel):
    raise_overruns(api)
    message = delivery.claim_message(channel["id"])
    api.delete(f"/channels/{channel['id']}")
    delivery.deliver_message(message)
    assert Alert.objects.count() == 1
    assert Message.objects.count() == 0
    assert Delivery.objects.count() == 0


def test_unexpected_error_is_retried_without_logging_its_message(api, channel, receiver, monkeypatch, caplog):
    def raise_error(*_, **__):
        raise RuntimeError(receiver.url)

    raise_overruns(api)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", raise_error)
        deliver_alerts()
    message = Message.objects.get()
    assert message.status == "pending"
    assert message.error == "Sending raised RuntimeError."
    assert receiver.url not in caplog.text


class RejectingSmtpReceiver(SmtpReceiver):
    rejections = {"full@example.com": "452 The mailbox is full", "gone@example.com": "550 There is no such user"}

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address not in self.rejections:
            envelope.rcpt_tos.append(address)
        return self.rejections.get(address, "250 OK")


def test_email_is_retried_only_for_deferred_recipients(api, clock, settings):
    settings.WEBHOOK_ALLOW_HOSTS = ["127.0.0.1"]
    api.post("/budgets", {"period": "run", "limit_usd": "1"})
    with RejectingSmtpReceiver() as server:
        api.post("/channels", server.channel | {"recipients": ["ops@example.com", *server.rejections]})
        raise_overruns(api)
        for rejections in (server.rejections, server.rejections, {}):
            server.rejections = rejections
            deliver_alerts()
            clock.shift(60)
    assert server.recipients == [["ops@example.com"], ["full@example.com"]]
    assert Message.objects.get().status == "sent"
    assert Message.objects.get().problem == "The mail server rejected gone@example.com."


def test_one_rejected_recipient_is_reported_by_a_test_and_by_the_log(api, settings, caplog):
    settings.WEBHOOK_ALLOW_HOSTS = ["127.0.0.1"]
    expected_error = "The mail server rejected gone@example.com."
    api.post("/budgets", {"period": "run", "limit_usd": "1"})
    with RejectingSmtpReceiver() as server:
        channel = api.post("/channels", server.channel | {"recipients": ["ops@example.com", "gone@example.com"]})
        assert api.post(f"/channels/{channel['id']}/test") == {"ok": False, "error": expected_error}
        raise_overruns(api)
        deliver_alerts()
    [message] = api.get(f"/channels/{channel['id']}/messages")["results"]
    assert (message["status"], message["error"]) == ("sent", expected_error)
    assert caplog.text.count("rejected gone@example.com") == 2
    log_page = sign_in_as(api.project).get(get_page_url("alert_log", api.project, unsent=""))
    assert expected_error in log_page.text


@pytest.mark.parametrize("is_in_flight", [False, True])
def test_edited_recipients_get_an_unsent_message_once(api, clock, settings, is_in_flight):
    settings.WEBHOOK_ALLOW_HOSTS = ["127.0.0.1"]
    api.post("/budgets", {"period": "run", "limit_usd": "1"})
    with RejectingSmtpReceiver() as server:
        channel = api.post("/channels", server.channel | {"recipients": ["ops@example.com", "full@example.com"]})
        raise_overruns(api)
        message = delivery.claim_message(channel["id"])
        if not is_in_flight:
            delivery.deliver_message(message)
        api.patch(f"/channels/{channel['id']}", {"recipients": ["new@example.com", "ops@example.com"]})
        if is_in_flight:
            delivery.deliver_message(message)
            clock.shift(60)
        deliver_alerts()
    assert server.recipients == [["ops@example.com"], ["new@example.com"]]


def test_corrected_url_gets_the_unsent_message_at_once(api, clock, receiver):
    api.post("/budgets", {"period": "run", "limit_usd": "1"})
    with HttpReceiver() as wrong_receiver:
        wrong_receiver.status = 404
        channel = api.post("/channels", {"kind": "webhook", "url": wrong_receiver.url})
        raise_overruns(api)
        deliver_alerts()
    Message.objects.update(due_us=2**62)
    api.patch(f"/channels/{channel['id']}", {"url": receiver.url})
    deliver_alerts()
    assert len(receiver.requests) == 1
    assert Message.objects.get().status == "sent"
    assert Channel.objects.get().secrets["secret"] == channel["secret"]
