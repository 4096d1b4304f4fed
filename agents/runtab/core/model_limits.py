"""The context window and the maximum output of well-known models, which bound a request that states neither.

genai-prices has no output maximums. Each group names the vendor's page that publishes its values. All were compared
with the model map of LiteLLM 1.117, which is also the source for the speech, transcription and Live models. Where a
vendor offers several context windows, the largest is listed.
"""

import re
from functools import lru_cache
from typing import NamedTuple


class ModelLimits(NamedTuple):
    context_tokens: int
    output_tokens: int  # for one choice, including reasoning
    max_cap_tokens: int  # the largest output cap that the provider is known to accept


# Nearly every model accepts this cap, and a provider rejects a cap above the model's maximum.
UNIVERSAL_CAP_TOKENS = 4096
# The largest maximum output of any listed model.
UNKNOWN_MODEL_LIMITS = ModelLimits(1_048_576, output_tokens=1_048_576, max_cap_tokens=UNIVERSAL_CAP_TOKENS)

# A pattern for the start of a name, the context window and the maximum output. The first match applies.
_LIMITS_BY_SOURCE = {
    "https://developers.openai.com/api/docs/models": (
        (r"gpt-3\.5-turbo", 16_385, 4096),
        (r"gpt-4o-2024-05-13|gpt-4-(turbo|vision|\d{4}-preview)", 128_000, 4096),
        (r"gpt-4(-0\d{3})?$", 8192, 8192),
        (r"gpt-4o(-mini)?-transcribe", 16_000, 2000),
        (r"(chat)?gpt-4o|gpt-audio|gpt-5(\.[1-3])?-chat", 128_000, 16_384),
        (r"gpt-4\.1", 1_047_576, 32_768),
        (r"gpt-5-pro", 400_000, 272_000),
        (r"gpt-5(\.[1-3])?(-|$)|gpt-5\.4-(mini|nano)", 400_000, 128_000),
        (r"gpt-(5\.[4-6]|6(\.[1-3])?)(-|$)", 1_050_000, 128_000),
        (r"o1($|-pro|-2024)|o3($|-)|o4-mini", 200_000, 100_000),
    ),
    "https://platform.claude.com/docs/en/about-claude/models/overview": (
        (r"claude-(haiku|opus)-4-5", 200_000, 64_000),
        (r"claude-sonnet-4-5", 1_000_000, 64_000),
        (r"claude-[a-z]+-(4-[6-8]|5)(\D|$)", 1_000_000, 128_000),
    ),
    "https://ai.google.dev/gemini-api/docs/models": (
        (r"gemini-(2\.5-flash|3-pro)-image|gemini-nano-banana-2", 131_072, 32_768),
        (r"gemini-[\d.]+-.*tts", 8192, 16_384),
        (r"gemini-2\.5-flash-native-audio", 1_048_576, 8192),
        (r"gemini-live-2\.5", 1_048_576, 65_536),
        (r"gemini-(3\.[158]|4)-.*live|gemini-live-1", 131_072, 65_536),
        (r"gemini-2\.0-flash", 1_048_576, 8192),
        (r"gemini-(2\.5|3(\.\d)?)-(flash|pro)(?!.*(image|tts|live|audio))", 1_048_576, 65_536),
        (r"gemini-4-(argon|carbon|hydrogen|neon)|gemini-helium", 1_048_576, 1_048_576),
    ),
    "https://api-docs.deepseek.com/quick_start/pricing": ((r"deepseek-(v4-|flash)", 1_000_000, 393_216),),
    "https://docs.x.ai/developers/models": (
        (r"grok-4\.(20|3)(-|$)", 1_000_000, 1_000_000),
        (r"grok-4\.[5-7](-|$)", 500_000, 500_000),
    ),
    "https://docs.aws.amazon.com/nova/latest/userguide/what-is-nova.html": (
        (r"nova-(micro|lite|pro)-v1", 300_000, 10_000),
        (r"nova-premier-v1", 1_000_000, 10_000),
        (r"nova-2-(lite|pro)", 1_000_000, 64_000),
    ),
}
# What routers, fine-tuning and Bedrock put before a model's name, such as `openai/`, `ft:` or `us.anthropic.`.
_NAME_PREFIX = re.compile(r"^(.*/)?(ft:)?([a-z-]+\.(?=[a-z]))*")


@lru_cache(maxsize=1024)
def find_model_limits(model: str) -> ModelLimits | None:
    """Return the limits of `model`, or None if it is not listed."""
    name = _NAME_PREFIX.sub("", model.lower())
    for rows in _LIMITS_BY_SOURCE.values():
        for pattern, context_tokens, output_tokens in rows:
            if re.match(pattern, name):
                return ModelLimits(context_tokens, output_tokens, max_cap_tokens=output_tokens)
    return None


def get_model_limits(model: str) -> ModelLimits:
    return find_model_limits(model) or UNKNOWN_MODEL_LIMITS
