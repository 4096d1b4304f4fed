"""Reads what a response of Gemini's generateContent or embeddings API bills: its usage, and its grounding fees."""

from runtab.core.pricing.usage import CACHE_KEYS_BY_INPUT_KEY, Usage
from runtab.core.providers.json_utils import CountPaths, JsonObject, get_count, get_object, get_objects
from runtab.core.providers.response import ReportedUsage

_MODALITY_KEY_TEMPLATES = {
    "promptTokensDetails": "input_{}_tokens",
    "promptTokenDetails": "input_{}_tokens",  # in the Gemini API's embeddings
    "tokensDetails": "input_{}_tokens",  # in Vertex AI's embeddings
    "toolUsePromptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}
_USAGE_PATHS = CountPaths(
    {
        "input_tokens": ("promptTokenCount", "toolUsePromptTokenCount"),
        "output_tokens": ("candidatesTokenCount", "thoughtsTokenCount"),
        "cache_read_tokens": ("cachedContentTokenCount",),
        "output_reasoning_tokens": ("thoughtsTokenCount",),
    },
    ignored=("totalTokenCount", *_MODALITY_KEY_TEMPLATES),
)
# The modalities that are priced separately from text.
_MODALITIES = {"AUDIO": "audio", "IMAGE": "image", "DOCUMENT": "image", "VIDEO": "video"}
_SERVICE_TIERS_BY_TRAFFIC_TYPE = {"ON_DEMAND": "standard", "TRAFFIC_TYPE_UNSPECIFIED": ""}
_FEE_KEYS_BY_QUERY_FIELD = {
    "webSearchQueries": "web_searches",
    "imageSearchQueries": "image_searches",
    "retrievalQueries": "retrieval_searches",
}


class GroundingQueries:
    """The distinct queries in the grounding metadata of one response. A stream's events may repeat them."""

    def __init__(self) -> None:
        self.queries_by_fee_key: dict[str, set[str]] = {}

    def add_candidate(self, candidate: JsonObject) -> None:
        metadata = get_object(candidate, "groundingMetadata")
        if not metadata:
            return
        for field, fee_key in _FEE_KEYS_BY_QUERY_FIELD.items():
            if isinstance(queries := metadata.get(field), list) and queries:
                self.queries_by_fee_key.setdefault(fee_key, set()).update(map(str, queries))
        if any(chunk.get("maps") for chunk in get_objects(metadata, "groundingChunks")):
            self.queries_by_fee_key["maps_searches"] = {""}  # the metadata does not list them

    def count_fees(self, model: str) -> Usage:
        return {key: count_billed_searches(model, len(queries)) for key, queries in self.queries_by_fee_key.items()}


def parse_context(document: JsonObject) -> dict[str, str]:
    """Return the price modifiers in a request body or a usage object."""
    context = {}
    tier = document.get("serviceTier")
    if isinstance(traffic_type := document.get("trafficType"), str):
        context["platform"] = "vertex_ai"  # the Gemini API has no traffic types
        tier = _SERVICE_TIERS_BY_TRAFFIC_TYPE.get(traffic_type, traffic_type.removeprefix("ON_DEMAND_")) or tier
    if isinstance(tier, str) and tier != "unspecified":
        context["service_tier"] = tier.lower()
    return context


def parse_usage(usage: JsonObject) -> ReportedUsage:
    """Parse a `usageMetadata` object."""
    counts = _USAGE_PATHS.sum_counts(usage, include_unknown=True)
    counts |= sum_modality_counts(usage, _MODALITY_KEY_TEMPLATES, "tokenCount")
    return ReportedUsage(counts, context=parse_context(usage))


def parse_billing(body: JsonObject) -> ReportedUsage:
    """Parse the usage and the grounding fees of a complete response."""
    reported = parse_usage(get_object(body, "usageMetadata"))
    grounding = GroundingQueries()
    for candidate in get_objects(body, "candidates"):
        grounding.add_candidate(candidate)
    reported.counts |= grounding.count_fees(str(body.get("modelVersion")))
    return reported


def sum_modality_counts(usage: JsonObject, key_templates: dict[str, str], count_field: str) -> Usage:
    """Sum the per-modality counts in `usage`. `key_templates` maps each array of them to the form of its usage keys."""
    counts: Usage = {}
    has_cache_details = False
    for array_field, key_template in key_templates.items():
        if array_field not in usage:
            continue
        for detail in get_objects(usage, array_field):
            has_cache_details = has_cache_details or key_template.startswith("cache_")
            if modality := _MODALITIES.get(str(detail.get("modality")).upper()):
                key = key_template.format(modality)
                counts[key] = counts.get(key, 0) + get_count(detail, count_field)
    if has_cache_details:  # none of a modality that they omit was cached
        return {CACHE_KEYS_BY_INPUT_KEY[key]: 0 for key in counts if key in CACHE_KEYS_BY_INPUT_KEY} | counts
    return counts


def count_billed_searches(model: str, query_count: int) -> int:
    """Return the number of search fees: one per grounded prompt up to Gemini 2.5, and one per query after it."""
    return min(query_count, 1) if "gemini-1" in model or "gemini-2" in model else query_count
