"""The JSON representation of alerts, channels and messages, in the API and in webhooks."""

from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, StringConstraints

from runtab.core.names import normalize_name
from tracker.alerts.models import Message, Severity
from tracker.common.schemas import BoundedName
from tracker.common.timestamps import to_datetime

PageSize = Annotated[int, Field(ge=1, le=1000)]


class AlertEvent(BaseModel):
    """The immutable fields of an alert, so that every attempt to send a message has the same body."""

    model_config = ConfigDict(from_attributes=True)

    id: int
    kind: str
    severity: str
    agent: str
    title: str
    detail: str
    url: str
    facts: dict[str, Any]
    created_at: datetime


class AlertOut(AlertEvent):
    title: str = Field(validation_alias=AliasChoices("current_title", "title"))
    count: int = Field(
        validation_alias=AliasChoices("occurrence_count", "count"), description="The number of its occurrences"
    )
    resolved_at: datetime | None
    muted: bool
    acknowledged_at: datetime | None
    acknowledged_by: str


class OccurrenceOut(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    title: str
    url: str
    facts: dict[str, Any]
    created_at: datetime
    resolved_at: datetime | None


class Routing(BaseModel):
    """A channel's name, and the filters that select its alerts."""

    model_config = ConfigDict(extra="forbid", use_enum_values=True)

    name: Annotated[str, StringConstraints(max_length=100), AfterValidator(normalize_name)] = ""
    agents: list[BoundedName] = Field([], max_length=200, description="Empty for every alert of the project")
    min_severity: Severity = Severity.INFO


class ChannelOut(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: int
    kind: str
    name: str
    agents: list[str]
    min_severity: str
    created_at: datetime


class NewChannelOut(ChannelOut):
    secret: str | None = Field(description="A webhook's signing secret. It is never shown again.")


class MessageOut(BaseModel):
    id: str
    channel_id: int
    title: str
    alerts: int
    status: str
    attempts: int
    error: str = Field(description="Why the last attempt failed, and the recipients that a mail server rejected")
    created_at: datetime
    next_attempt_at: datetime | None
    sent_at: datetime | None

    @classmethod
    def from_message(cls, message: Message) -> Self:
        return cls(
            id=message.public_id,
            channel_id=message.channel_id,
            title=message.title,
            status=message.status,
            attempts=message.attempts,
            error=message.problem,
            alerts=message.alert_count,
            created_at=to_datetime(message.created_us),
            next_attempt_at=to_datetime(message.due_us) if message.status == Message.Status.PENDING else None,
            sent_at=to_datetime(message.sent_us) if message.sent_us else None,
        )
