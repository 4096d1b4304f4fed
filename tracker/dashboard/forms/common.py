"""Form helpers that several pages share."""

from django import forms

from runtab.core.money import format_exact_usd
from tracker.budgets.models import Budget
from tracker.common import amount_parser


def clean_amount_field(form: forms.Form, field_name: str, unit: str) -> None:
    """Replace the field's cleaned text with an integer of nano-dollars or tokens, or add an error to the field."""
    if text := form.cleaned_data.get(field_name):
        try:
            form.cleaned_data[field_name] = amount_parser.parse_amount(text, unit)
        except ValueError as error:
            form.add_error(field_name, str(error))


def format_amount_input(amount: int, unit: str) -> str:
    """Format `amount` without rounding, as text that `clean_amount_field` parses back to the same value."""
    return format_exact_usd(amount) if unit == Budget.Unit.USD else f"{amount:,}"


def disable_fields(form: forms.Form) -> None:
    for field in form.fields.values():
        field.disabled = True
