"""At-least-once delivery by real workers, with injected faults."""

from collections import defaultdict

import pytest

from tests.support.receivers import HttpReceiver, SmtpReceiver
from tests.support.services import wait_until
from tests.support.steps import make_step_with_cost

pytestmark = pytest.mark.slow

TIMEOUT_S = 90


@pytest.mark.cluster
def test_every_alert_is_delivered_with_stable_id_despite_worker_crash(new_tracker, request, settings):
    """On PostgreSQL, one of two Celery workers is killed. On SQLite, the tracker and its embedded worker are."""
    with (
        HttpReceiver() as webhook,
        SmtpReceiver() as email,
        HttpReceiver() as healthy_webhook,
        new_tracker() as tracker,
    ):
        tracker.post("/budgets", {"period": "run", "limit_usd": "1"})
        bodies = {"kind": "webhook", "url": webhook.url}, email.channel
        log_paths = [f"/channels/{tracker.post('/channels', body)['id']}/messages" for body in bodies]
        tracker.post("/channels", {"kind": "webhook", "url": healthy_webhook.url})
        trace_ids = []

        def send_overrun():
            step = make_step_with_cost(2)
            tracker.post("/steps", {"steps": [step]})
            trace_ids.append(step["trace_id"])

        def wait_for_message_logs(predicate):
            wait_until(lambda: all(predicate(tracker.get(path)["results"]) for path in log_paths), TIMEOUT_S)

        # Both receivers record the first message, and delay their response.
        webhook.responding.clear()
        email.responding.clear()
        send_overrun()
        webhook.wait(1, TIMEOUT_S)
        email.wait(1, TIMEOUT_S)
        send_overrun()
        wait_until(lambda: len(healthy_webhook.alerts) == 2, TIMEOUT_S)
        if settings.ON_POSTGRES:
            tracker.start_worker("worker-2")
            tracker.kill("worker")
            tracker.start_worker()
            send_overrun()
            request.getfixturevalue("redis").client.flushall()
        else:
            tracker.kill()
            tracker.start_web()
            send_overrun()

        for receiver in (webhook, email):
            receiver.responding.set()
            receiver.stop()
        send_overrun()
        wait_for_message_logs(lambda messages: any(message["error"] == "Connection refused." for message in messages))
        webhook.start()
        email.start()
        wait_for_message_logs(
            lambda messages: sum(message["alerts"] for message in messages if message["sent_at"]) == len(trace_ids)
        )
        assert len(tracker.get("/alerts")["results"]) == len(trace_ids)

    posts = [(post.headers["webhook-id"], post.body.decode()) for post in webhook.requests]
    mails = [(mail["Message-ID"], mail.get_content()) for mail in email.mails]
    for messages in (posts, mails):
        message_ids = defaultdict(list)
        for message_id, text in messages:
            for trace_id in trace_ids:
                if trace_id in text:
                    message_ids[trace_id].append(message_id)
        assert [len(set(message_ids[trace_id])) for trace_id in trace_ids] == [1] * len(trace_ids)
        assert len(message_ids[trace_ids[0]]) >= 2
