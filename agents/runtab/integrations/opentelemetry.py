"""Makes the spans of an OpenTelemetry SDK in this process part of the run in which they start."""

import functools
from time import time_ns
from types import ModuleType
from typing import Any

from runtab.client import get_client
from runtab.core.span_attributes import DUPLICATE_ATTRIBUTE, PARENT_ID_ATTRIBUTE
from runtab.core.tool_history import ALL_TRACES, RecordedCall
from runtab.integrations.base import Integration
from runtab.integrations.patching import Args, Kwargs, Method, patch_on_import, wrap_on_import
from runtab.internal_errors import suppress_internal_errors
from runtab.tracing.step import Step, get_parent_step

_MODULE_NAME = "opentelemetry.sdk.trace"
_TOOL_NAME_ATTRIBUTES = ("gen_ai.tool.name", "tool.name")


class _Proxy:
    """Has the attributes of `target`, apart from `overrides`."""

    def __init__(self, target: object, **overrides: object) -> None:
        vars(self).update(overrides)
        self._proxy_target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._proxy_target, name)


class OpenTelemetryIntegration(Integration):
    """A root span gets the run's trace id, and names its parent step in an attribute.

    It stays a root span, so its sampling decision is unchanged, and other backends receive a complete trace.
    """

    name = "opentelemetry"
    requires_tracker = True

    def install(self) -> None:
        patch_on_import(_MODULE_NAME, self._patch_tracer)
        wrap_on_import(_MODULE_NAME, "Span.start", self._start_span)
        wrap_on_import(_MODULE_NAME, "Span.end", self._end_span)

    def _get_running_step(self) -> Step | None:
        step = get_parent_step()
        return step if self.is_enabled and step is not None and not step.end_us else None

    def _patch_tracer(self, module: ModuleType) -> None:
        """Replace the tracer's id generator for each call, since instrumentors bring generators of their own."""
        start_span = module.Tracer.start_span

        @functools.wraps(start_span)
        def start_span_in_run(tracer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if step := self._get_running_step():
                trace_id = int(step.scope.trace_id, 16)
                id_generator = _Proxy(tracer.id_generator, generate_trace_id=lambda: trace_id)
                tracer = _Proxy(tracer, id_generator=id_generator)
            return start_span(tracer, *args, **kwargs)

        module.Tracer.start_span = start_span_in_run

    def _start_span(self, method: Method, span: Any, args: Args, kwargs: Kwargs) -> Any:
        with suppress_internal_errors:
            step = self._get_running_step() if span.parent is None else None
            if step and span.context.trace_id == int(step.scope.trace_id, 16):
                span.set_attribute(PARENT_ID_ATTRIBUTE, step.id)
        return method(*args, **kwargs)

    def _end_span(self, method: Method, span: Any, args: Args, kwargs: Kwargs) -> Any:
        if self.is_enabled:
            with suppress_internal_errors:
                _match_tool_span(span)
        return method(*args, **kwargs)


def _match_tool_span(span: Any) -> None:
    """Make a tool call outside any run count once. The tracker cannot match it, since its step has another trace."""
    attributes = span.attributes
    tool_name = next((attributes[key] for key in _TOOL_NAME_ATTRIBUTES if key in attributes), None)
    if tool_name is None or not span.is_recording():
        return
    history = get_client().tool_history
    recorded_calls = history.get_recorded_calls(ALL_TRACES, span.start_time // 1000) or ()
    if any(call.is_root and call.name == tool_name for call in recorded_calls):
        span.set_attribute(DUPLICATE_ATTRIBUTE, True)
    else:  # so that no step is derived from the messages
        history.add_recorded_call(ALL_TRACES, RecordedCall(time_ns() // 1000, tool_name, "", 0, is_root=False))
