"""The registry of channel backends. To add one, subclass `ChannelBackend` in a new module and list it here."""

from tracker.alerts.channels.apprise import AppriseBackend
from tracker.alerts.channels.base import ChannelBackend
from tracker.alerts.channels.email import EmailBackend
from tracker.alerts.channels.slack import SlackBackend
from tracker.alerts.channels.webhook import WebhookBackend

BACKENDS: dict[str, type[ChannelBackend]] = {
    "webhook": WebhookBackend,
    "slack": SlackBackend,
    "email": EmailBackend,
    "apprise": AppriseBackend,
}
