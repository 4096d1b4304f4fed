"""Finds a model in the genai-prices catalog, under any spelling of its provider and its name."""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from genai_prices.data_snapshot import find_provider_by_id, get_snapshot
from genai_prices.types import ModelInfo, Provider

from runtab.core.pricing.corrections import Correction, find_corrections
from runtab.core.pricing.rates import FREE_RATES, Rates, convert_model_price, multiply_rates
from runtab.core.pricing.units import TOKEN_KEYS
from runtab.core.pricing.usage import Usage

# Prefixes of provider names that the catalog does not match, or matches to the wrong provider.
_PROVIDER_IDS_BY_PREFIX = {"azure": "azure", "az.": "azure", "gcp.": "google", "x_ai": "x-ai", "fireworks": "fireworks"}
# These names may identify only the client library or wire format, and not the provider that bills the call.
_CLIENT_PROVIDER_IDS = ("openai", "anthropic")
# A vendor's price does not apply to a self-hosted copy of its model.
_LOCAL_SERVER_PREFIXES = ("ollama", "vllm", "lmstudio", "lm_studio", "llama.cpp", "llamacpp", "hosted_vllm", "local")
# The tag is the only sign of an Ollama model that is called through the OpenAI client.
_OLLAMA_TAG = re.compile(r":(latest|[\d.x]+[bm](-[\w.-]+)?)$")
# Providers that sell their own models, some under names that the catalog does not attribute to them.
_VENDOR_IDS = ("openai", "perplexity", "cohere")
# Providers that a call without a provider is not assumed to have used: routers, resellers and subscriptions.
_INDIRECT_PROVIDER_PREFIXES = ("openrouter", "huggingface", "quicksilverpro", "github-copilot", "cursor")
_GROQ_MODEL_SUFFIXES = ("-versatile", "-instant")
_VERTEX_PROVIDER_NAMES = ("vertex", "vertexai", "google-vertex")

_RESOURCE_PATH = re.compile(
    r"^(arn:aws[\w-]*:bedrock:.*:(inference-profile|foundation-model)/|(projects/.*/)?(publishers/[^/]+/)?models/)"
)
_BEDROCK_ID = re.compile(
    r"^([a-z-]{2,6}\.)?"
    r"(anthropic|amazon|meta|mistral|cohere|ai21|deepseek|openai|qwen|google|minimax|moonshot(ai)?|nvidia|writer|[xz]ai)"
    r"\.[a-z]"
)
_PREFIXED_MODEL = re.compile(r"^([\w-]+)[/:](.+)")


class CatalogPrice(NamedTuple):
    """The corrected rates of a catalog entry for one call."""

    rates: Rates
    minimum_counts: Usage
    unknown_rates: tuple[str, ...]  # modifiers as `key=value`, and the names of approximate rates


class CatalogEntry(NamedTuple):
    """A model as one provider sells it."""

    provider: Provider
    model: ModelInfo
    is_on_vertex: bool
    is_provider_guessed: bool = False  # the call names no provider, and its model has no vendor in the catalog

    @property
    def id(self) -> str:
        return f"{self.provider.id}/{self.model.id}"

    def get_price(self, called_at: datetime, modifiers: dict[str, str]) -> CatalogPrice:
        """Return the rates in effect at `called_at`. `modifiers` must have passed `normalize_modifiers`."""
        if self.model.id.endswith(":free"):
            return CatalogPrice(FREE_RATES, {}, ())
        candidates = self._find_active_corrections(called_at)
        corrections = [correction for correction in candidates if not correction.modifier]
        price_time = _correct_price_time(called_at, corrections)

        catalog_modifiers = self._select_catalog_modifiers(modifiers, price_time)
        unknown_rates = [correction.unknown_rate for correction in corrections if correction.unknown_rate]
        if self.is_provider_guessed:
            unknown_rates.append("provider")
        for modifier in (f"{key}={value}" for key, value in modifiers.items() if key not in catalog_modifiers):
            if matches := [correction for correction in candidates if re.fullmatch(correction.modifier, modifier)]:
                corrections.append(matches[0])
            else:
                unknown_rates.append(modifier)

        rates = convert_model_price(self.model.get_prices(price_time, catalog_modifiers))
        minimum_counts: Usage = {}
        for correction in corrections:
            rates = _correct_rates(rates, correction)
            minimum_counts |= correction.minimum_counts
        return CatalogPrice(rates, minimum_counts, tuple(unknown_rates))

    def requires_region(self, called_at: datetime) -> bool:
        """Return whether the rates at `called_at` depend on a region that has no default, as on Vertex AI."""
        if not self._is_sold_by_vertex:
            return False
        corrections = self._find_active_corrections(called_at)
        regional = next((correction for correction in corrections if correction.modifier.startswith("region=")), None)
        return regional is not None and regional.token_multiplier != 1

    @property
    def _is_sold_by_vertex(self) -> bool:
        return self.provider.id == "google" and (self.is_on_vertex or self.model.id.startswith("claude"))

    def _find_active_corrections(self, called_at: datetime) -> list[Correction]:
        entry_id = f"vertex_ai/{self.model.id}" if self._is_sold_by_vertex else self.id
        return [correction for correction in find_corrections(entry_id) if correction.is_active(called_at)]

    def _select_catalog_modifiers(self, modifiers: dict[str, str], price_time: datetime) -> dict[str, str]:
        """Return the `modifiers` that the catalog has rates for at `price_time`."""
        # A reseller that falls back to the vendor's rates does not offer the vendor's service tiers.
        if not modifiers or not any(self.model is model for model in self.provider.models):
            return {}
        selected: dict[str, str] = {}
        for variant in self.model.price_variants or ():
            is_active = variant.constraint is None or variant.constraint.active(price_time)
            # Variants do not multiply: the first one to set a rate determines it.
            if is_active and selected.items() <= variant.when.items() <= modifiers.items():
                selected = variant.when
        return selected


def _correct_price_time(called_at: datetime, corrections: list[Correction]) -> datetime:
    for correction in corrections:
        if correction.price_time:
            return correction.price_time
        if correction.price_hour is not None:
            return called_at.replace(hour=correction.price_hour)
    return called_at


def _correct_rates(rates: Rates, correction: Correction) -> Rates:
    derived_rates = {
        key: rates[derived.base_key].multiply_by(derived.factor)
        for key, derived in correction.derived_rates.items()
        if derived.base_key in rates
    }
    rates = derived_rates | rates
    return rates if correction.token_multiplier == 1 else multiply_rates(rates, correction.token_multiplier, TOKEN_KEYS)


class _Candidate(NamedTuple):
    provider: Provider | None
    model: str


def find_entry(provider_name: str, model: str) -> CatalogEntry | None:
    """Return the catalog entry for `model`, or None if it is unknown or self-hosted.

    This is slow and uncached. The snapshot's own lookup is avoided because its cache of misses is unbounded.
    """
    provider_name = provider_name.lower()
    model = model.lower()
    if provider_name.startswith(_LOCAL_SERVER_PREFIXES) or _OLLAMA_TAG.search(model):
        return None
    providers = get_snapshot().providers
    is_on_vertex = "vertex_ai" in provider_name + model or provider_name in _VERTEX_PROVIDER_NAMES
    for provider, candidate_model in _iter_candidates(providers, provider_name, model):
        if provider and (model_info := provider.find_model(candidate_model, all_providers=providers)):
            return CatalogEntry(provider, model_info, is_on_vertex)
    return None if provider_name or _PREFIXED_MODEL.match(model) else _find_seller_entry(providers, model)


def _find_seller_entry(providers: list[Provider], model: str) -> CatalogEntry | None:
    """Return the entry of the first provider that lists `model`, which others may sell under the same name."""
    for provider in providers:
        if not provider.id.startswith(_INDIRECT_PROVIDER_PREFIXES) and (model_info := provider.find_model(model)):
            is_provider_guessed = not model.endswith(_GROQ_MODEL_SUFFIXES)
            return CatalogEntry(provider, model_info, is_on_vertex=False, is_provider_guessed=is_provider_guessed)
    return None


@lru_cache(maxsize=256)
def find_url_provider_id(url: str) -> str | None:
    """Return the id of the provider whose API is at `url`, or None if it is unknown."""
    providers = get_snapshot().providers
    return next((provider.id for provider in providers if re.match(provider.api_pattern, url, re.IGNORECASE)), None)


def find_provider_id(name: str) -> str | None:
    """Return the catalog's id for the provider `name`, in any spelling, or None if it is unknown."""
    provider = _find_provider(get_snapshot().providers, name.lower())
    return provider.id if provider else None


def _iter_candidates(providers: list[Provider], provider_name: str, model: str) -> Iterator[_Candidate]:
    """Yield each provider that may have billed `model`, with its name for the model, most likely first."""
    named_provider = _find_provider(providers, provider_name)
    is_provider_ambiguous = not named_provider or named_provider.id in _CLIENT_PROVIDER_IDS
    model = _RESOURCE_PATH.sub("", model)
    if not is_provider_ambiguous:
        yield _Candidate(named_provider, model)
    if _BEDROCK_ID.match(model):
        yield _Candidate(_find_provider(providers, "aws"), model)
    elif match := _PREFIXED_MODEL.match(model):
        prefix, unprefixed_model = match.groups()
        if prefix.startswith(_LOCAL_SERVER_PREFIXES):
            return
        if named_provider and named_provider.id == "openai":  # the OpenAI client with a router's base URL
            yield _Candidate(_find_provider(providers, "openrouter"), model)
        prefix_provider = _find_provider(providers, prefix)
        if prefix_provider and (is_provider_ambiguous or named_provider is prefix_provider):
            yield from _iter_candidates(providers, prefix, unprefixed_model)
        if not named_provider:
            yield _Candidate(_find_provider(providers, "openrouter"), model)
    if is_provider_ambiguous:
        yield _Candidate(named_provider, model)
        for vendor in providers:
            if vendor.model_match and vendor.model_match.is_match(model):
                yield _Candidate(vendor, model)
        for vendor_id in _VENDOR_IDS:
            yield _Candidate(_find_provider(providers, vendor_id), model)


def _find_provider(providers: list[Provider], name: str) -> Provider | None:
    provider_id = next((id for prefix, id in _PROVIDER_IDS_BY_PREFIX.items() if name.startswith(prefix)), name)
    # The Vercel AI SDK appends the API's name, as in `groq.chat`.
    return find_provider_by_id(providers, provider_id) or find_provider_by_id(providers, provider_id.partition(".")[0])
