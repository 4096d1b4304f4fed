"""Sends plain text to a Slack incoming webhook."""

import html
from typing import Literal

import orjson

from tracker.alerts.channels import ssrf_guard
from tracker.alerts.channels.base import ChannelBackend, Envelope, FormField, escape_mentions

MAX_TEXT_LENGTH = 4000  # Slack splits a longer message


class SlackBackend(ChannelBackend):
    label = "Slack"
    form_fields = (
        FormField(
            name="url",
            label="URL",
            placeholder="https://hooks.slack.com/services/…",
            help_text="The URL of a Slack incoming webhook.",
        ),
    )

    kind: Literal["slack"]
    url: ssrf_guard.AllowedHttpUrl

    def send_message(self, envelope: Envelope) -> None:
        text = envelope.render_text(_escape_text, MAX_TEXT_LENGTH)
        ssrf_guard.post_json(self.url, orjson.dumps({"text": text, "mrkdwn": False, "unfurl_links": False}))


def _escape_text(text: str) -> str:
    return html.escape(escape_mentions(text), quote=False)
