"""The registry of dialects.

If a span matches several, the attributes of the earlier one take priority, and the postprocessors run in this order.
"""

from tracker.ingest.otlp.traces.dialects import (
    anthropic,
    genai,
    google_adk,
    langfuse,
    litellm,
    logfire,
    openinference,
    openllmetry,
    provider_instrumentors,
    pydantic_ai,
    strands,
    vercel,
)

DIALECTS = tuple(
    module.DIALECT
    for module in (
        pydantic_ai,
        genai,
        anthropic,
        openinference,
        openllmetry,
        logfire,
        langfuse,
        litellm,
        strands,
        google_adk,
        vercel,
        provider_instrumentors,
    )
)
