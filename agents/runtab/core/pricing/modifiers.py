"""Normalizes the price modifiers in a call's context: its service tier, speed, region and any others."""

from collections.abc import Iterable

# The values that select a model's standard rates.
_STANDARD_VALUES = {
    "service_tier": ("default", "standard", "standard_only", "auto", "on_demand", "unspecified"),
    "speed": ("standard",),
    "processing": ("standard",),
    "inference_geo": ("global", "not_available"),
    "region": ("global",),
}
_INHERITED_KEYS = ("service_tier", "processing", "inference_geo", "region", "platform")


def normalize_modifiers(context: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the items of `context` that may change the rates, spelled as the catalog spells them."""
    modifiers = {}
    for key, value in context:
        value = value.lower().removeprefix("service_tier_")
        if (key, value) == ("service_tier", "batch"):
            key = "processing"
        if value and value not in _STANDARD_VALUES.get(key, ()):
            modifiers[key] = value
    return modifiers


def select_inherited_modifiers(context: dict[str, str]) -> dict[str, str]:
    """Return the items of a call's `context` that also apply to the calls that the provider makes on its behalf."""
    return {key: value for key, value in context.items() if key in _INHERITED_KEYS}
