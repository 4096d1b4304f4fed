"""The API for alerts, rule settings and mutes."""

from datetime import datetime
from typing import Annotated, Any

from django.shortcuts import get_object_or_404
from ninja import Router, Schema, Status
from pydantic import Field, GetPydanticSchema
from pydantic_core import core_schema

from runtab.core.money import to_usd
from tracker.accounts.api_keys import ApiRequest, admin_key, read_key
from tracker.alerts import services
from tracker.alerts.models import Alert, Mute, RuleSettings, Severity
from tracker.alerts.rules import RULES
from tracker.alerts.schemas import AlertOut, OccurrenceOut, PageSize
from tracker.common.schemas import BoundedName, Nanos, Strict
from tracker.db.pagination import Cursor, get_offset_page, get_page

router = Router(tags=["alerts"], auth=admin_key)

# The kind of any registered rule.
RuleKind = Annotated[str, GetPydanticSchema(lambda *_: core_schema.literal_schema(list(RULES)))]


class AlertPage(Schema):
    results: list[AlertOut]
    next: int | None


class OccurrencePage(Schema):
    results: list[OccurrenceOut]
    next: int | None


def _build_setting_field(name: str) -> Any:
    bounds = services.RULE_SETTING_BOUNDS[name]
    return Field(None, ge=bounds.minimum, le=bounds.maximum)


class RuleSettingsPatch(Strict):
    kinds_off: list[RuleKind] = Field([], max_length=len(RULES))
    spike_factor: int = _build_setting_field("spike_factor")
    spike_floor_usd: Nanos = None
    failure_percent: int = _build_setting_field("failure_percent")
    failure_min_calls: int = _build_setting_field("failure_min_calls")


class RuleSettingsOut(Schema):
    kinds_off: list[RuleKind]
    spike_factor: int
    spike_floor_usd: str
    failure_percent: int
    failure_min_calls: int

    @staticmethod
    def resolve_spike_floor_usd(rule_settings: RuleSettings) -> str:
        return to_usd(rule_settings.spike_floor_nanos)


class MuteIn(Strict):
    hours: Annotated[int, Field(ge=1, le=24 * 365)]


class MuteOut(Schema):
    id: int
    kind: RuleKind
    agent: str
    until: datetime
    muted_by: str


class MuteList(Schema):
    results: list[MuteOut]
    next: int | None


@router.get("/alerts", response=AlertPage, auth=read_key)
def list_alerts(
    request: ApiRequest,
    open: bool = False,
    kind: RuleKind | None = None,
    severity: Severity | None = None,
    agent: BoundedName | None = None,
    cursor: Cursor | None = None,
    limit: PageSize = 100,
) -> dict[str, Any]:
    """List alerts, newest first. With `open`, list only those that are not acknowledged, muted or resolved."""
    filters = {"project_id": request.auth.project.id, "kind": kind, "severity": severity, "agent": agent}
    query = Alert.objects.filter(**{name: value for name, value in filters.items() if value is not None})
    alerts, next_cursor = get_page(query.open() if open else query, cursor, limit)
    return {"results": [AlertOut.model_validate(alert) for alert in alerts], "next": next_cursor}


@router.get("/alerts/{int:alert_id}", response=AlertOut, auth=read_key)
def get_alert(request: ApiRequest, alert_id: int) -> Alert:
    return get_object_or_404(Alert, project_id=request.auth.project.id, id=alert_id)


@router.get("/alerts/{int:alert_id}/occurrences", response=OccurrencePage, auth=read_key)
def list_occurrences(
    request: ApiRequest, alert_id: int, cursor: Cursor | None = None, limit: PageSize = 100
) -> dict[str, Any]:
    """List the events that an alert counts, newest first."""
    occurrences, next_cursor = get_page(get_alert(request, alert_id).occurrences.all(), cursor, limit)
    return {"results": [OccurrenceOut.model_validate(item) for item in occurrences], "next": next_cursor}


@router.post("/alerts/{int:alert_id}/acknowledge", response=AlertOut)
def acknowledge_alert(request: ApiRequest, alert_id: int) -> Alert:
    query = Alert.objects.filter(project_id=request.auth.project.id, id=alert_id)
    services.acknowledge_alerts(query, request.auth.name)
    return get_alert(request, alert_id)


@router.get("/alert-rules", response=RuleSettingsOut, auth=read_key)
def get_rule_settings(request: ApiRequest) -> RuleSettings:
    return RuleSettings.get_for_project(request.auth.project.id)


@router.patch("/alert-rules", response=RuleSettingsOut)
def update_rule_settings(request: ApiRequest, body: RuleSettingsPatch) -> RuleSettings:
    """Update the rule settings. Omitted fields keep their values."""
    fields = body.model_dump(exclude_unset=True)
    if spike_floor_nanos := fields.pop("spike_floor_usd", None):
        fields["spike_floor_nanos"] = spike_floor_nanos
    return services.update_rule_settings(request.auth.project.id, **fields)


@router.post("/alerts/{int:alert_id}/mute", response=MuteOut)
def mute_alert(request: ApiRequest, alert_id: int, body: MuteIn) -> Mute:
    """For `hours`, record alerts with this alert's kind and agent without delivering them."""
    return services.create_mute(get_alert(request, alert_id), body.hours, request.auth.name)


@router.get("/mutes", response=MuteList, auth=read_key)
def list_mutes(request: ApiRequest, cursor: Cursor | None = None) -> dict[str, Any]:
    page = get_offset_page(services.get_active_mutes(request.auth.project.id), cursor)
    return {"results": page.rows, "next": page.next_cursor}


@router.delete("/mutes/{int:mute_id}", response={204: None})
def delete_mute(request: ApiRequest, mute_id: int) -> Status[None]:
    services.delete_mute(get_object_or_404(Mute, project_id=request.auth.project.id, id=mute_id))
    return Status(204, None)
