"""The alert inbox, the rule settings and the delivery log."""

from functools import partial
from typing import NamedTuple

from django.contrib import messages
from django.core.exceptions import BadRequest
from django.http import HttpResponse, QueryDict
from django.shortcuts import get_object_or_404, redirect, render
from django.template.defaultfilters import pluralize
from django.urls import reverse
from django.views.decorators.http import require_POST

from tracker.accounts.forms import catch_validation_error
from tracker.alerts import channel_services, services
from tracker.alerts.models import Alert, AlertQuerySet, Delivery, Message
from tracker.common.timestamps import to_us
from tracker.dashboard.decorators import PageRequest, project_view, read_only_view
from tracker.dashboard.forms.alerts import AlertFilterForm, CursorForm, RuleSettingsForm
from tracker.dashboard.forms.common import disable_fields
from tracker.db.pagination import get_page

PAGE_SIZE = 50
MUTE_DURATION_LABELS = {"1": "an hour", "24": "a day", "168": "a week"}  # by number of hours
_SEVERITY_CSS_CLASSES = {"critical": "error", "warning": "warning", "info": "info"}


class AlertRow(NamedTuple):
    alert: Alert
    css_class: str
    created_us: int


@project_view
def alert_list(request: PageRequest) -> HttpResponse:
    filter_form = _validate_params(AlertFilterForm, request.GET)
    alerts, next_cursor = get_page(_filter_alerts(request, filter_form), filter_form.cleaned_data["cursor"], PAGE_SIZE)
    context = {
        "filter_form": filter_form,
        "show_all": filter_form.cleaned_data["all"],
        "rows": [AlertRow(alert, _SEVERITY_CSS_CLASSES[alert.severity], to_us(alert.created_at)) for alert in alerts],
        "cursor": filter_form.cleaned_data["cursor"],
        "next_cursor": next_cursor,
        "open_count": Alert.objects.open().filter(project=request.project).count(),
        "has_channels": request.project.channels.exists(),
        "mutes": services.get_active_mutes(request.project.id),
        "mute_durations": MUTE_DURATION_LABELS,
    }
    return render(request, "alerts/inbox.html", context)


@read_only_view
def alert_detail(request: PageRequest, alert_id: int) -> HttpResponse:
    """List the occurrences of an alert."""
    alert = get_object_or_404(Alert, project=request.project, id=alert_id)
    cursor = _validate_params(CursorForm, request.GET).cleaned_data["cursor"]
    occurrences, next_cursor = get_page(alert.occurrences.all(), cursor, PAGE_SIZE)
    context = {"alert": alert, "occurrences": occurrences, "cursor": cursor, "next_cursor": next_cursor}
    return render(request, "alerts/detail.html", context)


@project_view
@require_POST
def alert_acknowledge(request: PageRequest, alert_id: int) -> HttpResponse:
    services.acknowledge_alerts(Alert.objects.filter(project=request.project, id=alert_id), request.user.get_username())
    return _redirect_to_inbox(request)


@project_view
@require_POST
def alert_acknowledge_all(request: PageRequest) -> HttpResponse:
    """Acknowledge the filtered alerts up to `cursor`, the newest id on the page. The user has not seen later ones."""
    newest_seen_id = _validate_params(CursorForm, request.POST).cleaned_data["cursor"] or 0
    alerts = _filter_alerts(request, _validate_params(AlertFilterForm, request.GET))
    alert_count = services.acknowledge_alerts(alerts.open().filter(id__lte=newest_seen_id), request.user.get_username())
    messages.success(request, f"Acknowledged {alert_count:,} alert{pluralize(alert_count)}.")
    return _redirect_to_inbox(request)


@project_view
@require_POST
def alert_mute(request: PageRequest, alert_id: int) -> HttpResponse:
    hours = request.POST.get("hours", "")
    if hours not in MUTE_DURATION_LABELS:
        raise BadRequest(f"hours must be one of {', '.join(MUTE_DURATION_LABELS)}, got {hours!r}.")
    alert = get_object_or_404(Alert, project=request.project, id=alert_id)
    services.create_mute(alert, int(hours), request.user.get_username())
    return _redirect_to_inbox(request)


@project_view
@require_POST
def alert_unmute(request: PageRequest, mute_id: int) -> HttpResponse:
    services.delete_mute(get_object_or_404(request.project.mutes, id=mute_id))
    return _redirect_to_inbox(request)


@project_view
def rule_settings(request: PageRequest) -> HttpResponse:
    project_id = request.project.id
    form = RuleSettingsForm(request.POST or None, partial(RuleSettingsForm.load_values, project_id))
    if form.is_valid():
        with catch_validation_error(form), form.lock_for_save(project_id):
            services.update_rule_settings(project_id, **form.cleaned_data)
            messages.success(request, "The rules are saved.")
            return redirect("alert_rules", project_id)
    if not request.is_admin:
        disable_fields(form)
    return render(request, "alerts/rules.html", {"form": form})


@project_view
def message_list(request: PageRequest) -> HttpResponse:
    """Show the delivery log. With `?unsent`, omit the messages that every recipient has."""
    cursor = _validate_params(CursorForm, request.GET).cleaned_data["cursor"]
    unsent_only = "unsent" in request.GET
    queryset = (
        Message.objects.filter(channel__project=request.project).select_related("channel").defer("channel__secrets")
    )
    if unsent_only:
        queryset = queryset.exclude(status=Message.Status.SENT, rejected_recipients=[])
    channel_messages, next_cursor = get_page(queryset, cursor, PAGE_SIZE)
    context = {
        "channel_messages": channel_messages,
        "cursor": cursor,
        "next_cursor": next_cursor,
        "queued_alert_count": Delivery.objects.filter(channel__project=request.project, message=None).count(),
        "unsent_only": unsent_only,
    }
    return render(request, "alerts/log.html", context)


@project_view
@require_POST
def message_retry(request: PageRequest, message_id: int) -> HttpResponse:
    channel_services.retry_message(get_object_or_404(Message, channel__project=request.project, id=message_id))
    messages.success(request, "The message will be tried again in a moment.")
    return redirect("alert_log", request.project.id)


def _validate_params[Form: CursorForm](form_class: type[Form], params: QueryDict) -> Form:
    """Return the valid bound form, or raise `BadRequest`."""
    form = form_class(params)
    if not form.is_valid():
        raise BadRequest(f"Invalid parameters:\n{form.errors.as_text()}")
    return form


def _filter_alerts(request: PageRequest, filter_form: AlertFilterForm) -> AlertQuerySet:
    alerts = Alert.objects.filter(project=request.project)
    if kind := filter_form.cleaned_data["kind"]:
        alerts = alerts.filter(kind=kind)
    return alerts if filter_form.cleaned_data["all"] else alerts.open()


def _redirect_to_inbox(request: PageRequest) -> HttpResponse:
    return redirect(reverse("alerts", args=[request.project.id], query=request.GET))
