"""The settings pages for alert channels."""

from typing import NamedTuple

from django.contrib import messages
from django.db.models import OuterRef, Subquery
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from tracker.accounts.forms import catch_validation_error
from tracker.alerts import channel_services
from tracker.alerts.channels import BACKENDS
from tracker.alerts.models import Channel, Message
from tracker.dashboard.decorators import PageRequest, admin_view, project_view
from tracker.dashboard.forms.channels import ChannelEditForm, NewChannelForm


class ChannelRow(NamedTuple):
    channel: Channel
    kind_label: str
    latest_message: Message | None


@project_view
def channel_list(request: PageRequest) -> HttpResponse:
    return _render_channel_list(request)


@admin_view
@never_cache
def channel_create(request: PageRequest, kind: str) -> HttpResponse:
    """Create a channel. A signing secret is shown in the POST response, since a redirect would have to read it back."""
    if kind not in BACKENDS:
        raise Http404
    form = NewChannelForm(request.POST or None, Channel(project=request.project, kind=kind))
    if form.is_valid():
        actor = request.user.get_username()
        try:
            channel = channel_services.create_channel(request.project.id, actor, form.backend, **form.routing)
        except channel_services.ChannelLimitError as error:
            form.add_error(None, str(error))
        else:
            messages.success(request, f"{channel.name} will get alerts from now on.")
            if signing_secret := channel.secrets.get("secret"):
                return _render_channel_list(request, signing_secret)
            return redirect("channels", request.project.id)
    return render(request, "alerts/channel.html", {"form": form, "channel": None, "kind_label": BACKENDS[kind].label})


@admin_view
@never_cache
def channel_edit(request: PageRequest, channel_id: int) -> HttpResponse:
    channel = _get_channel_or_404(request, channel_id)
    form = ChannelEditForm(request.POST or None, channel)
    if form.is_valid():
        with catch_validation_error(form), form.catch_schema_errors(), form.lock_for_save(request.project.id):
            saved = channel_services.update_channel(
                channel, request.user.get_username(), form.routing, form.backend_values
            )
            messages.success(request, f"{saved.name} is saved.")
            return redirect("channels", request.project.id)
    return render(request, "alerts/channel.html", {"form": form, "channel": channel})


@admin_view
@require_POST
def channel_send_test(request: PageRequest, channel_id: int) -> HttpResponse:
    channel = _get_channel_or_404(request, channel_id)
    if error := channel_services.send_test_message(channel):
        messages.error(request, f"The test of {channel.name} failed. {error}")
    else:
        messages.success(request, f"{channel.name} took the test message.")
    return redirect("channels", request.project.id)


@admin_view
@require_POST
def channel_delete(request: PageRequest, channel_id: int) -> HttpResponse:
    channel = _get_channel_or_404(request, channel_id)
    channel_services.delete_channel(channel, request.user.get_username())
    messages.success(request, f"{channel.name} is deleted.")
    return redirect("channels", request.project.id)


def _render_channel_list(request: PageRequest, signing_secret: str = "") -> HttpResponse:
    latest_message_id = Subquery(
        Message.objects.filter(channel=OuterRef("id")).order_by("-created_us").values("id")[:1]
    )
    channels = request.project.channels.defer("secrets").annotate(latest_message_id=latest_message_id).order_by("id")
    messages_by_id = Message.objects.in_bulk([channel.latest_message_id for channel in channels])
    rows = [
        ChannelRow(
            channel=channel,
            kind_label=BACKENDS[channel.kind].label,
            latest_message=messages_by_id.get(channel.latest_message_id),
        )
        for channel in channels
    ]
    context = {
        "rows": rows,
        "kind_labels": {kind: backend.label for kind, backend in BACKENDS.items()},
        "signing_secret": signing_secret,
    }
    return render(request, "alerts/channels.html", context)


def _get_channel_or_404(request: PageRequest, channel_id: int) -> Channel:
    return get_object_or_404(Channel, project=request.project, id=channel_id)
