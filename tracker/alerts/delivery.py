"""Sends the outbox's deliveries to their channels, at least once each.

A worker leases a channel, commits the contents of the next message, and then sends it. If the worker dies, the lease
expires and another worker sends the same message with the same id.
"""

import logging
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import closing

from django.conf import settings
from django.db import connection
from pydantic import ValidationError

from tracker.alerts.channels import BACKENDS, ssrf_guard
from tracker.alerts.channels.base import DeliveryError, DeliveryResult, Envelope, get_error_message
from tracker.alerts.models import Alert, Channel, Delivery, Message, Severity
from tracker.alerts.rules import get_rule_label
from tracker.common import page_urls
from tracker.common.timestamps import DAY_US, HOUR_US, MINUTE_US, SECOND_US, now_us
from tracker.db import sql
from tracker.db.transactions import write_transaction

logger = logging.getLogger(__name__)

LEASE_US = int(1.5 * ssrf_guard.TIMEOUT_S * SECOND_US)
MAX_BACKOFF_US = HOUR_US
MAX_RETRY_DURATION_US = 5 * DAY_US
MAX_ALERTS_PER_MESSAGE = 1000

# Every alert of a message except the first lengthens the channel's next batching window. A single alert therefore
# delays nothing, and during a burst each message is larger than the previous one.
BATCH_WINDOW_PER_ALERT_US = SECOND_US // 2
MAX_BATCH_WINDOW_US = 20 * SECOND_US
# Alerts that arrive too slowly for that are batched too, once the channel reaches this message rate.
RATE_LIMIT_MESSAGES = 60
RATE_LIMIT_WINDOW_US = 10 * MINUTE_US


def start_delivery_threads() -> None:
    """Start a thread for each ready channel, so that a slow receiver blocks no worker and no other channel."""
    for channel_id in find_ready_channels():
        if message := claim_message(channel_id):
            threading.Thread(target=_drain_channel, args=[message], name=f"channel-{channel_id}", daemon=True).start()


def _drain_channel(message: Message | None) -> None:
    """Deliver the claimed `message`, and then the channel's other messages until none is due."""
    try:
        with closing(connection):
            while message:
                deliver_message(message)
                is_ready = message.channel_id in find_ready_channels()
                message = claim_message(message.channel_id) if is_ready else None
    except Exception:
        logger.exception("Delivery was interrupted. It resumes when the channel's lease expires.")


def find_ready_channels() -> list[int]:
    """Return the ids of unleased channels that have a message due, or new deliveries and no open batching window."""
    rows = sql.run_query(
        "SELECT id FROM alerts_channel c WHERE leased_until_us <= %s AND ("
        "EXISTS (SELECT 1 FROM alerts_message WHERE channel_id = c.id AND status = 'pending' AND due_us <= %s) OR "
        "batch_until_us <= %s AND "
        "EXISTS (SELECT 1 FROM alerts_delivery WHERE channel_id = c.id AND message_id IS NULL))",
        [now_us()] * 3,
    )
    return [channel_id for (channel_id,) in rows]


def claim_message(channel_id: int) -> Message | None:
    """Lease the channel and return its next message, preferring new alerts to retries.

    Return None if another worker holds the lease, or if nothing is due.
    """
    channel_query = Channel.objects.filter(id=channel_id)
    with write_transaction():
        current_us = now_us()
        if not channel_query.filter(leased_until_us__lte=current_us).update(leased_until_us=current_us + LEASE_US):
            return None
        channel = channel_query.get()
        due_messages = channel.messages.filter(status=Message.Status.PENDING, due_us__lte=current_us)
        message = _create_message(channel, current_us) or due_messages.order_by("due_us").first()
        if message:
            message.attempts += 1
            message.save(update_fields=["attempts"])
        else:
            channel_query.update(leased_until_us=0)
    return message


def _create_message(channel: Channel, current_us: int) -> Message | None:
    """Batch the channel's unassigned deliveries into a new message, and start the next batching window."""
    if channel.batch_until_us > current_us:
        return None
    unassigned = channel.deliveries.filter(message=None).order_by("id")
    rows = list(unassigned.values_list("id", "alert__kind", "alert__title", named=True)[:MAX_ALERTS_PER_MESSAGE])
    if not rows:
        return None
    title = rows[0].alert__title if len(rows) == 1 else _build_batch_title([row.alert__kind for row in rows])
    message = channel.messages.create(title=title, alert_count=len(rows), created_us=current_us, due_us=current_us)
    Delivery.objects.filter(id__in=[row.id for row in rows]).update(message=message)
    channel.batch_until_us = current_us + _get_batch_window_us(channel, message)
    channel.save(update_fields=["batch_until_us"])
    return message


def _get_batch_window_us(channel: Channel, message: Message) -> int:
    """Return how long new alerts accumulate after `message` is created."""
    if message.alert_count == MAX_ALERTS_PER_MESSAGE:  # there is probably a backlog
        return SECOND_US
    recent_messages = channel.messages.filter(created_us__gt=message.created_us - RATE_LIMIT_WINDOW_US)
    if recent_messages.count() >= RATE_LIMIT_MESSAGES:
        return MAX_BATCH_WINDOW_US
    return min(MAX_BATCH_WINDOW_US, (message.alert_count - 1) * BATCH_WINDOW_PER_ALERT_US)


def _build_batch_title(kinds: Sequence[str]) -> str:
    counts = ", ".join(f"{get_rule_label(kind).lower()} ({count:,})" for kind, count in Counter(kinds).most_common())
    return f"{len(kinds):,} alerts: {counts}"


def deliver_message(message: Message) -> None:
    """Make one attempt to send a claimed `message`, record the result, and release the channel's lease."""
    channel = message.channel
    alerts = sorted(
        Alert.objects.filter(deliveries__message=message),
        key=lambda alert: (-Severity.get_rank(alert.severity), alert.id),
    )
    result = send_alerts(channel, message.public_id, message.title, alerts, message.completed_recipient_indexes)
    current_us = now_us()
    pending_messages = Message.objects.filter(channel=channel, status=Message.Status.PENDING)
    with write_transaction():
        Channel.objects.filter(id=channel.id, leased_until_us=channel.leased_until_us).update(leased_until_us=0)
        if result.rejected_recipients:
            rejected_recipients = list(dict.fromkeys([*message.rejected_recipients, *result.rejected_recipients]))
            pending_messages.filter(id=message.id).update(rejected_recipients=rejected_recipients)
        if result.completed_recipient_indexes:
            _save_completed_recipients(message, result.completed_recipient_indexes)
        if result.error:
            is_expired = current_us - message.created_us > MAX_RETRY_DURATION_US
            pending_messages.filter(id=message.id).update(
                status=Message.Status.FAILED if is_expired else Message.Status.PENDING,
                due_us=current_us + _get_backoff_us(message.attempts),
                error=result.error,
            )
        else:
            pending_messages.filter(id=message.id).update(status=Message.Status.SENT, sent_us=current_us, error="")
            # The receiver is available again, so the channel's other messages skip the rest of their backoff.
            pending_messages.filter(due_us__gt=current_us).update(due_us=current_us)


def _save_completed_recipients(message: Message, indexes: Sequence[int]) -> None:
    """Store `indexes`, which refer to the recipients that the channel had when `message` was claimed."""
    if channel := Channel.objects.filter(id=message.channel_id).first():
        indexes = BACKENDS[channel.kind].map_recipient_indexes(indexes, message.channel.secrets, channel.secrets)
        Message.objects.filter(id=message.id).update(completed_recipient_indexes=indexes)


def _get_backoff_us(attempt_count: int) -> int:
    return min(MAX_BACKOFF_US, SECOND_US << min(attempt_count - 1, 20))


def send_alerts(
    channel: Channel,
    message_id: str,
    title: str,
    alerts: Sequence[Alert],
    completed_recipient_indexes: Sequence[int] = (),
) -> DeliveryResult:
    """Send `alerts` as one message through the channel's backend."""
    inbox_url = settings.PUBLIC_URL + page_urls.build_inbox_url(channel.project_id)
    try:
        backend = BACKENDS[channel.kind].model_validate(channel.secrets)
        envelope = Envelope(
            id=message_id,
            project_name=channel.project.name,
            title=title,
            alerts=alerts,
            inbox_url=inbox_url,
            completed_recipient_indexes=completed_recipient_indexes,
        )
        result = backend.send_message(envelope) or DeliveryResult()
    except DeliveryError as error:
        return DeliveryResult(str(error))
    except ValidationError as error:  # the host was removed from the allowlist after the channel was created
        return DeliveryResult(get_error_message(error.errors()[0]))
    except Exception as error:  # its message and traceback could contain a secret, so only its type is reported
        logger.error("Sending to channel %d raised %s.", channel.id, type(error).__name__)
        return DeliveryResult(f"Sending raised {type(error).__name__}.")
    if rejected_recipients := ", ".join(result.rejected_recipients):
        logger.warning("The mail server of channel %d rejected %s.", channel.id, rejected_recipients)
    return result
