"""Forms for budgets, approvals and agent controls."""

from collections.abc import Sequence
from typing import Any

from django import forms
from django.http import QueryDict

from runtab.core.budget import ALL, EACH
from runtab.core.names import MAX_NAME_LENGTH
from tracker.budgets import services, validation
from tracker.budgets.models import DEFAULT_PAUSE_TIMEOUT_S, Budget, default_thresholds
from tracker.dashboard.forms.common import clean_amount_field, format_amount_input
from tracker.dashboard.forms.editing import EditForm, ValueLoader

_PERIOD_LABELS = {
    "run": "per run",
    "hour": "per hour",
    "day": "per day",
    "week": "per week",
    "month": "per month",
    "total": "in total",
}
_ACTION_LABELS = {
    "alert": "Alert, and let the agent carry on",
    "stop": "Stop the agent before the call that would overspend",
    "pause": "Pause that call until an admin grants more or denies it",
}
_OUTAGE_LABELS = {"stop": "Wait a minute, then stop", "continue": "Carry on, and perhaps overspend"}


class BudgetForm(EditForm):
    name = forms.CharField(
        max_length=MAX_NAME_LENGTH,
        required=False,
        widget=forms.TextInput({"placeholder": "Optional", "autocomplete": "off"}),
        help_text="Unique in the project. A budget file refers to it by this name.",
    )
    overrides = forms.TypedChoiceField(
        label="Exception to",
        coerce=int,
        required=False,
        help_text="That default does not apply within this budget's scope.",
    )
    agent = forms.CharField(
        max_length=MAX_NAME_LENGTH,
        required=False,
        widget=forms.TextInput({"list": "agents", "placeholder": "All agents together", "autocomplete": "off"}),
        help_text=f"A name. {EACH} gives each agent this budget, and name-{EACH} each agent with that prefix.",
    )
    sub_agents = forms.BooleanField(label="Count the calls of its sub-agents", required=False, initial=True)
    user = forms.CharField(
        label="End user",
        max_length=MAX_NAME_LENGTH,
        required=False,
        widget=forms.TextInput({"placeholder": "Everyone together", "autocomplete": "off"}),
        help_text=f"One end user, or {EACH} to give each of them this budget.",
    )
    tag = forms.CharField(
        max_length=MAX_NAME_LENGTH,
        required=False,
        widget=forms.TextInput({"list": "tags", "placeholder": "Any tags", "autocomplete": "off"}),
        help_text=f"Such as team:core, or team:{EACH} to give each team this budget.",
    )
    limit = forms.CharField(
        help_text="Such as $0.50, 2M or 2,000,000.", widget=forms.TextInput({"autocomplete": "off"})
    )
    unit = forms.ChoiceField(choices={"usd": "US dollars", "tokens": "tokens"}, initial="usd")
    period = forms.ChoiceField(choices=_PERIOD_LABELS, initial="day")
    action = forms.ChoiceField(label="At the limit", choices=_ACTION_LABELS, initial="alert", widget=forms.RadioSelect)
    thresholds = forms.CharField(
        label="Alert at these percentages", required=False, initial=", ".join(map(str, default_thresholds()))
    )
    on_outage = forms.ChoiceField(
        label="When an agent cannot reach the tracker", choices=_OUTAGE_LABELS, initial="stop"
    )
    pause_timeout_s = forms.IntegerField(
        label="Seconds that a paused call waits",
        min_value=1,
        max_value=services.MAX_PAUSE_TIMEOUT_S,
        initial=DEFAULT_PAUSE_TIMEOUT_S,
    )

    def __init__(
        self,
        data: QueryDict | None,
        load_values: ValueLoader | None = None,
        initial: dict[str, Any] | None = None,
        defaults: Sequence[Budget] = (),
    ) -> None:
        """`defaults` are the budgets that this one may override."""
        super().__init__(data, load_values, initial=initial)
        choices = [("", "No default"), *((default.id, str(default)) for default in defaults)]
        self.fields["overrides"].choices = choices  # type: ignore[attr-defined]

    @classmethod
    def build_initial(cls, budget: Budget) -> dict[str, Any]:
        return {
            **{name: getattr(budget, name) for name in cls.base_fields},
            "overrides": budget.overrides_id or "",
            "limit": format_amount_input(budget.limit, budget.unit),
            "thresholds": ", ".join(map(str, budget.thresholds)),
        }

    @classmethod
    def build_exception_initial(cls, default: Budget) -> dict[str, Any]:
        """Return the settings of `default`, without its name, its limit and the patterns that an exception replaces."""
        scope = {name: getattr(default, name).removesuffix(EACH) for name in ("agent", "user", "tag")}
        return cls.build_initial(default) | scope | {"name": "", "limit": "", "overrides": default.id}

    def add_problems(self, error: validation.InvalidBudgetError) -> None:
        for problem in error.problems:
            self.add_error(problem.field, problem.message)

    def clean_tag(self) -> str:
        try:
            return validation.normalize_budget_tag(self.cleaned_data["tag"])
        except ValueError as error:
            raise forms.ValidationError(str(error)) from error

    def clean_thresholds(self) -> list[int]:
        """Parse percentages that are separated by commas, semicolons or spaces, such as `50%, 90`."""
        raw_values = self.cleaned_data["thresholds"].translate(str.maketrans(",;%", "   ")).split()
        if len(raw_values) > services.MAX_THRESHOLD_COUNT:
            raise forms.ValidationError(
                f"Enter at most {services.MAX_THRESHOLD_COUNT} percentages, got {len(raw_values)}."
            )
        percentage_field = forms.IntegerField(min_value=1, max_value=services.MAX_THRESHOLD_PERCENT)
        return sorted({percentage_field.clean(raw_value) for raw_value in raw_values})

    def clean(self) -> None:
        if unit := self.cleaned_data.get("unit"):
            clean_amount_field(self, "limit", unit)

    def build_draft(self, project_id: int) -> Budget | None:
        """Return an unsaved budget from the fields that are valid, or None without a valid unit and period."""
        self.full_clean()
        values = self.cleaned_data
        if "unit" not in values or "period" not in values:
            return None
        return services.build_budget(
            project_id=project_id,
            agent=values.get("agent", ALL),
            user=values.get("user", ALL),
            tag=values.get("tag", ALL),
            unit=values["unit"],
            period=values["period"],
            limit=values.get("limit", 0),
        )


class GrantForm(forms.Form):
    """The amount that an admin grants to a paused call, in the budget's `unit`."""

    amount = forms.CharField(label="Amount to add to the limit")

    def __init__(self, data: QueryDict | None, unit: str, initial_amount: int) -> None:
        super().__init__(data, initial={"amount": format_amount_input(initial_amount, unit)})
        self.unit = unit

    def clean(self) -> None:
        clean_amount_field(self, "amount", self.unit)


class AgentControlForm(forms.Form):
    """An agent's flags. They use `TextInput` because a checkbox widget would parse "0" as true."""

    name = forms.CharField(max_length=MAX_NAME_LENGTH)
    suspended = forms.BooleanField(required=False, widget=forms.TextInput)
    stop_loops = forms.BooleanField(required=False, widget=forms.TextInput)
