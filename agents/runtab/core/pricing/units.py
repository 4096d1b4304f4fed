"""The billing units: genai-prices' usage keys, and those that it lacks.

A unit's dimensions determine how it nests: its count is part of the count of every unit with a subset of them.
"""

from typing import NamedTuple

from genai_prices.data_units import unit_data


class Unit(NamedTuple):
    price_key: str  # the name of its rate, such as input_mtok
    per: int  # the count that the rate pays for
    dimensions: frozenset[tuple[str, str]]

    def has_dimension(self, name: str, value: str) -> bool:
        return (name, value) in self.dimensions


UNITS = {
    key: Unit(fields["price_key"], fields["per"], frozenset(fields["dimensions"].items()))
    for key, fields in unit_data.items()
}
UNITS["cache_write_12h_tokens"] = Unit(
    "cache_write_12h_mtok", 10**6, UNITS["cache_write_tokens"].dimensions | {("cache_ttl", "12h")}
)

USAGE_KEYS_BY_PRICE_KEY = {unit.price_key: key for key, unit in UNITS.items()}
TOKEN_KEYS = frozenset(key for key, unit in UNITS.items() if unit.has_dimension("family", "tokens"))
# Maps each usage key to the keys whose counts include its count.
ANCESTOR_KEYS = {
    key: frozenset(other_key for other_key, other in UNITS.items() if other.dimensions < unit.dimensions)
    for key, unit in UNITS.items()
}

# Providers bill these subsets at the rate of their total, unless they publish another.
_INHERITING_DIMENSIONS = frozenset(
    (
        ("modality", "text"),
        ("token_type", "reasoning"),
        ("token_type", "citation"),
        ("token_type", "tool"),
        ("cache_ttl", "5m"),
        ("direction", "input"),  # of audio seconds
        ("direction", "output"),
    )
)
_INHERITING_INPUT_DIMENSIONS = _INHERITING_DIMENSIONS | {("modality", "image"), ("modality", "video")}


def find_rated_keys(priced_keys: frozenset[str]) -> frozenset[str]:
    """Return the usage keys whose rate is known, given that a model has rates for `priced_keys`."""
    input_dimensions = _INHERITING_INPUT_DIMENSIONS
    if "cache_read_tokens" in priced_keys:  # the catalog covers this model's cache, so a write has no surcharge
        input_dimensions |= {("token_type", "cache_write")}
    rated_keys = set(priced_keys)
    for key, unit in UNITS.items():
        inheriting = input_dimensions if unit.has_dimension("direction", "input") else _INHERITING_DIMENSIONS
        priced_ancestors = (UNITS[ancestor_key] for ancestor_key in ANCESTOR_KEYS[key] & priced_keys)
        if any(unit.dimensions - ancestor.dimensions <= inheriting for ancestor in priced_ancestors):
            rated_keys.add(key)
    return frozenset(rated_keys)
