"""OpenAI's Embeddings API."""

import re
from hashlib import sha256

from runtab.testing.script import JsonObject, Message, Request, ScriptedExchange

PATH_PATTERN = re.compile(r"/embeddings$")


def parse_request(path: str, body: JsonObject) -> Request:
    texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
    messages = [Message("user", str(text)) for text in texts]
    return Request(
        api="embeddings",
        provider="openai",
        model=body["model"],
        messages=messages,
        body=body,
        max_output_tokens=0,
    )


def build_response(exchange: ScriptedExchange) -> JsonObject:
    """Build a response with one deterministic vector per input, derived from its SHA-256 digest."""
    vectors = [[byte / 256 for byte in sha256(message.text.encode()).digest()] for message in exchange.request.messages]
    return {
        "object": "list",
        "model": exchange.model,
        "data": [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)],
        "usage": {"prompt_tokens": exchange.input_tokens, "total_tokens": exchange.input_tokens},
    }
