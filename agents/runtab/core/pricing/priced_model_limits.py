"""The limits of a model that `model_limits` does not list by its own name, from the model that it is priced as."""

from runtab.core.model_limits import UNKNOWN_MODEL_LIMITS, ModelLimits, find_model_limits
from runtab.core.pricing import catalog


def find_priced_model_limits(priced_as: str) -> ModelLimits | None:
    """Return the limits of the `provider/model` in `priced_as`, or else those that its context window implies."""
    limits = find_model_limits(priced_as)
    provider, _, model = priced_as.partition("/")
    if not limits and (entry := catalog.find_entry(provider, model)) and (window := entry.model.context_window):
        return UNKNOWN_MODEL_LIMITS._replace(context_tokens=window, output_tokens=window)
    return limits
