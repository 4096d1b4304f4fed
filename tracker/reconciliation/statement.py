"""What an importer returns: a provider's costs and token counts, by day, model and token type."""

from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from enum import StrEnum

from runtab.core.money import to_nanos
from runtab.core.names import normalize_name

MAX_LINE_USD = 10**8
SERVICE_TIERS = ("batch", "flex", "priority")  # each has its own rates, so it is compared as a separate model

type AmountsByModel = dict[str, dict[str, int]]  # by model name, then by `TokenType`


class StatementError(Exception):
    """The provider's costs could not be read. The message is shown to the user."""


class TokenType(StrEnum):
    INPUT = "input"  # excludes cache reads and writes
    CACHE_READ = "cache_read"
    CACHE_WRITE = "cache_write"
    OUTPUT = "output"
    OTHER = "other"  # a fee, or a cost that the provider does not break down


@dataclass
class Statement:
    """A day that is a key of `costs` or `tokens` is covered completely, even if it has no entries."""

    costs: dict[date, AmountsByModel] = field(default_factory=dict)
    tokens: dict[date, AmountsByModel] = field(default_factory=dict)

    def add_cost(self, day: date, model: str, label: str, usd: Decimal, currency: str = "usd") -> None:
        """Add a charge. `label` is the provider's name for its token type."""
        if currency.lower() not in ("usd", "$", "us$"):
            raise StatementError(f"The currency must be USD, got {currency[:20]!r}.")
        if not usd.is_finite() or abs(usd) > MAX_LINE_USD:
            raise StatementError(f"A cost must be at most ${MAX_LINE_USD:,}, got {usd:.3g}.")
        _add_amount(self.costs.setdefault(day, {}), model, label, to_nanos(usd))

    def add_tokens(self, day: date, model: str, label: str, count: int) -> None:
        _add_amount(self.tokens.setdefault(day, {}), model, label, count)

    def add_quantity(self, day: date, model: str, label: str, quantity: Decimal, unit: str) -> None:
        """Add an OpenAI line item's quantity, unless `unit` is not one of tokens."""
        if tokens_per_unit := {"tokens": 1, "1000_tokens": 1000}.get(unit.lower()):
            self.add_tokens(day, model, label, round(quantity * tokens_per_unit))


def split_line_item(line_item: str) -> tuple[str, str]:
    """Return the model and the token label in an OpenAI line item, such as `batch api | gpt-4o, cached input`."""
    name, _, label = line_item.rpartition("|")[2].partition(",")
    return (name.strip(), label) if label else ("", "")


def add_service_tier(model: str, description: str) -> str:
    """Return `model`, followed by the service tier in parentheses if `description` names one."""
    tier = next((tier for tier in SERVICE_TIERS if tier in description.lower()), None)
    return f"{model} ({tier})" if model and tier else model


def split_service_tier(name: str) -> tuple[str, str]:
    """The inverse of `add_service_tier`."""
    model, _, tier = name.removesuffix(")").rpartition(" (")
    return (model, tier) if tier in SERVICE_TIERS else (name, "")


def classify_token_label(label: str) -> TokenType:
    """Map a provider's label, such as `cached input` or `input_no_cache`, to a token type."""
    label = label.lower()
    if "write" in label or "creation" in label:
        return TokenType.CACHE_WRITE
    if "cache" in label and "uncached" not in label and "no_cache" not in label:
        return TokenType.CACHE_READ
    if "output" in label:
        return TokenType.OUTPUT
    return TokenType.INPUT if "input" in label else TokenType.OTHER


def _add_amount(amounts: AmountsByModel, model: str, label: str, amount: int) -> None:
    if amount:
        amount_by_type = amounts.setdefault(normalize_name(model).lower(), {})
        token_type = classify_token_label(label).value
        amount_by_type[token_type] = amount_by_type.get(token_type, 0) + amount
