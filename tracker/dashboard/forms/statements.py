"""Forms that send statements and schedule reports."""

from django import forms
from django.http import QueryDict

from tracker.accounts.models import Project
from tracker.alerts.models import Channel
from tracker.statements.lines import format_dimension
from tracker.statements.models import Schedule
from tracker.usage.groups import NAME_FIELDS
from tracker.usage.tags import list_tag_keys


class ChannelChoiceField(forms.ModelChoiceField):  # type: ignore[type-arg]
    def label_from_instance(self, obj: Channel) -> str:
        return obj.name


class RecipientForm(forms.Form):
    channel = ChannelChoiceField(Channel.objects.none(), label="To", empty_label=None)

    def __init__(self, data: QueryDict | None, project: Project) -> None:
        super().__init__(data)
        self.fields["channel"].queryset = project.channels.order_by("name")  # type: ignore[attr-defined]


class ScheduleForm(RecipientForm):
    kind = forms.ChoiceField(label="Send", choices=Schedule.Kind)
    group_by = forms.ChoiceField(label="By")

    def __init__(self, data: QueryDict | None, project: Project) -> None:
        super().__init__(data, project)
        self.fields["group_by"].choices = list_dimension_choices(project.id)  # type: ignore[attr-defined]


def list_dimension_choices(project_id: int) -> dict[str, str]:
    """Return the label of each dimension that the project's spend can be grouped by."""
    choices = {name: format_dimension(name).capitalize() for name in NAME_FIELDS}
    return choices | {f"tag:{key}": f"Tag {key}" for key in list_tag_keys(project_id)}
