"""OpenAI's Images API, for the models that are billed by the token."""

import re
from base64 import b64encode

from runtab.testing.script import JsonObject, Message, Request, ScriptedExchange
from runtab.testing.stream_encoders import EncodedStream, encode_sse

PATH_PATTERN = re.compile(r"/images/(generations|edits)$")
_INPUT_IMAGE_TOKENS = 323
_OUTPUT_TOKENS_BY_QUALITY = {"low": 272, "medium": 1056, "high": 4160}
_IMAGE_DATA = b64encode(b"stand-in image").decode()


def parse_request(path: str, body: JsonObject) -> Request:
    image_tokens = _OUTPUT_TOKENS_BY_QUALITY.get(body.get("quality", ""), _OUTPUT_TOKENS_BY_QUALITY["high"])
    return Request(
        api="images",
        provider="openai",
        model=body["model"],
        messages=[Message("user", body["prompt"])],
        body=body,
        stream=body.get("stream") in (True, "true"),
        input_media_tokens={"image": _INPUT_IMAGE_TOKENS} if path.endswith("edits") else {},
        output_modality="image",
        default_output_tokens=image_tokens * int(body.get("n", 1)),
    )


def build_response(exchange: ScriptedExchange) -> JsonObject:
    images = [{"b64_json": _IMAGE_DATA}] * int(exchange.request.body.get("n", 1))
    return {"created": 1, "data": images, **_build_usage_fields(exchange)}


def build_stream(exchange: ScriptedExchange) -> EncodedStream:
    operation = "image_edit" if exchange.request.input_media_tokens else "image_generation"
    partial_image = {"type": f"{operation}.partial_image", "b64_json": _IMAGE_DATA, "partial_image_index": 0}
    image = {"type": f"{operation}.completed", "b64_json": _IMAGE_DATA, **_build_usage_fields(exchange)}
    return encode_sse([partial_image, image])


def _build_usage_fields(exchange: ScriptedExchange) -> JsonObject:
    image_tokens = exchange.request.input_media_tokens.get("image", 0)
    usage = {
        "input_tokens": exchange.input_tokens,
        "input_tokens_details": {"image_tokens": image_tokens, "text_tokens": exchange.input_tokens - image_tokens},
        "output_tokens": exchange.output_tokens,
        "total_tokens": exchange.input_tokens + exchange.output_tokens,
    }
    return {"usage": usage | exchange.reply.raw_usage} if exchange.reply.report_usage else {}
