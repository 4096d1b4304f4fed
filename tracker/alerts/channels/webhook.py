"""Sends JSON that is signed according to the Standard Webhooks specification."""

import secrets
from base64 import b64encode
from typing import Literal

import orjson
from django.utils import timezone
from pydantic import Field
from standardwebhooks import Webhook

from tracker.alerts.channels import ssrf_guard
from tracker.alerts.channels.base import ChannelBackend, Envelope, FormField
from tracker.alerts.schemas import AlertEvent

# Together with the alert ids, this stays below 100 kB, the default body size limit of some servers.
MAX_LISTED_BYTES = 80_000


def _generate_secret() -> str:
    return f"whsec_{b64encode(secrets.token_bytes(32)).decode()}"


class WebhookBackend(ChannelBackend):
    label = "Webhook"
    form_fields = (
        FormField(
            name="url",
            label="URL",
            placeholder="https://example.com/hooks/runtab",
            help_text="Receives JSON, signed with the channel's own secret.",
        ),
    )

    kind: Literal["webhook"]
    url: ssrf_guard.AllowedHttpUrl
    secret: str = Field(
        default_factory=_generate_secret, pattern=r"^whsec_([A-Za-z0-9+/]{4}){8,21}([A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?$"
    )

    def send_message(self, envelope: Envelope) -> None:
        body = _build_body(envelope)
        now = timezone.now()
        headers = {
            "webhook-id": envelope.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": Webhook(self.secret).sign(envelope.id, now, body),
        }
        ssrf_guard.post_json(self.url, body, headers)


def _build_body(envelope: Envelope) -> bytes:
    """Return the JSON payload: the ids of all alerts, and as many full alerts as fit in MAX_LISTED_BYTES."""
    events = []
    remaining_bytes = MAX_LISTED_BYTES
    for alert in envelope.alerts:
        event = AlertEvent.model_validate(alert).model_dump_json().encode()
        remaining_bytes -= len(event)
        if remaining_bytes < 0:
            break
        events.append(orjson.Fragment(event))
    data = {
        "project": envelope.project_name,
        "title": envelope.title,
        "alerts": events,
        "alert_ids": [alert.id for alert in envelope.alerts],
    }
    timestamp = max(alert.created_at for alert in envelope.alerts)
    return orjson.dumps({"type": "alerts", "timestamp": timestamp, "data": data})
