"""The forms for a price override and a discount."""

import re
from typing import Any

from django import forms

from runtab.core.names import MAX_NAME_LENGTH
from tracker.prices.services import MAX_RATE

# A comma that cannot be a thousands separator: `2,5` and `0,075` match, and `1,250` does not.
_DECIMAL_COMMA = re.compile(r"(0|\d*(?=,(\d{1,2}|\d{4,})$)),\d+")


class RateField(forms.DecimalField):
    """A rate in US dollars. It accepts `$2.50` and `2,50` as well as `2.5`."""

    def __init__(self, label: str, placeholder: str = "") -> None:
        super().__init__(
            label=label,
            required=False,
            min_value=0,
            max_value=MAX_RATE,
            decimal_places=12,
            widget=forms.TextInput({"inputmode": "decimal", "placeholder": placeholder}),
            error_messages={"invalid": "Write a number of dollars such as 2.50, with no thousands separator."},
        )

    def to_python(self, value: Any) -> Any:
        text = (value or "").replace("$", "").strip()
        return super().to_python(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)


class PercentField(forms.DecimalField):
    """A percentage from 0 to 100. It accepts `12.5%` and `12,5` as well as `12.5`."""

    def __init__(self, label: str) -> None:
        super().__init__(
            label=label,
            min_value=0,
            max_value=100,
            decimal_places=4,
            widget=forms.TextInput({"inputmode": "decimal"}),
            error_messages={"invalid": "Write a percentage such as 15."},
        )

    def to_python(self, value: Any) -> Any:
        return super().to_python((value or "").replace("%", "").replace(",", ".").strip())


class DatedRuleForm(forms.Form):
    since = forms.DateField(
        label="From", required=False, widget=forms.DateInput({"type": "date"}), help_text="Leave empty for all time."
    )


class DiscountForm(DatedRuleForm):
    provider = forms.CharField(
        max_length=MAX_NAME_LENGTH, required=False, help_text="Such as openai or aws. Leave empty for any."
    )
    model = forms.CharField(
        label="Only this model", max_length=MAX_NAME_LENGTH, required=False, help_text="Leave empty for all models."
    )
    discount_percent = PercentField("Percent off")


class PriceRuleForm(DatedRuleForm):
    model = forms.CharField(max_length=MAX_NAME_LENGTH, help_text="The name as it appears in your runs.")
    alias_of = forms.CharField(
        label="Or price it as",
        max_length=MAX_NAME_LENGTH,
        required=False,
        help_text="For a deployment name: the model behind it, such as gpt-4o or azure/gpt-4o.",
    )
    free = forms.BooleanField(label="Or it is free, as a local model is", required=False)
    input_usd_per_million = RateField("Input")
    output_usd_per_million = RateField("Output")
    cache_read_usd_per_million = RateField("Cache reads", "In proportion")
    cache_write_usd_per_million = RateField("Cache writes", "In proportion")
    cache_write_1h_usd_per_million = RateField("Cache writes, 1 hour", "In proportion")
    web_search_usd_per_thousand = RateField("1,000 web searches", "As in the catalog")
