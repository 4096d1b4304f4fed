"""The forms of the reconciliation page."""

from django import forms
from pydantic import ValidationError

from tracker.dashboard.forms.editing import EditForm
from tracker.dashboard.validation_messages import describe_field_error
from tracker.reconciliation.schemas import AccountSettings
from tracker.reconciliation.services import get_provider_names


def _get_provider_choices() -> list[tuple[str, str]]:
    return sorted(get_provider_names().items(), key=lambda choice: choice[1].lower())


class CostFileForm(forms.Form):
    provider = forms.ChoiceField(choices=_get_provider_choices)
    file = forms.FileField(
        label="CSV file",
        widget=forms.FileInput(attrs={"accept": ".csv,.tsv,.txt"}),
        help_text="A cost export from OpenAI or Anthropic, Anthropic's token export, or any file with date, model and "
        "cost columns. It replaces the days that it covers.",
    )


class ProviderAccountForm(EditForm):
    provider = forms.ChoiceField(choices=_get_provider_choices)
    admin_key = forms.CharField(
        required=False,
        widget=forms.PasswordInput(attrs={"autocomplete": "off"}),
        help_text="Imports OpenAI's or Anthropic's costs daily. It is never shown again. Leave it empty to keep the "
        "saved key.",
    )
    time_zone = forms.CharField(label="Provider's time zone", initial="UTC")
    delay_hours = forms.IntegerField(label="Reporting delay, hours", initial=24)
    alert_percent = forms.IntegerField(label="Alert above, % of a day", initial=5)
    alert_min_usd = forms.CharField(label="And above, dollars", initial="$1.00")

    def clean(self) -> None:
        """Validate the fields with `AccountSettings`, and store the result as `settings`."""
        values = {
            name: value
            for name, value in self.cleaned_data.items()
            if name not in ("provider", "revision") and value != ""
        }
        try:
            self.settings = AccountSettings.model_validate(values)
        except ValidationError as error:
            for detail in error.errors():
                self.add_error(str(detail["loc"][0]), describe_field_error(detail))
