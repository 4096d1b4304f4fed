"""Sends to Discord, PagerDuty and Telegram through Apprise.

Apprise opens its own connections, which bypass the SSRF guard. Therefore only services with a fixed host are allowed,
and only in URLs without options: an option can enable redirects, or load a template from a file or another URL.
"""

import logging
import re
from typing import Literal

from pydantic import Field, field_validator

from tracker.alerts.channels import ssrf_guard
from tracker.alerts.channels.base import ChannelBackend, DeliveryError, Envelope, FormField, escape_mentions
from tracker.alerts.models import Severity

_ALLOWED_URL = re.compile(
    r"discord://\d+/[\w-]+"
    r"|pagerduty://[\w+-]+@[\w+-]+(\?region=eu)?"
    r"|tgram://(bot)?\d+:[\w-]+/(-?\d+|@?[A-Za-z]\w+)(:\d+)?",
    re.ASCII,
)
_DISCORD_WEBHOOK_PREFIX = re.compile(r"^https://discord(app)?\.com/api/webhooks/")
_MARKDOWN_CHARACTER = re.compile(r"[\\*_~`|<>#\[\]]")
_MAX_LENGTHS = {"discord": 1900, "pagerduty": 1000, "tgram": 3500}
_NOTIFY_TYPES: dict[str, str] = {Severity.INFO: "info", Severity.WARNING: "warning", Severity.CRITICAL: "failure"}

logging.getLogger("apprise").disabled = True  # its warnings contain parts of URLs, which are secrets


class AppriseBackend(ChannelBackend):
    label = "Discord, PagerDuty or Telegram"
    form_fields = (
        FormField(
            name="url",
            label="URL",
            help_text="A Discord webhook's URL, pagerduty://INTEGRATION_KEY@API_KEY or tgram://BOT_TOKEN/CHAT_ID.",
        ),
    )

    kind: Literal["apprise"]
    url: str = Field(max_length=500)

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        """Return `url` in Apprise's syntax, if it is one of the allowed forms."""
        url = _DISCORD_WEBHOOK_PREFIX.sub("discord://", url.rstrip("/"))
        if not _ALLOWED_URL.fullmatch(url):
            raise ValueError(
                "Use a Discord webhook's URL, pagerduty://INTEGRATION_KEY@API_KEY or tgram://BOT_TOKEN/CHAT_ID, "
                "with no options."
            )
        return url

    def send_message(self, envelope: Envelope) -> None:
        import apprise  # imported on first use, because it is large and slow to load

        url = self.url
        scheme = url.partition(":")[0]
        if scheme == "pagerduty":  # a retry is merged into the incident that the first attempt opened
            url += f"{'&' if '?' in url else '?'}dedup={envelope.id}"
        asset = apprise.AppriseAsset(app_id="runtab", http_redirects=False, async_mode=False)
        client = apprise.Apprise(url, asset=asset)
        result = client.notify(
            envelope.render_text(_escape_markdown if scheme == "discord" else escape_mentions, _MAX_LENGTHS[scheme]),
            notify_type=_NOTIFY_TYPES[envelope.alerts[0].severity],
            body_format=apprise.NotifyFormat.TEXT,
            timeout=ssrf_guard.TIMEOUT_S,
        )
        if not result:
            raise DeliveryError("The service rejected the message, or was unreachable.")


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_CHARACTER.sub(r"\\\g<0>", escape_mentions(text))
