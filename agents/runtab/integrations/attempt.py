"""One HTTP attempt at a model call: turns its request into a hold, and its response into a step."""

from collections.abc import Callable
from threading import get_ident
from time import monotonic, time_ns

from runtab.budgets.late_charges import charge_limits
from runtab.client import get_client
from runtab.core.estimation import UsageEstimate
from runtab.core.providers.endpoints import Endpoint
from runtab.core.providers.json_utils import JsonObject, parse_json
from runtab.core.providers.messages import Message
from runtab.core.providers.request import ModelRequest
from runtab.core.providers.request_estimate import estimate_fixed_request, uses_account_tier
from runtab.core.providers.response import ModelResponse
from runtab.core.providers.tool_definitions import TOOL_SIZES_ATTRIBUTE, measure_tool_definitions
from runtab.core.providers.unreported_usage import estimate_unreported_usage
from runtab.core.providers.url_context import parse_url_context
from runtab.core.redaction import serialize_value
from runtab.errors import BudgetExceeded
from runtab.integrations.priced_block import has_price, is_inside_priced_block
from runtab.integrations.request_bounds import OutputCapEnforcer, build_estimate
from runtab.integrations.request_channel import RequestChannel
from runtab.integrations.tool_messages import record_tool_requests, record_tool_results
from runtab.internal_errors import suppress_internal_errors
from runtab.tracing.billable_errors import UNKNOWN_OUTCOME_STATUSES, is_billable_attempt_error
from runtab.tracing.model_call import ModelCall

_MAX_ERROR_BODY_BYTES = 2000

_client = get_client()


class Attempt(ModelCall):
    """Call `begin` before sending the request, `parse_body` or `parse_event` with the response, then one `end*`.

    `provider` is the genai-prices id of the provider that bills the call. `channel` can send side requests during
    `begin`, and says whether the body can be rewritten.
    """

    def __init__(
        self, endpoint: Endpoint, body: JsonObject, provider: str, channel: RequestChannel | None = None
    ) -> None:
        self.channel = channel
        # Top-level fields that replace the body's own. `begin` may set them if `channel.can_rewrite_body`.
        self.body_overrides: JsonObject = {}
        # Called after each event, and after a whole body. The caller gets its error in place of that part and the rest.
        self.check_response: Callable[[ModelResponse], BudgetExceeded | None] | None = None
        self.is_being_read = False  # whether the caller is waiting for a chunk of the response
        try:
            request = endpoint.parse_request(body)
            self._input = _client.input_estimator.estimate_input(request)
        except AttributeError, LookupError, TypeError:
            request = endpoint.build_opaque_request(body)
            self._input = _client.input_estimator.estimate_input(request)
        if channel and (url_context := parse_url_context(channel.url)):
            request.context = url_context | request.context
        self.is_stream = request.is_stream
        self.parser = endpoint.wire_format.parser_class()
        self._provider = provider
        self._first_token_at_us = 0
        self._has_skipped_admission = False

        super().__init__(request.model, provider=request.provider or provider)
        if request.context:
            self.call["context"] = request.context
        self._request = request
        self._body = body
        self._account_id = channel.account_id if channel else 0
        self.step.input = _serialize_messages(self._input.new_messages)
        try:
            record_tool_results(request, self.step)
        except Exception as error:
            suppress_internal_errors.log_or_raise(error)
        # Whether an enclosing block stands for this call, in which case the attempt is not begun.
        self.is_covered_by_block = False
        if request.max_usage is not None:
            self._set_fixed_estimate(request, request.max_usage)

    def reserve_as_stream(self) -> None:
        """Size the hold as a stream's, because the caller can make other calls before it reads the response."""
        self._estimate = self.estimate._replace(is_stream=True)

    def begin(self) -> None:
        """Wait for the call's holds. Raise BudgetExceeded if the request may not be sent."""
        super().begin()
        if self._estimate:  # otherwise no limit applies
            self._apply_admission(self._estimate)

    async def begin_async(self) -> None:
        await super().begin_async()
        if self._estimate:
            self._apply_admission(self._estimate)

    def begin_without_hold(self) -> None:
        """Begin a call that the provider has already started. Its cost is charged when it ends."""
        self._has_skipped_admission = True
        super().begin_without_hold()

    def register_unread_response(self) -> None:
        """Declare that the response's headers have arrived, and that the caller decides when its body is read."""
        if admission := self.step.admission:
            admission.register_unread_response(lambda: self.is_being_read)

    def register_read(self) -> None:
        """Declare that the current thread has just read from the response."""
        if admission := self.step.admission:
            admission.read_at = monotonic()
            admission.reader_thread_id = get_ident()

    def parse_body(self, body: bytes) -> None:
        document = parse_json(body)
        if isinstance(document, list):  # a Gemini stream that was requested without `alt=sse`
            for event in document:
                self.parse_event(event)
        elif isinstance(document, dict):
            self.parser.parse_body(document)
            if token_counts := self.parser.response.stored_token_counts:
                _client.input_estimator.record_stored_conversations(token_counts)
        else:
            self.parser.parse_non_json_body(body)

    def parse_event(self, event: JsonObject) -> None:
        parser = self.parser
        parser.parse_event(event)
        self.register_read()
        if not self._first_token_at_us and parser.delta_count:
            self._first_token_at_us = time_ns() // 1000
        # Not left to `end`, because the caller can continue the conversation without closing this stream.
        if parser.response.stored_token_counts:
            _client.input_estimator.record_stored_conversations(parser.response.stored_token_counts)

    def end_with_redirect(self, status_code: int) -> None:
        """End an attempt that was redirected as a free step. The request to the new location is the model call."""
        self.end_unused(f"HTTP {status_code} redirect")

    def end_unused(self, name: str = "Unused hold") -> None:
        """Release the hold of an attempt that led to no call, and end it as a free step called `name`."""
        step = self.step
        step.cancel_admission()
        step.kind = "other"
        step.name = name
        step.call = None
        step.input = b""
        step.end()

    def end_with_http_error(self, status_code: int, body: bytes) -> None:
        """End an attempt that got an error status, which is not billed unless it is in UNKNOWN_OUTCOME_STATUSES."""
        self.step.fail(f"HTTP {status_code}", body[:_MAX_ERROR_BODY_BYTES].decode(errors="replace"))
        self.end(is_billable=status_code in UNKNOWN_OUTCOME_STATUSES)

    def end_without_response(self, error: BaseException) -> None:
        """End an attempt whose request raised `error`."""
        self.end(error, is_billable=is_billable_attempt_error(error))

    def end_abandoned(self) -> None:
        """End an attempt whose response the caller closed or dropped."""
        if not self.parser.response.is_finished:
            self.step.fail("Abandoned", "The caller stopped reading the response.", "cancelled")
        self.end()

    def end(self, error: BaseException | None = None, *, is_billable: bool = True) -> None:
        """Record the response as parsed so far, and end the step. An internal error in one part spares the others."""
        for record_part in (self._record_usage if is_billable else self._record_no_cost, self._record_content):
            try:
                record_part()
            except Exception as internal_error:
                suppress_internal_errors.log_or_raise(internal_error)
        try:
            super().end(error)
            if self._has_skipped_admission or "job_id" in self.call:
                self._register_late_charges()
        except Exception as internal_error:
            suppress_internal_errors.log_or_raise(internal_error)

    def _build_estimate(self) -> UsageEstimate:
        try:
            return build_estimate(self.call, self._body, self._request, self._input, self.channel)
        except Exception as error:
            if self.step.call is not None:  # the call has begun, so it can no longer be refused
                raise
            _client.budgets.fail_closed(error, self.step.scope)
        return UsageEstimate(self.call)

    def _apply_admission(self, estimate: UsageEstimate) -> None:
        """Cap the request's output, and set its service tier, if its hold requires that."""
        # The counter refers to the connection, and so to the response whose finalization ends this attempt.
        if estimate.input_counter:
            self._estimate = estimate._replace(input_counter=None)
        if (admission := self.step.admission) is None:
            return
        if admission.requires_default_tier:
            self.body_overrides["service_tier"] = "default"
        if admission.output_limit:
            enforcer = OutputCapEnforcer(self._request, admission.output_limit)
            self.body_overrides |= enforcer.build_overrides(self._body)
            if not estimate.is_cap_ignorable:  # otherwise the cap is the caller's own
                self.check_response = enforcer.check_response

    def _set_fixed_estimate(self, request: ModelRequest, max_usage: dict[str, int]) -> None:
        """Size the hold by `max_usage`, for a `request` that is not billed by its text alone."""
        estimate = estimate_fixed_request(self.call, request, max_usage)
        self._estimate = estimate
        self.is_covered_by_block = is_inside_priced_block() and not has_price({**estimate.call, "usage": max_usage})

    def _record_no_cost(self) -> None:
        self.record(cost_usd=0)

    def _record_usage(self) -> None:
        """Record the reported usage. What was not reported is taken from the hold, or else is estimated."""
        response = self.parser.response
        if response.has_final_usage:
            usage = {"input_tokens": 0, "output_tokens": 0, **response.usage}
            if "service_tier" not in self.body_overrides and uses_account_tier(self.call, self._request):
                tier = response.context.get("service_tier", "default")
                _client.budgets.estimator.record_account_tier(self._account_id, self._request.model, tier)
        else:
            usage, held_context = estimate_unreported_usage(
                self._request,
                self.parser,
                self.held_call,
                estimated_input_tokens=self._input.estimated_tokens,
                max_output_tokens=self.estimate.max_output_tokens,
            )
            if held_context:
                self.update_call({"context": held_context})
        self.record(cost_usd=response.cost_usd, **usage)
        self._record_call_fields(usage["input_tokens"])
        if response.is_finished or self.parser.delta_count:
            _client.input_estimator.record_prompt(self._input, response.usage.get("input_tokens", 0))
        for nested_call in response.nested_calls:
            self.record_sibling_call(nested_call.model, nested_call.usage)

    def _record_call_fields(self, input_tokens: int) -> None:
        """Set the fields of the step's call that the response determines, other than usage and cost."""
        response = self.parser.response
        call = self.call
        if not (response.has_final_usage or (self._request.is_derived_usage_exact and response.is_finished)):
            call["estimated"] = True
        # On Bedrock only the request's model id names the region, which affects the price.
        if response.model and self._provider != "aws":
            call["model"] = response.model
        if response.id:
            call["response_id"] = response.id
            if self._request.is_background:
                call["job_id"] = response.id
        if response.unreported:
            call["unreported"] = response.unreported
        if response.context:
            call["context"] = self._request.context | response.context
        if self._input.definition_tokens:
            call["definition_tokens"] = min(self._input.definition_tokens, input_tokens)
        if self._first_token_at_us:
            call["first_token_us"] = max(0, self._first_token_at_us - self.step.start_us)

    def _register_late_charges(self) -> None:
        """Charge a call that had no hold, and remember a job, whose results will replace its charge."""
        call = self.call
        limits = self.step.scope.limits
        if self._has_skipped_admission:
            charge_limits(_client.budgets, limits, [call])
        if job_id := call.get("job_id"):
            _client.pending_jobs.add_job(job_id, limits, call)

    def _record_content(self) -> None:
        """Record the output messages, the step's attributes, and any error in the response body."""
        response = self.parser.response
        step = self.step
        if messages := self.parser.get_output_messages():
            step.output = _serialize_messages(messages)
            record_tool_requests(messages, step)
        attributes: JsonObject = {}
        if self._input.earlier_message_count:
            attributes["earlier_messages"] = self._input.earlier_message_count
        elif self._input.tools_json and (tool_sizes := measure_tool_definitions(self._input.tools_json)):
            attributes[TOOL_SIZES_ATTRIBUTE] = tool_sizes
        if response.provider_tools:
            attributes["provider_tools"] = response.provider_tools
        if attributes:
            step.fields["attributes"] = attributes
        if response.error:
            step.fail(response.error.type, response.error.message)


def _serialize_messages(messages: list[Message]) -> bytes:
    return serialize_value([message.to_dict() for message in messages]) if _client.is_sending_content else b""
