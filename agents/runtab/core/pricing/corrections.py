"""What the providers' price lists say and the genai-prices catalog does not, or has wrong. `catalog` applies these.

A price modifier that neither the catalog nor a correction covers makes a cost an estimate, so add a correction only
when there is a source for it.
"""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple


class DerivedRate(NamedTuple):
    """A rate that is `factor` times the rate of `base_key`."""

    base_key: str
    factor: Decimal = Decimal(1)


@dataclass(frozen=True, kw_only=True)
class Correction:
    """Conditions on a call, and their effects on its rates. Dates and hours are in UTC."""

    entries: str  # a pattern for the start of `provider/model`, where the provider may be `vertex_ai`
    source: str
    since: date = date.min
    before: date = date.max
    weekdays: Container[int] = range(7)  # 0 is Monday
    hours: Container[int] = range(24)
    modifier: str = ""  # a pattern for a `key=value` of the call's context that the catalog has no rates for

    price_time: datetime | None = None  # use the catalog's rates at this time
    price_hour: int | None = None  # use the catalog's rates at this hour of the call's day
    token_multiplier: Decimal = Decimal(1)
    derived_rates: Mapping[str, DerivedRate] = field(default_factory=dict)  # for usage keys that have no rate
    minimum_counts: Mapping[str, int] = field(default_factory=dict)
    unknown_rate: str = ""  # the name of a rate that the catalog only approximates

    def is_active(self, called_at: datetime) -> bool:
        is_in_period = self.since <= called_at.date() < self.before
        return is_in_period and called_at.weekday() in self.weekdays and called_at.hour in self.hours


_REGIONAL_MULTIPLIER = Decimal("1.1")
_GEMINI = "(google|vertex_ai)/gemini"
_DEEPSEEK_V4 = "deepseek/deepseek-(v4-|flash)"
_DEEPSEEK_OFF_PEAK_HOUR = 12
_DEEPSEEK_SOURCE = "https://github.com/pydantic/genai-prices/issues/582"
_ANTHROPIC_PRICES = "https://platform.claude.com/docs/en/about-claude/pricing"
_GEMINI_PRICES = "https://ai.google.dev/gemini-api/docs/pricing"
_OPENAI_PRICES = "https://developers.openai.com/api/docs/pricing"
_OPENAI_DATA_RESIDENCY = "https://developers.openai.com/api/docs/guides/data-residency"
_VERTEX_PRICES = "https://cloud.google.com/vertex-ai/generative-ai/pricing"

# Of the corrections for one modifier, the first that applies is used.
CORRECTIONS = (
    # Regions.
    Correction(
        entries="anthropic/",  # models before 4.6 reject the parameter
        modifier="inference_geo=us",
        token_multiplier=_REGIONAL_MULTIPLIER,
        source=f"{_ANTHROPIC_PRICES}#data-residency-pricing",
    ),
    Correction(
        entries=r"openai/gpt-(5\.[4-9]|[6-9])",  # released on or after 2026-03-05
        modifier="region=.+",
        token_multiplier=_REGIONAL_MULTIPLIER,
        source=_OPENAI_DATA_RESIDENCY,
    ),
    Correction(
        entries=r"openai/(ft:)?(gpt-[34]|gpt-5(\.[1-3])?(-|$)|o[134]|text-embedding|whisper|tts-1|gpt-image-1)",
        modifier="region=.+",
        source=_OPENAI_DATA_RESIDENCY,
    ),
    Correction(
        entries="vertex_ai/claude-(3|4-|(opus|sonnet)-4-[01]$)",
        modifier="region=.+",
        source=f"{_VERTEX_PRICES}#claude-models",
    ),
    Correction(
        entries="vertex_ai/claude-",
        modifier="region=.+",
        token_multiplier=_REGIONAL_MULTIPLIER,
        source=f"{_VERTEX_PRICES}#claude-models",
    ),
    Correction(
        entries="vertex_ai/gemini-[3-9]",
        since=date(2026, 7, 1),
        modifier="region=.+",
        token_multiplier=_REGIONAL_MULTIPLIER,
        source=_VERTEX_PRICES,
    ),
    Correction(
        entries="vertex_ai/(gemini-([1-3]|embedding-001|live-2)|text-)", modifier="region=.+", source=_VERTEX_PRICES
    ),
    Correction(
        entries="mistral/",
        modifier="region=(eu|us)",
        token_multiplier=_REGIONAL_MULTIPLIER,
        source="https://docs.mistral.ai/inference/regional-inference",
    ),
    # Service tiers. Priority is 1.75 to 2 times the standard rates, depending on the model, so it is not listed.
    Correction(
        entries=_GEMINI,
        modifier="service_tier=flex|processing=batch",
        token_multiplier=Decimal("0.5"),
        source="https://ai.google.dev/gemini-api/docs/optimization",
    ),
    # Rates that the catalog omits.
    Correction(
        entries="openai/gpt-6",
        derived_rates={"cache_write_12h_tokens": DerivedRate("input_tokens", Decimal(2))},
        source=_OPENAI_PRICES,
    ),
    Correction(
        entries="(anthropic/|vertex_ai/|google/|aws/.*)claude",
        derived_rates={"cache_write_1h_tokens": DerivedRate("input_tokens", Decimal(2))},
        source=f"{_ANTHROPIC_PRICES}#prompt-caching",
    ),
    Correction(
        entries=f"{_GEMINI}-(?!embedding)",  # the catalog has an audio rate wherever it differs from the text rate
        derived_rates={
            "input_audio_tokens": DerivedRate("input_tokens"),
            "cache_audio_read_tokens": DerivedRate("cache_read_tokens"),
        },
        source=_GEMINI_PRICES,
    ),
    Correction(
        entries=f"{_GEMINI}.*-(tts|translate)",
        derived_rates={"output_audio_tokens": DerivedRate("output_tokens")},
        source=_GEMINI_PRICES,
    ),
    Correction(
        entries="(openai|azure)/gpt-4o-mini-tts",
        derived_rates={"output_audio_tokens": DerivedRate("output_tokens")},
        source=_OPENAI_PRICES,
    ),
    Correction(
        entries="(openai|azure)/gpt-image-",
        derived_rates={"output_image_tokens": DerivedRate("output_tokens")},
        source=_OPENAI_PRICES,
    ),
    Correction(
        entries="openai-decisions/",  # output is free
        derived_rates={"output_tokens": DerivedRate("input_tokens", Decimal(0))},
        source="https://developers.openai.com/api/docs/guides/decisions#pricing-and-availability",
    ),
    Correction(
        entries="groq/whisper-large-v3",
        minimum_counts={"audio_seconds": 10, "input_audio_seconds": 10},
        source="https://console.groq.com/docs/speech-to-text",
    ),
    Correction(
        entries="perplexity/sonar(?!-deep-research)",  # the fee per request depends on the search context size
        unknown_rate="requests",
        source="https://docs.perplexity.ai/getting-started/pricing",
    ),
    Correction(
        entries="(openai|azure)/gpt-.*-search-",  # these search on every call, and do not report it
        unknown_rate="web_searches",
        source=_OPENAI_PRICES,
    ),
    # Dates and times.
    Correction(
        entries="vertex_ai/gemini-2.5-pro$",  # only the Gemini API bills it as its successor
        since=date(2026, 12, 1),
        price_time=datetime(2026, 11, 30, tzinfo=UTC),
        source=_VERTEX_PRICES,
    ),
    Correction(
        entries=_DEEPSEEK_V4, before=date(2026, 8, 17), price_hour=_DEEPSEEK_OFF_PEAK_HOUR, source=_DEEPSEEK_SOURCE
    ),
    Correction(
        entries=_DEEPSEEK_V4,
        since=date(2026, 8, 23),
        weekdays=(5, 6),
        price_hour=_DEEPSEEK_OFF_PEAK_HOUR,
        source=_DEEPSEEK_SOURCE,
    ),
    Correction(
        entries="deepseek/deepseek-v4-flash",  # the catalog has only the peak rates of its successor
        since=date(2026, 8, 17),
        before=date(2026, 9, 10),
        hours=(1, 2, 3, 6, 7, 8, 9),
        unknown_rate="peak_hours",
        source=_DEEPSEEK_SOURCE,
    ),
)


@lru_cache(maxsize=1024)
def find_corrections(entry_id: str) -> tuple[Correction, ...]:
    """Return the corrections for the catalog entry `entry_id`, whatever their other conditions."""
    return tuple(correction for correction in CORRECTIONS if re.match(correction.entries, entry_id))
