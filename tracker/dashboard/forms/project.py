"""Forms for a project's settings, members and API keys."""

from typing import Any

from django import forms
from django.forms.utils import flatatt
from django.utils.html import format_html
from django.utils.safestring import SafeString

from runtab.core.names import MAX_NAME_LENGTH
from tracker.accounts import projects
from tracker.accounts.key_binding import clean_bound_tags
from tracker.accounts.models import ApiKey, Member
from tracker.accounts.validators import MAX_LABEL_LENGTH, MAX_USERNAME_LENGTH, get_time_zones
from tracker.dashboard.forms.editing import EditForm
from tracker.dashboard.templatetags.ui import render_select_options


class FastSelect(forms.Select):
    """A select for many choices. Django renders one template per option, which takes 60 ms for all time zones."""

    def render(self, name: str, value: Any, attrs: dict[str, Any] | None = None, renderer: Any = None) -> SafeString:
        attributes = flatatt({**self.attrs, **(attrs or {})})
        options = render_select_options({key: str(label) for key, label in self.choices}, value)
        return format_html('<select name="{}"{}>{}</select>', name, attributes, options)


def _get_time_zone_choices() -> list[tuple[str, str]]:
    return [(zone, zone.replace("_", " ")) for zone in get_time_zones().values()]


class ProjectForm(EditForm):
    name = forms.CharField(max_length=MAX_LABEL_LENGTH)
    time_zone = forms.ChoiceField(
        choices=_get_time_zone_choices,
        widget=FastSelect,
        help_text="Days, weeks and months begin in this zone, in charts and budgets alike.",
    )


class RetentionForm(EditForm):
    retention_days = forms.IntegerField(
        label="Days to keep content",
        required=False,
        min_value=1,
        max_value=projects.MAX_RETENTION_DAYS,
        widget=forms.NumberInput({"placeholder": "No limit"}),
    )


class ContentDeletionForm(forms.Form):
    user = forms.CharField(label="End user", required=False)
    trace_id = forms.CharField(label="Or run id", required=False)


class ErasureForm(forms.Form):
    end_user = forms.CharField(label="Id to erase", widget=forms.TextInput({"autocomplete": "off"}))


class ProjectDeletionForm(forms.Form):
    name = forms.CharField(label="Type the project's name to confirm", widget=forms.TextInput({"autocomplete": "off"}))


class InviteForm(forms.Form):
    username = forms.CharField(
        max_length=MAX_USERNAME_LENGTH,
        help_text="A name or an email address. You get a link to send them.",
        widget=forms.TextInput({"autocomplete": "off", "autocapitalize": "none"}),
    )
    role = forms.ChoiceField(choices=Member.Role.choices, initial=Member.Role.VIEWER)


class ApiKeyForm(forms.Form):
    name = forms.CharField(max_length=MAX_LABEL_LENGTH, required=False, help_text="Where the key will be used.")
    scope = forms.ChoiceField(
        choices={
            ApiKey.Scope.INGEST: "Ingest: an agent reports steps and obeys budgets",
            ApiKey.Scope.READ: "Read: runs, usage and metrics",
            ApiKey.Scope.ADMIN: "Admin: everything in this project",
        },
        initial=ApiKey.Scope.INGEST,
        widget=forms.RadioSelect,
    )
    agent = forms.CharField(
        max_length=MAX_NAME_LENGTH,
        required=False,
        help_text="All that an ingest key sends is attributed to this agent, whichever one it names.",
    )
    user = forms.CharField(
        label="End user",
        max_length=MAX_NAME_LENGTH,
        required=False,
        help_text="Likewise for the end user.",
    )
    tags = forms.CharField(
        required=False, help_text="Such as team:core, env:prod. An ingest key's sender cannot override them."
    )

    def clean_tags(self) -> list[str]:
        tags = [tag for part in self.cleaned_data["tags"].split(",") if (tag := part.strip())]
        clean_bound_tags(tags)
        return tags

    def clean(self) -> None:
        is_bound = any(map(self.cleaned_data.get, ("agent", "user", "tags")))
        if is_bound and self.cleaned_data.get("scope") != ApiKey.Scope.INGEST:
            self.add_error("scope", "Only an ingest key can have an agent, an end user or tags.")
