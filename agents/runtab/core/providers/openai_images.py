"""OpenAI's Images API: generations, edits and variations. A multipart request has its numbers as strings."""

import math
import re

from runtab.core.providers import openai_common
from runtab.core.providers.json_utils import CountPaths, JsonObject, get_count, get_objects
from runtab.core.providers.messages import Message
from runtab.core.providers.request import BYTES_PER_TOKEN, ModelRequest
from runtab.core.providers.response import NestedCall, ReportedUsage, ResponseParser

_USAGE_PATHS = CountPaths(
    {
        "input_tokens": ("input_tokens",),
        "output_tokens": ("output_tokens",),
        "input_image_tokens": ("input_tokens_details.image_tokens",),
        "cache_read_tokens": ("input_tokens_details.cached_tokens",),
        "cache_image_read_tokens": ("input_tokens_details.cached_tokens_details.image_tokens",),
        "output_image_tokens": ("output_tokens_details.image_tokens",),
    },
    ignored=(
        "total_tokens",
        "input_tokens_details.text_tokens",
        "input_tokens_details.cached_tokens_details.text_tokens",
        "output_tokens_details.text_tokens",
    ),
)
_DEFAULT_MODEL = "dall-e-2"
_SIZE_PATTERN = re.compile(r"(\d{1,5})x(\d{1,5})")
# A request has no cap. The key None is for every other quality, including `auto`, which may choose the highest.
# GPT Image 1 has three sizes. These are above the published counts of the largest, to cover 1.5's text output.
_FIXED_SIZE_TOKENS = {"low": 500, "medium": 2_000, None: 8_000}
_FIXED_SIZE_MINI_TOKENS = _FIXED_SIZE_TOKENS | {"low": 1_000}
# OpenAI's calculator gives later models `cells * (2,000,000 + pixels) / 4,000,000` tokens. A square has the most cells.
# 2.6 multiplies the lower qualities. The first match applies, and an unknown model has the most of any.
_CELLS_BY_MODEL_PATTERN: dict[str, dict[str | None, int]] = {
    r"gpt-image-2\.5": {"low": 16**2, "medium": 24**2, "high": 48**2, "xhigh": 64**2, None: 96**2},
    r"gpt-image-2\.6": {"low": 1_080, "medium": 1_905, "high": 48**2, "xhigh": 64**2, None: 96**2},
    r"gpt-image-2(-|$)": {"low": 16**2, "medium": 48**2, None: 96**2},
    r"": {"low": 1_080, "medium": 48**2, None: 96**2},
}
_MAX_PIXELS = 3840 * 2160
_DEFAULT_GIF_FRAME_COUNT = 9
_PARTIAL_IMAGE_TOKENS = 100
_INPUT_IMAGE_TOKENS = 8_000  # at high input fidelity
_INPUT_IMAGE_FIELDS = ("image", "image[]", "images", "mask", "markup")


def parse_request(body: JsonObject) -> ModelRequest:
    model = str(body.get("model") or _DEFAULT_MODEL)
    message = Message("user", body.get("prompt"))
    prompt_bytes = message.get_size_bytes()
    input_image_count = sum(
        len(images) if isinstance(images, list) else 1 for field in _INPUT_IMAGE_FIELDS if (images := body.get(field))
    )
    message.texts += ["[image]"] * input_image_count
    frame_count = get_count(body, "frame_count") or (
        _DEFAULT_GIF_FRAME_COUNT if body.get("output_format") == "gif" else 1
    )
    image_count = (get_count(body, "n") or 1) * frame_count
    request = ModelRequest(model=model, messages=[message], max_output_tokens=0, is_conversation=False)
    if "dall-e" in model:  # billed by the image
        request.max_usage = {"images": image_count}
        request.derived_usage = request.max_usage
        request.is_derived_usage_exact = True
        return request

    input_image_tokens = input_image_count * _INPUT_IMAGE_TOKENS
    request.max_output_tokens = image_count * _get_max_image_tokens(model, body)
    request.has_unbounded_output = True
    request.max_usage = {
        "input_tokens": prompt_bytes + input_image_tokens,
        "input_image_tokens": input_image_tokens,
        "output_tokens": request.max_output_tokens,
        "output_image_tokens": request.max_output_tokens,
    }
    request.derived_usage = request.max_usage | {"input_tokens": prompt_bytes // BYTES_PER_TOKEN + input_image_tokens}
    return request


def parse_usage(usage: JsonObject) -> ReportedUsage:
    counts = _USAGE_PATHS.find_counts(usage, include_unknown=True)
    if "output_tokens" in counts and not usage.get("output_tokens_details"):
        counts["output_image_tokens"] = counts["output_tokens"]
    return openai_common.build_reported_usage(counts, usage)


def _get_max_image_tokens(model: str, body: JsonObject) -> int:
    quality = str(body.get("quality"))
    if "gpt-image-1" in model or "chatgpt-image" in model:
        tokens_by_quality = _FIXED_SIZE_MINI_TOKENS if "mini" in model else _FIXED_SIZE_TOKENS
        token_count = tokens_by_quality.get(quality, tokens_by_quality[None])
    else:
        cells_by_quality = next(
            cells for pattern, cells in _CELLS_BY_MODEL_PATTERN.items() if re.search(pattern, model)
        )
        size = _SIZE_PATTERN.fullmatch(str(body.get("size")))
        pixels = int(size[1]) * int(size[2]) if size else _MAX_PIXELS
        token_count = math.ceil(cells_by_quality.get(quality, cells_by_quality[None]) * (2e6 + pixels) / 4e6)
    return token_count + _PARTIAL_IMAGE_TOKENS * get_count(body, "partial_images")


class ImagesParser(ResponseParser):
    """Parses an Images API response. A stream has one `completed` event for each image, with that image's usage."""

    def _parse_body(self, body: JsonObject) -> None:
        self._add_images(body, len(get_objects(body, "data")))

    def _parse_event(self, event: JsonObject) -> None:
        if event.get("type", "").endswith(".completed"):
            self.response.is_finished = True
            self._add_images(event, 1)

    def _add_images(self, document: JsonObject, image_count: int) -> None:
        response = self.response
        self._set_id_and_model(document.get("id"), document.get("model"))
        self._messages += [Message("assistant", "[image]") for _ in range(image_count)]
        if isinstance(usage := document.get("usage"), dict):
            reported = parse_usage(usage)
            for key, count in reported.counts.items():
                response.usage[key] = response.usage.get(key, 0) + count
            response.cost_usd = reported.cost_usd
            response.has_final_usage = bool(response.usage)
        if isinstance(svg_usage := document.get("svg_usage"), dict):  # of the text model that wrote an SVG image
            counts = _USAGE_PATHS.find_counts(svg_usage)
            response.nested_calls.append(NestedCall(str(svg_usage.get("model")), counts))
