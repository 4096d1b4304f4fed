"""Normalizes and validates usernames, labels and time zones. The `clean_*` functions raise ValidationError."""

import unicodedata
from functools import cache
from zoneinfo import available_timezones

from django.contrib.auth.models import User
from django.contrib.auth.validators import UnicodeUsernameValidator
from django.core.exceptions import ValidationError
from django.core.validators import MaxLengthValidator

MAX_USERNAME_LENGTH = 150
MAX_LABEL_LENGTH = 100


def normalize_username(raw_username: str) -> str:
    return User.normalize_username(raw_username).strip().lower()


def clean_username(raw_username: str) -> str:
    username = normalize_username(raw_username)
    MaxLengthValidator(MAX_USERNAME_LENGTH)(username)
    UnicodeUsernameValidator(message="A username is made of letters, digits and @ . + - _")(username)
    return username


def clean_label(raw_label: str) -> str:
    """Return the name of a key or project in NFC form, with whitespace collapsed."""
    label = unicodedata.normalize("NFC", " ".join(raw_label.split()))
    if len(label) > MAX_LABEL_LENGTH:
        raise ValidationError(f"A name may have at most {MAX_LABEL_LENGTH} characters, got {len(label)}.")
    for character in label:
        if unicodedata.category(character) in ("Cc", "Cs"):
            raise ValidationError(f"A name may not contain control characters, got U+{ord(character):04X}.")
    return label


def clean_project_name(raw_name: str) -> str:
    if name := clean_label(raw_name):
        return name
    raise ValidationError("A project needs a name.")


def clean_time_zone(raw_time_zone: str) -> str:
    """Return the canonical IANA name. Case is ignored, and spaces stand for underscores."""
    if time_zone := get_time_zones().get("_".join(raw_time_zone.lower().split())):
        return time_zone
    raise ValidationError(
        f"A time zone is an IANA name, such as Europe/Paris or UTC, got {raw_time_zone[:MAX_LABEL_LENGTH]!r}."
    )


@cache
def get_time_zones() -> dict[str, str]:
    """Return every IANA time zone name, keyed by its lowercase form."""
    return {name.lower(): name for name in sorted(available_timezones() - {"Factory", "localtime"})}
