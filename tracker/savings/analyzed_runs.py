"""The runs, steps and model calls that the detectors work on, and the saving that they report for a step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from runtab.core.pricing.rate_table import RateTable
from runtab.core.pricing.usage import Usage
from tracker.savings.content_digests import ModelDigest, ToolDigest
from tracker.savings.models import SavingKind


@dataclass(slots=True, eq=False)
class AnalyzedRun:
    id: int
    trace_id: str
    agent: str
    status: str
    looping: bool
    conversation: str
    step_count: int
    steps: list[AnalyzedStep] = field(default_factory=list)  # by start time; only tool calls and paid steps
    tool_steps: list[AnalyzedStep] = field(default_factory=list)  # by start time


@dataclass(slots=True, eq=False)
class AnalyzedStep:
    run: AnalyzedRun
    span_id: str
    name: str
    status: str
    agent: str
    started_us: int
    ended_us: int
    cost_nanos: int
    tool: ToolDigest | None = None  # set for a tool call
    call: ModelCall | None = None  # set for a model call whose cost is its usage at known rates


class StaticPrefix(NamedTuple):
    """The tool definitions and system prompt of a call, which other conversations may share."""

    key: int
    tokens: int  # estimated from their share of the prompt's size


@dataclass(slots=True, eq=False, kw_only=True)
class ModelCall:
    step: AnalyzedStep
    model: str
    model_id: str  # `Price.priced_as`
    rate_table: RateTable
    usage: Usage
    input_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    definition_tokens: int
    reports_cache_usage: bool
    digest: ModelDigest
    # Set by `prompt_history`.
    previous: ModelCall | None = None  # the call whose messages this one resends
    has_same_prefix: bool = False  # as `previous`: its model, tools and system prompt are the same too
    is_previous_inferred: bool = False  # from token counts alone
    static_prefix: StaticPrefix | None = None

    def calculate_token_cost(self, key: str, tokens: int) -> int:
        """Return the cost in nanodollars of `tokens` at this call's rate for the usage key `key`."""
        return tokens * self.rate_table.get_nanos_per_million(key, self.input_tokens) // 10**6

    def calculate_prefix_cost(self, tokens: int) -> int:
        """Return what `tokens` near the start of the prompt cost. Cache reads come first, and then cache writes."""
        read_tokens = min(tokens, self.cache_read_tokens)
        write_tokens = min(tokens - read_tokens, self.cache_write_tokens)
        write_key = "cache_write_1h_tokens" if "cache_write_1h_tokens" in self.usage else "cache_write_tokens"
        counts = {
            "cache_read_tokens": read_tokens,
            write_key: write_tokens,
            "input_tokens": min(tokens, self.input_tokens) - read_tokens - write_tokens,
        }
        return sum(self.calculate_token_cost(key, count) for key, count in counts.items() if count)


class StepSaving(NamedTuple):
    """What one step would have cost less with one change. It is negative for a step that would pay for the change."""

    step: AnalyzedStep
    kind: SavingKind
    subject: str  # a model, a tool or a status
    nanos: int
    tokens: int = 0  # removed from the prompt, or billed at another rate
    variant: str = ""  # which change it is, if the kind has several
    fee_nanos: int = 0  # the added cost of cache writes, which `nanos` is net of
    is_inferred: bool = False
