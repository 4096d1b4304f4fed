"""Sends plain-text email through the channel's own SMTP server."""

import re
import smtplib
import socket
from collections.abc import Mapping
from contextlib import closing
from email.message import EmailMessage
from email.utils import format_datetime
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote

import pydantic
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from pydantic import AfterValidator, AnyUrl, Field, UrlConstraints, field_validator
from pydantic_core import InitErrorDetails

from tracker.alerts.channels import ssrf_guard
from tracker.alerts.channels.base import ChannelBackend, DeliveryError, DeliveryResult, Envelope, FormField

MAX_REPLY_BYTES = 64 * 1024
_DEFAULT_PORTS = {"smtp": 587, "smtps": 465}


def _validate_address(text: str) -> str:
    """Return the email address `text` with its domain encoded as IDNA."""
    try:
        validate_email(text)
    except ValidationError:
        raise ValueError("This is not an email address.") from None
    local_part, _, domain = text.rpartition("@")
    return f"{local_part}@{domain.encode('idna').decode()}"


def _add_default_scheme(url: str) -> str:
    if "://" in url:
        return url
    scheme = "smtps" if url.endswith(f":{_DEFAULT_PORTS['smtps']}") else "smtp"
    return f"{scheme}://{url}"


def _get_server(url: AnyUrl) -> tuple[str, int]:
    return unquote(url.host or "").strip("[]").lower(), url.port or _DEFAULT_PORTS[url.scheme]


def _split_addresses(text: str) -> list[str]:
    return re.findall(r"[^\s,;]+", text)


Address = Annotated[str, AfterValidator(_validate_address)]
Credential = Annotated[str, Field(max_length=1000, pattern=r"^[ -~]*$")]  # smtplib can send only ASCII


class EmailBackend(ChannelBackend):
    label = "Email"
    form_fields = (
        FormField(
            name="url",
            label="Mail server",
            placeholder="smtp://mail.example.com:587",
            help_text="smtp:// for STARTTLS, or smtps:// for TLS.",
            parse=_add_default_scheme,
        ),
        FormField(name="username", label="Username"),
        FormField(name="password", label="Password", is_password=True),
        FormField(name="sender", label="From", placeholder="runtab@example.com", is_secret=False),
        FormField(
            name="recipients",
            label="To",
            placeholder="ops@example.com, finance@example.com",
            is_secret=False,
            parse=_split_addresses,
            format=", ".join,
        ),
    )
    login_fields = ("username", "password")

    kind: Literal["email"]
    url: Annotated[AnyUrl, UrlConstraints(max_length=2000, allowed_schemes=list(_DEFAULT_PORTS), host_required=True)]
    username: Credential = ""
    password: Credential = ""
    sender: Address
    recipients: list[Address] = Field(min_length=1, max_length=50)

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: AnyUrl) -> AnyUrl:
        ssrf_guard.validate_host(url.host, url.port or _DEFAULT_PORTS[url.scheme])
        return url

    @classmethod
    def apply_changes(cls, stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Self:
        """Also ensure that a stored password is sent only to the host and port that it was entered for."""
        backend = super().apply_changes(stored, changes)
        is_same_server = _get_server(backend.url) == _get_server(AnyUrl(stored["url"]))
        if "url" in changes and backend.url.password:  # the URL's own login replaces the stored one
            return super().apply_changes({**stored, "username": "", "password": ""}, changes)
        if is_same_server or "password" in changes or not backend.password:
            return backend
        error = ValueError("The mail server has changed, so enter its password, or remove the username and password.")
        details = InitErrorDetails(type="value_error", loc=("password",), input=None, ctx={"error": error})
        raise pydantic.ValidationError.from_exception_data(cls.__name__, [details])

    def send_message(self, envelope: Envelope) -> DeliveryResult:
        host, port = _get_server(self.url)
        username = self.username or unquote(self.url.username or "")
        with ssrf_guard.open_connection(host, port) as connection:
            # Plaintext is used only for a relay on a private network, and only without credentials.
            needs_starttls = bool(username) or ssrf_guard.is_public_address(connection.getpeername()[0])
            if self.url.scheme == "smtps":
                connection = ssrf_guard.get_tls_context().wrap_socket(connection, server_hostname=host)
                needs_starttls = False
            try:
                with closing(_SmtpSession(host, connection)) as session:
                    if needs_starttls:
                        session.starttls(context=ssrf_guard.get_tls_context())
                    if username:
                        session.login(username, self.password or unquote(self.url.password or ""))
                    result = self._send_to_recipients(session, envelope)
                    session.putcmd("quit")
                    return result
            except smtplib.SMTPNotSupportedError:
                raise DeliveryError("The mail server does not support STARTTLS or authentication.") from None
            except smtplib.SMTPAuthenticationError:
                raise DeliveryError("The mail server rejected the username and password.") from None
            except smtplib.SMTPRecipientsRefused:
                raise DeliveryError("The mail server rejected every recipient.") from None
            except smtplib.SMTPResponseException as error:
                raise DeliveryError(f"The mail server responded with code {error.smtp_code}.") from None

    def _send_to_recipients(self, session: smtplib.SMTP, envelope: Envelope) -> DeliveryResult:
        """Send to the remaining recipients. Only those that the server defers with a 4xx code are retried."""
        pending_addresses = [
            address
            for index, address in enumerate(self.recipients)
            if index not in envelope.completed_recipient_indexes
        ]
        if not pending_addresses:  # they have been removed from the channel
            return DeliveryResult()
        try:
            refusals = session.send_message(self._build_mail(envelope), to_addrs=pending_addresses)
        except smtplib.SMTPRecipientsRefused as error:
            # Until some recipient has the mail, it stays unsent, so that correcting the channel delivers it.
            if not envelope.completed_recipient_indexes or error.recipients.keys() != set(pending_addresses):
                raise
            refusals = error.recipients
        deferred_addresses = [address for address, (code, _) in refusals.items() if code < 500]
        return DeliveryResult(
            error=f"The mail server deferred {', '.join(deferred_addresses)}." if deferred_addresses else "",
            completed_recipient_indexes=[
                index for index, address in enumerate(self.recipients) if address not in deferred_addresses
            ],
            rejected_recipients=[address for address in refusals if address not in deferred_addresses],
        )

    def _build_mail(self, envelope: Envelope) -> EmailMessage:
        mail = EmailMessage()
        # `=?` would start an RFC 2047 encoded word, which can decode to any text.
        mail["Subject"] = f"[runtab] {envelope.title}".replace("=?", "= ?")
        mail["From"] = self.sender
        mail["To"] = ", ".join(self.recipients)
        mail["Date"] = format_datetime(envelope.alerts[0].created_at)
        mail["Message-ID"] = f"<{envelope.id}@{self.sender.rpartition('@')[2]}>"
        mail["Auto-Submitted"] = "auto-generated"
        mail.set_content(envelope.render_text(max_length=100_000, max_alerts=50), cte="quoted-printable")
        return mail


class _SmtpSession(smtplib.SMTP):
    """An SMTP client that uses an open connection, and reads at most MAX_REPLY_BYTES from it."""

    def __init__(self, host: str, connection: socket.socket) -> None:
        self._connection = connection
        super().__init__(host, local_hostname="runtab.localhost")

    def _get_socket(self, *_: Any) -> socket.socket:
        return self._connection

    def getreply(self) -> tuple[int, bytes]:
        assert self.sock
        self.file = self.file or _BoundedReader(self.sock)
        return super().getreply()


class _BoundedReader:
    """A line reader that reports end of file after MAX_REPLY_BYTES."""

    def __init__(self, connection: socket.socket) -> None:
        self._file = connection.makefile("rb")
        self._remaining_bytes = MAX_REPLY_BYTES
        self.close = self._file.close

    def readline(self, limit: int) -> bytes:
        line = self._file.readline(min(limit, self._remaining_bytes))
        self._remaining_bytes -= len(line)
        return line
