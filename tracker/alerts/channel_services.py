"""User actions on channels. `actor` is the name that the audit log records."""

from collections.abc import Mapping, Sequence
from typing import Any

from tracker.accounts.project_lock import lock_project
from tracker.alerts import delivery
from tracker.alerts.channels import BACKENDS
from tracker.alerts.channels.base import ChannelBackend
from tracker.alerts.models import Alert, Channel, Message, Severity, describe_delivery_problem, new_message_id
from tracker.audit.actions import Action
from tracker.audit.log import record_action
from tracker.common import page_urls
from tracker.common.timestamps import now_us
from tracker.db.transactions import write_transaction

MAX_CHANNELS = 50  # per project


class ChannelLimitError(ValueError):
    """The project already has MAX_CHANNELS channels."""


def create_channel(
    project_id: int,
    actor: str,
    backend: ChannelBackend,
    name: str = "",
    agents: Sequence[str] = (),
    min_severity: str = Severity.INFO,
) -> Channel:
    """Create a channel that sends through `backend`. It receives only alerts that are raised after this call."""
    secrets = backend.model_dump(mode="json")
    with lock_project(project_id):
        if Channel.objects.filter(project_id=project_id).count() >= MAX_CHANNELS:
            raise ChannelLimitError(f"A project can have at most {MAX_CHANNELS} channels.")
        channel = Channel.objects.create(
            project_id=project_id,
            kind=secrets["kind"],
            name=name or backend.label,
            secrets=secrets,
            agents=list(agents),
            min_severity=min_severity,
        )
        record_action(project_id, actor, Action.CHANNEL_CREATED, f"added the {channel.kind} channel {channel.name}")
    return channel


def update_channel(
    channel: Channel, actor: str, routing: Mapping[str, Any], backend_changes: Mapping[str, Any]
) -> Channel:
    """Change some fields of `Routing` and of the channel's backend, and return the updated channel.

    A blank `name` is ignored. Raises `Channel.DoesNotExist`, and pydantic's `ValidationError` for `backend_changes`.
    """
    with lock_project(channel.project_id):
        # The row lock excludes a worker that records an attempt.
        channel = Channel.objects.select_for_update(no_key=True).get(id=channel.id)
        previous_name = channel.name
        previous_secrets = channel.secrets
        routing = {**routing, "name": routing.get("name") or channel.name}
        changed_names = [name for name, value in routing.items() if value != getattr(channel, name)]
        for name, value in routing.items():
            setattr(channel, name, value)
        if backend_changes:
            backend = BACKENDS[channel.kind].apply_changes(previous_secrets, backend_changes)
            channel.secrets = backend.model_dump(mode="json")
        if channel.secrets != previous_secrets:
            changed_names += [name for name, value in channel.secrets.items() if value != previous_secrets.get(name)]
            _reschedule_unsent_messages(channel, previous_secrets)
        if changed_names:
            channel.save(update_fields=[*routing, "secrets"])
            changes = (f"name, to {channel.name}" if name == "name" else name for name in changed_names)
            summary = f"changed the channel {previous_name}: {'; '.join(changes)}"
            record_action(channel.project_id, actor, Action.CHANNEL_CHANGED, summary)
    return channel


def delete_channel(channel: Channel, actor: str) -> None:
    """Delete `channel` with its deliveries and messages."""
    # The project lock excludes concurrent inserts of deliveries.
    with lock_project(channel.project_id):
        # This update takes the row lock, which excludes a concurrent claim that would insert a message.
        if Channel.objects.filter(id=channel.id).update(leased_until_us=0):
            record_action(channel.project_id, actor, Action.CHANNEL_DELETED, f"deleted the channel {channel.name}")
            channel.deliveries.all().delete()
            channel.delete()


def send_test_message(channel: Channel) -> str:
    """Send a sample alert synchronously, bypassing the outbox. Return the problem, or "" if every recipient has it."""
    alert = Alert(
        id=0,
        kind="test",
        severity=Severity.INFO,
        title="This is a test of a runtab alert channel",
        detail="Alerts will arrive here.",
        link=page_urls.build_inbox_url(channel.project_id),
    )
    result = delivery.send_alerts(channel, new_message_id(), alert.title, [alert])
    return describe_delivery_problem(result.error, result.rejected_recipients)


def retry_message(message: Message) -> None:
    """Schedule `message` for an immediate attempt with the same id, unless it has been sent."""
    unsent_message = Message.objects.filter(id=message.id).exclude(status=Message.Status.SENT)
    with write_transaction():
        unsent_message.update(status=Message.Status.PENDING, due_us=now_us())
    message.refresh_from_db()


def _reschedule_unsent_messages(channel: Channel, previous_secrets: Mapping[str, Any]) -> None:
    """Make the pending messages due at once, and keep track of the recipients that have each unsent one."""
    unsent_messages = channel.messages.exclude(status=Message.Status.SENT)
    for message in unsent_messages.exclude(completed_recipient_indexes=[]):
        message.completed_recipient_indexes = BACKENDS[channel.kind].map_recipient_indexes(
            message.completed_recipient_indexes, previous_secrets, channel.secrets
        )
        message.save(update_fields=["completed_recipient_indexes"])
    unsent_messages.filter(status=Message.Status.PENDING).update(due_us=now_us())
