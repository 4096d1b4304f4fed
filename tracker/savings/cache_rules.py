"""Each provider's rules for prompt caching. The rates of reads and writes come from the price list."""

import re
from functools import lru_cache
from typing import NamedTuple

from runtab.core.pricing.rate_table import RateTable
from tracker.common.timestamps import MINUTE_US

# The shortest prefix that is cached, by the first pattern that the catalog's model id matches.
_MIN_TOKENS_BY_PATTERN = {
    r"mythos-preview|opus-4[-.]7|haiku-3|3([-.]5)?-haiku": 2048,
    r"opus-4[-.][56]\b|claude.*haiku": 4096,
    r"claude-(opus|fable|mythos)-5": 512,
    r"gemini-2": 2048,
    r"gemini": 4096,
}
_DEFAULT_MIN_TOKENS = 1024


class CacheRule(NamedTuple):
    min_tokens: int
    lifetime_us: int  # by default, from the start of the last request that used the entry
    is_automatic: bool  # the request need not ask for caching


@lru_cache(maxsize=1024)
def find_cache_rule(model_id: str, rate_table: RateTable) -> CacheRule | None:
    """Return the rule of the model `model_id`, or None if its rates have no discount for cache reads."""
    if "cache_read_tokens" not in rate_table.rates:
        return None
    model_id = model_id.lower()
    minimums = (tokens for pattern, tokens in _MIN_TOKENS_BY_PATTERN.items() if re.search(pattern, model_id))
    # The OpenAI models that charge for writes keep an entry longer.
    is_long_lived = "gpt-" in model_id and rate_table.depends_on("cache_write_tokens")
    return CacheRule(
        min_tokens=next(minimums, _DEFAULT_MIN_TOKENS),
        lifetime_us=(30 if is_long_lived else 5) * MINUTE_US,
        is_automatic="claude" not in model_id,
    )
