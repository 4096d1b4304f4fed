"""One attempt at a model call: admitted by the budgets, then recorded with its usage."""

from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Self

from runtab import validation
from runtab.core.estimation import UsageEstimate
from runtab.core.money import MAX_COST_USD, MAX_COUNT, Amount, to_nanos, to_usd
from runtab.core.pricing.modifiers import select_inherited_modifiers
from runtab.internal_errors import logger, suppress_internal_errors
from runtab.tracing.billable_errors import is_billable_block_error
from runtab.tracing.step import Step, current_step, restore_current_step

if TYPE_CHECKING:
    from runtab.core.protocol import Call

_TOTAL_KEYS = frozenset(("input_tokens", "output_tokens"))
_USAGE_KEY_ALIASES = {
    "prompt_tokens": "input_tokens",
    "completion_tokens": "output_tokens",
    "cached_tokens": "cache_read_tokens",
    "reasoning_tokens": "output_reasoning_tokens",
}


class _ModelStep(Step):
    __slots__ = ("open_block",)

    open_block: ManualModelCall | None  # set while a `model_call` block is open


class ModelCall:
    """A model call's step and hold. Use it as a context manager, or call `begin` and `end`.

    `input_tokens` and `max_output_tokens` are upper bounds, which size the hold. `max_cost_usd` sizes it instead, for
    a call whose cost the caller will state, or whose model has no price.
    """

    def __init__(
        self,
        model: str,
        *,
        input_tokens: int = 0,
        max_output_tokens: int | None = None,
        provider: str = "",
        max_cost_usd: Amount | None = None,
    ) -> None:
        model = str(model)
        self.step = _ModelStep("model", model)
        self.step.open_block = None
        self.call: Call = {"model": model, "request_model": model, "provider": str(provider or "")}
        self._input_tokens = _parse_token_count("input_tokens", input_tokens) or 0
        self._max_output_tokens = _parse_token_count("max_output_tokens", max_output_tokens)
        self._estimate: UsageEstimate | None = None
        self._enclosing_block: ManualModelCall | None = None
        if max_cost_usd is not None and (max_cost := _parse_cost("max_cost_usd", max_cost_usd)) is not None:
            self._estimate = self.estimate._replace(call={**self.call, "cost_usd": max_cost})

    @property
    def estimate(self) -> UsageEstimate:
        """What sizes the hold. It is built on first use, because a recorded call with no hold needs none."""
        if self._estimate is None:
            self._estimate = self._build_estimate()
        return self._estimate

    @property
    def max_output_tokens(self) -> int | None:
        """The output cap to send: the one that was given, else the one that the call's hold requires, else None."""
        if self.step.admission and (limit := self.step.admission.output_limit):
            return limit.tokens
        return self.estimate.max_output_tokens

    @property
    def held_call(self) -> Call | None:
        """The usage that is held for the call, or None if no budget covers it."""
        return self.step.admission.held_call if self.step.admission else None

    @classmethod
    def register_replayed_call(cls, call: Call) -> None:
        """Tell any enclosing `model_call` block that `call` was replayed, so that the block bills nothing."""
        model_call = cls(call["model"])
        model_call.update_call(call)
        model_call._attach_to_enclosing_block()

    def begin(self) -> None:
        """Wait for the call's holds, and begin its step. Raise BudgetExceeded if the call may not be made."""
        self._attach_to_enclosing_block()
        if not self.step.try_admit_without_hold():
            self.step.admit(self.estimate)
        self._begin_step()

    async def begin_async(self) -> None:
        self._attach_to_enclosing_block()
        if not self.step.try_admit_without_hold():
            await self.step.admit_async(self.estimate)
        self._begin_step()

    def begin_without_hold(self) -> None:
        """Begin the step of a call that is already under way, and so cannot be refused."""
        self.step.export_priority = "urgent"
        self._begin_step()

    def record(self, *, cost_usd: Amount | None = None, **usage: Any) -> None:
        """Record the call's usage, under genai-prices' keys (`input_tokens`, `cache_read_tokens`, ...), or its cost.

        Totals are inclusive, and a later value replaces an earlier one. An invalid input or output count is replaced
        by the estimate.
        """
        if self.step.end_us:
            logger.warning("runtab ignored a record() that came after its model_call block had ended.")
            return
        if cost_usd is not None and (cost := _parse_cost("cost_usd", cost_usd)) is not None:
            self.call["cost_usd"] = cost
        for name, value in usage.items():
            if type(value) is not int or not 0 <= value <= MAX_COUNT or name in _USAGE_KEY_ALIASES:
                usage = self._parse_usage(usage)
                break
        if usage:
            self.call["usage"] = self.call["usage"] | usage if "usage" in self.call else usage

    def update_call(self, fields: Call) -> None:
        """Set fields of the call other than its usage and cost, such as `context` or the response's `model`."""
        self.call.update(fields)

    def record_sibling_call(self, model: str, usage: dict[str, int]) -> None:
        """Record a call to another model that the provider made for this one. It had no hold, and counts in full."""
        sibling = Step("model", model)
        sibling.parent = self.step.parent
        sibling.scope = self.step.scope
        sibling.start_us = self.step.start_us
        sibling.call = {"model": model, "provider": self.call["provider"], "usage": usage}
        if context := select_inherited_modifiers(self.call.get("context", {})):
            sibling.call["context"] = context
        if self.step.admission:
            self.step.admission.charge_sibling(sibling)
        sibling.end()

    def end(self, error: BaseException | None = None) -> None:
        """Estimate whatever was not recorded, and end the step."""
        try:
            self._fill_missing_usage(error)
        except Exception as internal_error:
            suppress_internal_errors.log_or_raise(internal_error)
        if error or not (self._enclosing_block and self._enclosing_block.defer_end(self)):
            self.step.end(error)

    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)

    async def __aenter__(self) -> Self:
        await self.begin_async()
        return self

    async def __aexit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)

    @property
    def _is_recorded(self) -> bool:
        return "usage" in self.call or "cost_usd" in self.call

    def _build_estimate(self) -> UsageEstimate:
        return UsageEstimate(self.call, self._input_tokens, self._max_output_tokens, can_cap=True, encloses_calls=True)

    def _attach_to_enclosing_block(self) -> None:
        ancestor = self.step.parent
        while ancestor is not None:
            if isinstance(ancestor, _ModelStep) and (block := ancestor.open_block):
                block.end_deferred_calls()  # otherwise this call could wait for their holds
                if ancestor is self.step.parent and not isinstance(self, ManualModelCall):
                    block.attach_inner_call(self)
                    self._enclosing_block = block
            ancestor = ancestor.parent

    def _begin_step(self) -> None:
        self.step.call = self.call
        self.step.begin()

    def _parse_usage(self, usage: dict[str, object]) -> dict[str, int]:
        """Return the valid counts of `usage` under their standard keys, with the estimate for an invalid total."""
        counts = {}
        for name, value in usage.items():
            key = _USAGE_KEY_ALIASES.get(name, name)
            count = _parse_token_count(name, value)
            if count is None and key in _TOTAL_KEYS:
                count = self._get_estimated_usage()[key]
                self.call["estimated"] = True
            if count is not None:
                counts[key] = count
        return counts

    def _get_estimated_usage(self) -> dict[str, int]:
        if held_call := self.held_call:
            return dict(held_call["usage"])
        return {
            "input_tokens": self.estimate.likely_input_tokens or self.estimate.input_tokens,
            "output_tokens": self.estimate.max_output_tokens or 0,
        }

    def _fill_missing_usage(self, error: BaseException | None) -> None:
        """Fill in what the caller did not record from the estimate, so that unknown usage is not billed as zero."""
        call = self.call
        if not self._is_recorded:
            estimated_usage = self._get_estimated_usage()
            if error and not self.held_call:
                estimated_usage["output_tokens"] = 0
            if error and not is_billable_block_error(error):
                call["cost_usd"] = "0"
            elif any(estimated_usage.values()):
                call["usage"] = estimated_usage
                call["estimated"] = True
        elif "usage" in call and "input_tokens" not in call["usage"] and self.estimate.input_tokens:
            call["usage"]["input_tokens"] = self._get_estimated_usage()["input_tokens"]
            call["estimated"] = True
        if self._estimate and "cost_usd" not in call and "cost_usd" in self._estimate.call:
            call["cost_usd"] = self._estimate.call["cost_usd"]
            call["estimated"] = True
        if (usage := call.get("usage")) and not _TOTAL_KEYS.issuperset(usage) and _has_exclusive_totals(usage):
            from runtab.core.pricing.usage import normalize_usage_totals  # slow to import, and seldom needed

            call["usage"] = normalize_usage_totals(usage)


class ManualModelCall(ModelCall):
    """Records a call to any provider. Around a client that runtab already records, the call counts once."""

    def attach_inner_call(self, inner_call: ModelCall) -> None:
        """Register a client's call directly inside this block. If it is to the same model, its hold replaces ours."""
        self._inner_calls.append(inner_call.call)
        if _strip_provider_prefix(self.step.name) == _strip_provider_prefix(inner_call.step.name):
            self._wraps_inner_call = True
            self.step.cancel_admission()

    def defer_end(self, inner_call: ModelCall) -> bool:
        """Keep the step of `inner_call` open, since this block may still state its cost. Return whether it is kept."""
        if self.step.open_block is None:
            return False
        self._deferred_calls.append(inner_call)
        return True

    def end_deferred_calls(self) -> None:
        with suppress(IndexError):
            while True:
                self._deferred_calls.pop().step.end()

    def end(self, error: BaseException | None = None) -> None:
        """End the block. If it only duplicates its inner calls, record it as a free step."""
        restore_current_step(self.step, self._previous_step)
        self.step.open_block = None
        if not (self._inner_calls and self._duplicates_inner_calls()):
            if self._deferred_calls:
                self.end_deferred_calls()
            super().end(error)
            return
        billed_calls = [call for call in self._inner_calls if "usage" in call]
        if "cost_usd" in self.call and len(billed_calls) == 1 and self._deferred_calls:
            billed_calls[0]["cost_usd"] = self.call["cost_usd"]
        self.end_deferred_calls()
        self.step.cancel_admission()
        self.step.kind = "other"
        self.step.call = None
        self.step.end(error)

    def _begin_step(self) -> None:
        self._inner_calls: list[Call] = []
        self._deferred_calls: list[ModelCall] = []  # at most one; a list, because `pop` is atomic
        self._wraps_inner_call = False
        self._previous_step = current_step.get()
        self.step.open_block = self
        current_step.set(self.step)
        super()._begin_step()

    def _duplicates_inner_calls(self) -> bool:
        """Return whether the block recorded no usage of its own, or that of one inner call, or of all together."""
        if self._wraps_inner_call or not self._is_recorded:
            return True
        token_counts = _get_token_counts(self.call)
        inner_counts = [_get_token_counts(call) for call in self._inner_calls]
        return token_counts in inner_counts or token_counts == tuple(map(sum, zip(*inner_counts, strict=True)))


model_call = ManualModelCall


def _strip_provider_prefix(model: str) -> str:
    return model.lower().rpartition("/")[2]


def _get_token_counts(call: Call) -> tuple[int, ...]:
    usage = call.get("usage", {})
    return usage.get("input_tokens", 0), usage.get("output_tokens", 0)


def _has_exclusive_totals(usage: dict[str, int]) -> bool:
    """Return whether a total is smaller than the cache or reasoning tokens that it should include."""
    cache_tokens = usage.get("cache_read_tokens", 0) + usage.get("cache_write_tokens", 0)
    reasoning_tokens = usage.get("output_reasoning_tokens", 0)
    return cache_tokens > usage.get("input_tokens", 0) or reasoning_tokens > usage.get("output_tokens", 0)


def _parse_token_count(parameter: str, value: object) -> int | None:
    if value is None or (type(value) is int and 0 <= value <= MAX_COUNT):
        return value
    return _parse_or_warn(validation.parse_count, parameter, value, MAX_COUNT)


def _parse_cost(parameter: str, value: object) -> str | None:
    amount = _parse_or_warn(validation.parse_usd, parameter, value, MAX_COST_USD)
    return None if amount is None else to_usd(to_nanos(amount))


def _parse_or_warn[Number: (int, Decimal)](
    parse: Callable[[str, object], Number | None], parameter: str, value: object, maximum: int
) -> Number | None:
    """Return the parsed `value`. For an invalid one, log a warning and return None, so that the step is still sent."""
    try:
        number = parse(parameter, value)
        if number is None or number <= maximum:
            return number
        cause = f"{parameter} must be at most {maximum:,}, not {number}."
    except ValueError as error:
        cause = str(error)
    logger.warning("runtab ignored an invalid value for a model call: %s", cause)
    return None
