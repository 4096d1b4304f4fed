"""Describes pydantic's validation errors in plain language, for pages."""

from pydantic import ValidationError
from pydantic_core import ErrorDetails

MAX_VALUE_LENGTH = 60

# By the prefix of the error's type. Each is formatted with the error's context.
_REQUIREMENTS = {
    "bool": "yes or no",
    "date": "a date or a time, such as 2026-06-01 or 2026-06-01T09:30",
    "decimal": "a number",
    "enum": "one of {expected}",
    "float": "a number",
    "greater_than_equal": "at least {ge}",
    "greater_than": "more than {gt}",
    "int": "a whole number",
    "less_than_equal": "at most {le}",
    "less_than": "less than {lt}",
    "literal": "one of {expected}",
    "string_too_long": "at most {max_length} characters long",
    "url": "a URL, such as https://example.com/path",
}


def describe_validation_error(error: ValidationError) -> str:
    """Return one sentence for each invalid parameter."""
    return " ".join(map(_describe_error, error.errors()))


def describe_field_error(detail: ErrorDetails) -> str:
    """Return a message to show beside a form field. It omits the rejected value, which can be a secret."""
    requirement = _find_requirement(detail)
    return f"This must be {requirement}." if requirement else _get_reason(detail)


def _describe_error(detail: ErrorDetails) -> str:
    name = f"“{detail['loc'][0]}”" if detail["loc"] else "The query"
    if requirement := _find_requirement(detail):
        return f"{name} must be {requirement}, not “{str(detail['input'])[:MAX_VALUE_LENGTH]}”."
    reason = _get_reason(detail).rstrip(".")
    return f"{name} is not valid: {reason[:1].lower()}{reason[1:]}."


def _find_requirement(detail: ErrorDetails) -> str | None:
    for prefix, requirement in _REQUIREMENTS.items():
        if detail["type"].startswith(prefix):
            return requirement.format(**detail.get("ctx", {})).replace("'", "")
    return None


def _get_reason(detail: ErrorDetails) -> str:
    return detail["msg"].removeprefix("Value error, ")
