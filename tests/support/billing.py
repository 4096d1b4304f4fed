"""Provider responses with their correct charges, and the two ways to report one: the SDK, and an OTLP span."""

import json
from typing import NamedTuple

from tests.support.otlp import make_span

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
GEMINI = "/v1beta/models/{model}:generateContent"
VERTEX = "/v1/projects/p/locations/{region}/publishers/google/models/{{model}}:generateContent"
CALLED_AT_US = 1_797_336_000_000_000  # 2026-12-15, since the catalog's rates depend on the date

_PROVIDERS_BY_PATH = {CHAT: "openai", RESPONSES: "openai", MESSAGES: "anthropic"}


class Exchange(NamedTuple):
    """A request's URL and model, and the body of its response."""

    path: str
    model: str
    body: dict
    host: str = "llm.test"
    parameters: dict = {}

    @property
    def url(self):
        return f"https://{self.host}{self.path.format(model=self.model)}"

    @property
    def request_body(self):
        messages = [{"role": "user", "content": "Hi"}]
        if self.path == RESPONSES:
            return {"model": self.model, "input": "Hi", **self.parameters}
        if self.path in (CHAT, MESSAGES):
            return {"model": self.model, "messages": messages, "max_tokens": 100, **self.parameters}
        return {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}], **self.parameters}

    def make_span(self):
        """Return the span of OpenInference's instrumentor, which forwards the request's parameters and the body."""
        attributes = {
            "openinference.span.kind": "LLM",
            "llm.provider": _PROVIDERS_BY_PATH.get(self.path, "google"),
            "llm.model_name": self.body.get("model", self.model),
            "llm.invocation_parameters": json.dumps({"model": self.model, **self.parameters}),
            "server.address": self.host,
            "output.value": json.dumps(self.body),
        }
        start_ns = CALLED_AT_US * 1000
        return make_span("call", attributes, startTimeUnixNano=start_ns, endTimeUnixNano=start_ns + 10**9)


def make_chat_exchange(model, usage, *, host="llm.test", parameters=(), **fields):
    body = {"object": "chat.completion", "model": model, "choices": [], "usage": usage, **fields}
    return Exchange(CHAT, model, body, host, dict(parameters))


def make_responses_exchange(model, usage, *, host="llm.test", **fields):
    return Exchange(RESPONSES, model, {"object": "response", "model": model, "usage": usage, **fields}, host)


def make_messages_exchange(model, usage, **fields):
    return Exchange(MESSAGES, model, {"model": model, "stop_reason": "end_turn", "usage": usage, **fields})


def make_gemini_exchange(model, usage, *, region=None, **candidate_fields):
    body = {"modelVersion": model, "usageMetadata": usage, "candidates": [{"finishReason": "STOP", **candidate_fields}]}
    if region is None:
        return Exchange(GEMINI, model, body)
    host = "aiplatform.googleapis.com" if region == "global" else f"{region}-aiplatform.googleapis.com"
    return Exchange(VERTEX.format(region=region), model, body, host)


def make_tokens(input_tokens, output_tokens, **fields):
    return {"input_tokens": input_tokens, "output_tokens": output_tokens, **fields}


def make_chat_tokens(input_tokens, output_tokens, **fields):
    total_tokens = input_tokens + output_tokens
    return {"prompt_tokens": input_tokens, "completion_tokens": output_tokens, "total_tokens": total_tokens, **fields}


def make_gemini_tokens(input_tokens, output_tokens, **fields):
    return {"promptTokenCount": input_tokens, "candidatesTokenCount": output_tokens, **fields}


def make_fallback_exchange(declined_output_tokens, category):
    """Return a response from Opus 4.8 ($0.525), after Fable 5 declined 100,000 input tokens ($1)."""
    iterations = [
        make_tokens(100_000, declined_output_tokens, type="message", model="claude-fable-5"),
        make_tokens(100_000, 1000, type="fallback_message", model="claude-opus-4-8"),
    ]
    block = {
        "type": "fallback",
        "from": {"model": "claude-fable-5"},
        "to": {"model": "claude-opus-4-8"},
        "trigger": {"type": "refusal", "category": category},
    }
    exchange = make_messages_exchange(
        "claude-opus-4-8", make_tokens(100_000, 1000, iterations=iterations), content=[block]
    )
    return exchange._replace(model="claude-fable-5")


def make_refusal_exchange(category):
    details = {"type": "refusal", "category": category}
    return make_messages_exchange(
        "claude-fable-5", make_tokens(100_000, 0), stop_reason="refusal", stop_details=details
    )


class BillingCase(NamedTuple):
    exchange: Exchange
    cost_usd: str
    missing: tuple[str, ...] = ()


_IMAGE_MODEL = "gemini-3-pro-image-preview"
_PERPLEXITY_USAGE = make_chat_tokens(100, 3000, citation_tokens=8000, reasoning_tokens=70_000, num_search_queries=40)
_SEARCH_ITEM = {"type": "web_search_call", "action": {"type": "search"}}
_CACHED_AUDIO = make_gemini_tokens(
    1000, 0, cachedContentTokenCount=500, promptTokensDetails=[{"modality": "AUDIO", "tokenCount": 400}]
)
_TWELVE_HOUR_WRITES = {"cache_write_tokens": 100_000, "cache_write_tokens_details": {"ttl_12h_tokens": 100_000}}


def _make_server_tool_blocks(*names):
    return [{"type": "server_tool_use", "name": name} for name in names]


BILLING_CASES = {
    "image-output-tokens": BillingCase(
        make_gemini_exchange(
            _IMAGE_MODEL,
            make_gemini_tokens(50, 1120, candidatesTokensDetails=[{"modality": "IMAGE", "tokenCount": 1120}]),
        ),
        "0.1345",
    ),
    "image-output-tokens-through-gateway": BillingCase(
        make_chat_exchange(
            _IMAGE_MODEL, make_chat_tokens(50, 1120, completion_tokens_details={"text_tokens": 0, "image_tokens": 1120})
        ),
        "0.1345",
    ),
    "xai-cost-ticks": BillingCase(
        make_responses_exchange(
            "grok-4.3",
            make_tokens(10_000, 1000, num_server_side_tools_used=6, cost_in_usd_ticks=450_000_000),
            output=[_SEARCH_ITEM] * 6,
        ),
        "0.045",
    ),
    "search-without-fee": BillingCase(
        make_responses_exchange("grok-4.3", make_tokens(10_000, 1000), output=[_SEARCH_ITEM] * 6),
        "0.015",
        ("rate:web_searches",),
    ),
    "perplexity-usage-fields": BillingCase(make_chat_exchange("sonar-deep-research", _PERPLEXITY_USAGE), "0.4502"),
    "perplexity-stated-charge": BillingCase(
        make_chat_exchange("sonar-deep-research", _PERPLEXITY_USAGE | {"cost": {"total_cost": 0.46}}), "0.46"
    ),
    "groq-usage": BillingCase(
        make_chat_exchange(
            "llama-3.3-70b-versatile",
            None,
            host="api.groq.com",
            x_groq={"usage": make_chat_tokens(1000, 500, queue_time=0.02)},
        ),
        "0.000985",
    ),
    "inference-geo-surcharge": BillingCase(
        make_messages_exchange(
            "claude-sonnet-4-6", make_tokens(100_000, 2000, service_tier="standard", inference_geo="us")
        ),
        "0.363",
    ),
    "unknown-inference-geo": BillingCase(
        make_messages_exchange("claude-sonnet-4-6", make_tokens(100_000, 2000, inference_geo="eu")),
        "0.33",
        ("rate:inference_geo=eu",),
    ),
    "regional-openai": BillingCase(
        make_responses_exchange("gpt-5.4", make_tokens(100_000, 0), host="eu.api.openai.com"), "0.275"
    ),
    "regional-openai-earlier-model": BillingCase(
        make_responses_exchange("gpt-4o", make_tokens(100_000, 0), host="eu.api.openai.com"), "0.25"
    ),
    "regional-vertex": BillingCase(
        make_gemini_exchange("gemini-3.5-flash", make_gemini_tokens(100_000, 0), region="europe-west4"), "0.165"
    ),
    "global-vertex": BillingCase(
        make_gemini_exchange("gemini-3.5-flash", make_gemini_tokens(100_000, 0), region="global"), "0.15"
    ),
    "vertex-long-context": BillingCase(
        make_gemini_exchange("gemini-2.5-pro", make_gemini_tokens(300_000, 10_000), region="us-central1"), "0.9"
    ),
    "fallback-after-output": BillingCase(make_fallback_exchange(2000, "cyber"), "1.625"),
    "fallback-after-billed-refusal": BillingCase(make_fallback_exchange(0, "bio"), "1.525"),
    "fallback-after-free-refusal": BillingCase(make_fallback_exchange(0, "cyber"), "0.525"),
    "free-refusal": BillingCase(make_refusal_exchange("cyber"), "0"),
    "billed-refusal": BillingCase(make_refusal_exchange("bio"), "1"),
    "unknown-refusal": BillingCase(make_refusal_exchange("other"), "1", ("rate:refusal_category=other",)),
    "gemini-flex": BillingCase(
        make_gemini_exchange("gemini-3.5-flash", make_gemini_tokens(100_000, 0, serviceTier="flex")), "0.075"
    ),
    "gemini-priority": BillingCase(
        make_gemini_exchange("gemini-3.5-flash", make_gemini_tokens(100_000, 0, trafficType="ON_DEMAND_PRIORITY")),
        "0.15",
        ("rate:region", "rate:service_tier=priority"),
    ),
    "twelve-hour-cache-writes": BillingCase(
        make_responses_exchange("gpt-6.2-sol", make_tokens(100_000, 0, input_tokens_details=_TWELVE_HOUR_WRITES)), "0.4"
    ),
    "cached-audio-with-unknown-overlap": BillingCase(
        make_gemini_exchange("gemini-3.1-flash-lite", _CACHED_AUDIO), "0.0002375", ("count:cache_audio_read_tokens",)
    ),
    "cached-audio-with-known-overlap": BillingCase(
        make_gemini_exchange(
            "gemini-3.1-flash-lite", _CACHED_AUDIO | {"cacheTokensDetails": [{"modality": "TEXT", "tokenCount": 500}]}
        ),
        "0.0002375",
    ),
    "maps-grounding": BillingCase(
        make_gemini_exchange(
            "gemini-3.5-flash",
            make_gemini_tokens(1000, 0),
            groundingMetadata={"webSearchQueries": ["a", "b"], "groundingChunks": [{"maps": {"title": "Paris"}}]},
        ),
        "0.0295",
        ("rate:maps_searches",),
    ),
    "code-execution": BillingCase(
        make_messages_exchange(
            "claude-sonnet-4-6", make_tokens(1000, 0), content=_make_server_tool_blocks("bash_code_execution")
        ),
        "0.003",
        ("rate:code_executions",),
    ),
    "code-execution-with-web-fetch": BillingCase(
        make_messages_exchange(
            "claude-sonnet-4-6",
            make_tokens(1000, 0, server_tool_use={"web_fetch_requests": 1}),
            content=_make_server_tool_blocks("code_execution", "web_fetch"),
        ),
        "0.003",
    ),
    "web-search-options": BillingCase(
        make_chat_exchange("gpt-4o-search-preview", make_chat_tokens(1000, 0), parameters={"web_search_options": {}}),
        "0.0025",
        ("rate:web_searches", "rate:web_search_options=medium"),
    ),
    "image-generation-tool": BillingCase(
        make_responses_exchange("gpt-4o", make_tokens(1000, 0), output=[{"type": "image_generation_call"}]),
        "0.0025",
        ("rate:image_generations",),
    ),
    "unknown-count": BillingCase(
        make_chat_exchange("gpt-4o", make_chat_tokens(1000, 0, prompt_tokens_details={"point_cloud_tokens": 7})),
        "0.0025",
        ("rate:unknown.prompt_tokens_details.point_cloud_tokens",),
    ),
}
