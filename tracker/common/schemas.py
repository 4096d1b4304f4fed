"""Pydantic field types and a base model, shared by the request schemas of every app.

These are plain assignments because a `type` alias would become a named component in openapi.json.
"""

from datetime import datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from runtab.core.names import MAX_NAME_LENGTH, normalize_name
from tracker.common.amount_parser import parse_amount

# One year inside the range of `datetime`, so that a time zone conversion cannot overflow.
MIN_YEAR = 2
MAX_YEAR = 9998


class Strict(BaseModel):
    """A request body that rejects unknown fields, so that a misspelled setting is not silently ignored."""

    model_config = ConfigDict(extra="forbid")


def _build_amount_validator(unit: str) -> BeforeValidator:
    return BeforeValidator(
        lambda value: None if value is None else parse_amount(value, unit),
        json_schema_input_type=str | float | None,
    )


def _parse_usd_filter(value: object) -> int | None:
    if value is None or not str(value).strip():
        return None
    return parse_amount(value, "usd", allow_zero=True)


def _restore_offset_sign(value: Any) -> Any:
    """Restore the `+` of a UTC offset, which a query string decodes to a space unless it was escaped."""
    if isinstance(value, str) and "T" in value:
        return value.strip().replace(" ", "+")
    return value


def _validate_year(timestamp: datetime) -> datetime:
    if not MIN_YEAR <= timestamp.year <= MAX_YEAR:
        raise ValueError(f"the year must be between {MIN_YEAR} and {MAX_YEAR}, got {timestamp.year}")
    return timestamp


# A name, normalized and truncated as ingest stores it.
Name = Annotated[str, AfterValidator(normalize_name)]
# The same, but a name that is too long is rejected instead of truncated.
BoundedName = Annotated[str, Field(max_length=MAX_NAME_LENGTH), AfterValidator(normalize_name)]

# A positive dollar amount, parsed to nano-dollars.
Nanos = Annotated[int | None, _build_amount_validator("usd"), Field(examples=["5", "$0.50"])]
# The same for a query parameter: zero is valid, and blank means no filter.
NanosFilter = Annotated[int | None, BeforeValidator(_parse_usd_filter, json_schema_input_type=str | float | None)]
# A positive token count.
Tokens = Annotated[int | None, _build_amount_validator("tokens"), Field(examples=[200_000, "2M"])]

# An ISO 8601 date and time, with or without a UTC offset.
Timestamp = Annotated[datetime, BeforeValidator(_restore_offset_sign), AfterValidator(_validate_year)]
