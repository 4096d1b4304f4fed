"""Runs the alert jobs in this process until they have no work left."""

from tracker.alerts import delivery, jobs
from tracker.alerts.models import Alert


def evaluate_alerts():
    """Evaluate all pending changes, and return the alerts that were raised."""
    last_alert = Alert.objects.order_by("id").last()
    while jobs.evaluate_changes():
        pass
    return list(Alert.objects.filter(id__gt=last_alert.id if last_alert else 0).order_by("id"))


def list_open_alerts(api):
    """Evaluate all pending changes and resolve alerts, then return the open alerts from the API, newest first."""
    evaluate_alerts()
    while jobs.resolve_alerts():
        pass
    return api.get("/alerts", open="true")["results"]


def deliver_alerts():
    """Attempt every due message. It runs on this thread, because another would not see the test's transaction."""
    while channel_ids := delivery.find_ready_channels():
        for channel_id in channel_ids:
            delivery.deliver_message(delivery.claim_message(channel_id))
