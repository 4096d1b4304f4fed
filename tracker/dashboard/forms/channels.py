"""Forms for alert channels. They validate with the API's schemas, so pages and the API accept the same values."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from django import forms
from django.http import QueryDict
from django.shortcuts import get_object_or_404
from pydantic import ValidationError

from tracker.alerts.channels import BACKENDS
from tracker.alerts.channels.base import FormField
from tracker.alerts.models import Channel, Severity
from tracker.alerts.schemas import Routing
from tracker.dashboard.forms.editing import EditForm, ValueLoader
from tracker.dashboard.validation_messages import describe_field_error
from tracker.runs.models import Agent

_MIN_SEVERITY_LABELS = {
    Severity.INFO.value: "Every alert",
    Severity.WARNING.value: "Warning and critical",
    Severity.CRITICAL.value: "Only critical",
}
_AGENT_SEPARATOR = re.compile(r"[,;\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC COMMA}]")


class _ChannelForm(EditForm):
    """A channel's name and filters, and the fields that its backend declares.

    A valid form has the former in `routing`, and those of the latter that are not blank in `backend_values`.
    """

    name = forms.CharField(max_length=100, help_text="How it is listed. Its URL is never shown again.")
    min_severity = forms.ChoiceField(label="Send", choices=_MIN_SEVERITY_LABELS)
    agents = forms.CharField(
        label="Only about these agents",
        required=False,
        widget=forms.Textarea({"rows": 2, "placeholder": "All agents, and the project as a whole"}),
        help_text="Separate names with commas, or put one on each line.",
    )

    def __init__(self, data: QueryDict | None, channel: Channel, load_values: ValueLoader | None = None) -> None:
        self.channel = channel
        self.backend_class = BACKENDS[channel.kind]
        super().__init__(data, load_values, initial={"name": self.backend_class.label})
        for field in self.backend_class.form_fields:
            self.fields[field.name] = self.build_backend_field(field)
        self.order_fields([field.name for field in self.backend_class.form_fields])

    def build_backend_field(self, field: FormField) -> forms.CharField:
        widget: forms.Widget
        if field.is_password:
            widget = forms.PasswordInput({"autocomplete": "new-password"})
        else:
            widget = forms.TextInput({"placeholder": field.placeholder, "autocomplete": "off", "spellcheck": "false"})
        is_required = self.backend_class.model_fields[field.name].is_required()
        return forms.CharField(label=field.label, help_text=field.help_text, required=is_required, widget=widget)

    def clean_agents(self) -> list[str]:
        """Split each line at its commas, unless the whole line is the name of a known agent."""
        lines = [line.strip() for line in self.cleaned_data["agents"].splitlines()]
        separated_lines = [line for line in lines if _AGENT_SEPARATOR.search(line)]
        agents = Agent.objects.filter(project_id=self.channel.project_id, name__in=separated_lines[:1000])
        known_names = {*self.channel.agents, *agents.values_list("name", flat=True)}
        names = (
            name.strip() for line in lines for name in ([line] if line in known_names else _AGENT_SEPARATOR.split(line))
        )
        return list(dict.fromkeys(filter(None, names)))

    def clean(self) -> None:
        if self.errors:
            return
        self.backend_values = {
            field.name: field.parse(text)
            for field in self.backend_class.form_fields
            if (text := self.cleaned_data[field.name])
        }
        with self.catch_schema_errors():
            self.routing = Routing(**{name: self.cleaned_data[name] for name in Routing.model_fields}).model_dump()

    @contextmanager
    def catch_schema_errors(self) -> Iterator[None]:
        """Suppress pydantic's `ValidationError`, and add each of its errors to the field with the same name."""
        try:
            yield
        except ValidationError as error:
            for detail in error.errors():
                self.add_error(str(detail["loc"][0]), describe_field_error(detail))


class NewChannelForm(_ChannelForm):
    """`channel` is unsaved, and has only a project and a kind. A valid form has its settings in `backend`."""

    def clean(self) -> None:
        super().clean()
        if not self.errors:
            with self.catch_schema_errors():
                self.backend = self.backend_class.model_validate({"kind": self.channel.kind, **self.backend_values})


class ChannelEditForm(_ChannelForm):
    """A stored secret is never rendered, so a blank backend field keeps its value."""

    def __init__(self, data: QueryDict | None, channel: Channel) -> None:
        super().__init__(data, channel, partial(_load_values, channel.id))
        if any(map(channel.secrets.get, self.backend_class.login_fields)):
            self.fields["remove_login"] = forms.BooleanField(label="Remove the username and password", required=False)
            names = list(self.fields)
            self.order_fields([*names[: names.index(self.backend_class.login_fields[-1]) + 1], "remove_login"])

    def build_backend_field(self, field: FormField) -> forms.CharField:
        form_field = super().build_backend_field(field)
        form_field.required = False
        if field.is_secret and self.channel.secrets.get(field.name):
            form_field.widget.attrs["placeholder"] = "Saved. Leave empty to keep it."
        return form_field

    def clean(self) -> None:
        super().clean()
        if not self.errors and self.cleaned_data.get("remove_login"):
            self.backend_values |= dict.fromkeys(self.backend_class.login_fields, "")


def _load_values(channel_id: int) -> dict[str, Any]:
    channel = get_object_or_404(Channel, id=channel_id)
    values = {"name": channel.name, "min_severity": channel.min_severity, "agents": "\n".join(channel.agents)}
    for field in BACKENDS[channel.kind].form_fields:
        value = channel.secrets.get(field.name, "")
        if field.is_secret:
            values[f"stored {field.name}"] = value
        else:
            values[field.name] = field.format(value)
    return values
