"""Amazon Bedrock's InvokeModel API, for Meta's Llama models and Amazon's Titan embedding models.

`anthropic` serves the Claude models.
"""

import re

from runtab.testing.script import JsonObject, Message, Request, ScriptedExchange
from runtab.testing.stream_encoders import EncodedStream, encode_aws_event_stream

PATH_PATTERN = re.compile(
    r"/model/(?P<model>.*(meta\.llama|amazon\.titan-embed).+)/invoke(?P<stream>-with-response-stream)?$"
)


def parse_request(path: str, body: JsonObject) -> Request:
    [match] = PATH_PATTERN.finditer(path)
    is_embedding = "inputText" in body
    return Request(
        api="invoke",
        provider="aws",
        model=match["model"],
        messages=[Message("user", body["inputText" if is_embedding else "prompt"])],
        body=body,
        max_output_tokens=0 if is_embedding else body.get("max_gen_len"),
        stream=bool(match["stream"]),
    )


def build_headers(exchange: ScriptedExchange) -> dict[str, str]:
    counts = {
        "X-Amzn-Bedrock-Input-Token-Count": str(exchange.input_tokens),
        "X-Amzn-Bedrock-Output-Token-Count": str(exchange.output_tokens),
    }
    return counts if exchange.reply.report_usage else {}


def build_response(exchange: ScriptedExchange) -> JsonObject:
    if "inputText" in exchange.request.body:
        return {"embedding": [0.25, 0.5], "inputTextTokenCount": exchange.input_tokens}
    return {
        "generation": exchange.text,
        "prompt_token_count": exchange.input_tokens,
        "generation_token_count": exchange.output_tokens,
        "stop_reason": "length" if exchange.is_truncated else "stop",
    }


def build_stream(exchange: ScriptedExchange) -> EncodedStream:
    last_event = build_response(exchange) | {"generation": ""}
    if exchange.reply.report_usage:
        metrics = {"inputTokenCount": exchange.input_tokens, "outputTokenCount": exchange.output_tokens}
        last_event["amazon-bedrock-invocationMetrics"] = metrics
    events = [{"generation": chunk, "stop_reason": None} for chunk in exchange.text_chunks]
    return encode_aws_event_stream([*events, last_event])
