"""Money conversion and formatting. Amounts are integer nanodollars in code, and decimal strings in JSON."""

from decimal import ROUND_HALF_UP, Decimal

NANOS_PER_USD = 10**9
# Upper bounds for one call: its cost, and each of its usage counts.
MAX_COST_USD = 100_000
MAX_COUNT = 10**9
MAX_AMOUNT_USD = 10**9  # for an amount that a user enters, such as a limit

Amount = Decimal | float | int | str


def to_nanos(usd: Amount) -> int:
    """Convert dollars to nanodollars, rounding half up."""
    # Converted through str, so that the float 0.1 is exactly one tenth.
    return int(Decimal(str(usd)).scaleb(9).to_integral_value(ROUND_HALF_UP))


def to_usd(nanos: int) -> str:
    """Convert nanodollars to an exact decimal string with no exponent and no trailing zeros."""
    sign = "-" if nanos < 0 else ""
    dollars, fraction = divmod(abs(nanos), NANOS_PER_USD)
    return f"{sign}{dollars}.{fraction:09}".rstrip("0").rstrip(".")


def format_usd(nanos: int) -> str:
    """Format nanodollars for display: rounded to cents from $1 up, and to at least two significant digits below."""
    sign = "-" if nanos < 0 else ""
    magnitude = abs(nanos)
    if magnitude == 0 or magnitude >= NANOS_PER_USD:
        decimal_places = 2
    else:
        leading_zero_count = 9 - len(str(magnitude))
        decimal_places = min(9, max(4, leading_zero_count + 2))
    rounded = Decimal(magnitude).scaleb(-9).quantize(Decimal(1).scaleb(-decimal_places), ROUND_HALF_UP)
    dollars, fraction = f"{rounded:,f}".split(".")
    return f"{sign}${dollars}.{fraction.rstrip('0'):0<2}"


def format_exact_usd(nanos: int) -> str:
    """Format nanodollars for display without rounding, with at least two decimal places."""
    dollars, _, fraction = to_usd(nanos).partition(".")
    return f"${dollars}.{fraction:0<2}"


def format_amount(amount: int, unit: str) -> str:
    """Format `amount` for display in a budget's `unit`: `usd` (given in nanodollars), `tokens` or `steps`."""
    if unit == "usd":
        return format_usd(amount)
    return f"{amount:,} {unit.removesuffix('s') if amount == 1 else unit}"
