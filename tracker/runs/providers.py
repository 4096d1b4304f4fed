"""Names the provider of a model call, so that every source's spelling of it is in one group."""

from functools import lru_cache

from runtab.core import protocol
from runtab.core.pricing import catalog


def get_call_provider(call: protocol.Call) -> str:
    """Return the catalog's id of the provider that bills `call`, or else its name as reported, or ""."""
    reported_name = call.get("provider", "")
    if "context" in call:
        reported_name = call["context"].get("platform") or reported_name
    return _resolve_provider(reported_name, call.get("model") or call.get("request_model", ""))


@lru_cache(maxsize=4096)
def _resolve_provider(reported_name: str, model: str) -> str:
    entry = catalog.find_entry(reported_name, model) if model else None
    if entry and not entry.is_provider_guessed:
        return entry.provider.id
    return (reported_name and catalog.find_provider_id(reported_name)) or reported_name.lower()
