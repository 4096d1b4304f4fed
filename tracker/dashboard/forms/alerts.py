"""Forms for the alert inbox, the delivery log and the rule settings."""

from typing import Any

from django import forms

from tracker.alerts import services
from tracker.alerts.models import RuleSettings
from tracker.alerts.rules import RULES
from tracker.dashboard.forms.common import clean_amount_field, format_amount_input
from tracker.dashboard.forms.editing import EditForm


class CursorForm(forms.Form):
    """A pagination cursor, which is a row id."""

    cursor = forms.IntegerField(min_value=1, max_value=2**63 - 1, required=False)


class AlertFilterForm(CursorForm):
    """The inbox's query string. Its buttons post to URLs with the same query, and redirect back to the same page."""

    all = forms.BooleanField(required=False)
    kind = forms.ChoiceField(
        choices=lambda: {"": "Every kind"} | {rule.kind: rule.label for rule in RULES.values()}, required=False
    )


def _build_setting_field(name: str, label: str) -> forms.IntegerField:
    min_value, max_value = services.RULE_SETTING_BOUNDS[name]
    return forms.IntegerField(label=label, min_value=min_value, max_value=max_value)


class RuleSettingsForm(EditForm):
    """A project's rule settings. The form shows the enabled kinds, and `cleaned_data` has the disabled ones."""

    kinds_on = forms.MultipleChoiceField(
        label="Raise an alert when",
        choices=lambda: {rule.kind: rule.description for rule in RULES.values()},
        required=False,
        widget=forms.CheckboxSelectMultiple,
    )
    spike_factor = _build_setting_field("spike_factor", "Times the usual spend, at least")
    spike_floor_nanos = forms.CharField(label="Spend in a quarter of an hour, at least")
    failure_percent = _build_setting_field("failure_percent", "Percentage of calls that fail, over")
    failure_min_calls = _build_setting_field("failure_min_calls", "Calls in about an hour, at least")

    @staticmethod
    def load_values(project_id: int) -> dict[str, Any]:
        rule_settings = RuleSettings.get_for_project(project_id)
        return {
            "kinds_on": [kind for kind in RULES if kind not in rule_settings.kinds_off],
            "spike_factor": rule_settings.spike_factor,
            "spike_floor_nanos": format_amount_input(rule_settings.spike_floor_nanos, "usd"),
            "failure_percent": rule_settings.failure_percent,
            "failure_min_calls": rule_settings.failure_min_calls,
        }

    def clean(self) -> None:
        clean_amount_field(self, "spike_floor_nanos", "usd")
        enabled_kinds = self.cleaned_data.pop("kinds_on", ())
        self.cleaned_data["kinds_off"] = [kind for kind in RULES if kind not in enabled_kinds]
