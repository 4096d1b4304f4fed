"""The interface of a channel backend: validated settings, their form fields, and a method that sends a message."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict
from pydantic_core import ErrorDetails

from tracker.alerts.models import Alert

_SEPARATOR = "\n\n"
_FOOTER_RESERVE = 30  # characters for the footer, excluding its URL


class DeliveryError(Exception):
    """A failed attempt. The message is displayed and logged, so it must not contain a URL, host or credential."""


class DeliveryResult(NamedTuple):
    """The outcome of one attempt."""

    error: str = ""  # why the message needs another attempt
    completed_recipient_indexes: Sequence[int] = ()  # the recipients that need no further attempt
    rejected_recipients: Sequence[str] = ()  # the addresses among those that this attempt found to be invalid


class Envelope(NamedTuple):
    """Everything that a backend needs to send one message."""

    id: str  # the same on every attempt
    project_name: str
    title: str
    alerts: Sequence[Alert]  # in descending order of severity
    inbox_url: str
    completed_recipient_indexes: Sequence[int] = ()  # the recipients that need no further attempt

    def render_text(self, escape: Callable[[str], str] = str, max_length: int = 20_000, max_alerts: int = 10) -> str:
        """Render the message as plain text.

        `escape` is applied to all text that can contain a user-supplied name, and not to the dashboard's URLs.
        """
        if len(self.alerts) == 1:
            [alert] = self.alerts
            text = escape(f"{self.title}\n{alert.detail}".strip())
            return f"{text[: max_length - len(alert.url) - 1]}\n{alert.url}"
        heading = escape(self.title)
        remaining_length = max_length - len(heading) - len(self.inbox_url) - _FOOTER_RESERVE
        paragraphs = []
        for alert in self.alerts[:max_alerts]:
            paragraph = escape(f"{alert.title}\n{alert.detail}".strip()) + f"\n{alert.url}"
            remaining_length -= len(paragraph) + len(_SEPARATOR)
            if remaining_length < 0:
                break
            paragraphs.append(paragraph)
        if omitted_count := len(self.alerts) - len(paragraphs):
            paragraphs.append(f"And {omitted_count:,} more: {self.inbox_url}")
        return _SEPARATOR.join([heading, *paragraphs])


class FormField(NamedTuple):
    """The text input with which the dashboard edits the backend field `name`."""

    name: str
    label: str
    placeholder: str = ""
    help_text: str = ""
    is_secret: bool = True  # its stored value is never shown
    is_password: bool = False
    parse: Callable[[str], Any] = str  # converts the submitted text to the field's value
    format: Callable[[Any], str] = str  # the inverse of `parse`


class ChannelBackend(BaseModel):
    """One kind of channel. Its fields are stored in `Channel.secrets`, and include `kind`, its key in the registry."""

    model_config = ConfigDict(str_strip_whitespace=True, hide_input_in_errors=True)

    label: ClassVar[str]
    form_fields: ClassVar[Sequence[FormField]]
    login_fields: ClassVar[Sequence[str]] = ()  # the optional username and password

    @abstractmethod
    def send_message(self, envelope: Envelope) -> DeliveryResult | None:
        """Return when the receiver has accepted `envelope`, or raise DeliveryError, within `ssrf_guard.TIMEOUT_S`.

        A backend with several recipients returns a result if some of them did not accept it.
        """

    @classmethod
    def apply_changes(cls, stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Self:
        """Return the `stored` settings with `changes`. Raises `ValidationError`, also for a field of another kind."""
        return cls.model_validate({**stored, **changes}, extra="forbid")

    @staticmethod
    def map_recipient_indexes(indexes: Sequence[int], old: Mapping[str, Any], new: Mapping[str, Any]) -> list[int]:
        """Return the indexes, in the settings `new`, of the recipients that have `indexes` in the settings `old`."""
        recipients = {old["recipients"][index] for index in indexes}
        return [index for index, recipient in enumerate(new.get("recipients", ())) if recipient in recipients]


def escape_mentions(text: str) -> str:
    """Insert a zero-width space into mentions and URLs, which chat applications detect even in plain text."""
    return text.replace("@", "@\u200b").replace("://", ":\u200b//")


def get_error_message(error: ErrorDetails) -> str:
    """Return the message of a validation error. It omits the rejected value, which can be a secret."""
    return error["msg"].removeprefix("Value error, ")
