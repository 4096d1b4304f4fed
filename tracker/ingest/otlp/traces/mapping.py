"""Extracts `SpanFields` from a span's attributes and events.

The dialects' tables are searched once for each combination of scope and attribute keys, not once for each span.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from tracker.ingest.otlp.attribute_utils import parse_json_or_keep
from tracker.ingest.otlp.records import Attributes
from tracker.ingest.otlp.span import Span
from tracker.ingest.otlp.traces.dialects import DIALECTS
from tracker.ingest.otlp.traces.dialects.base import TEXT_FIELDS, Postprocessor, SpanFields

_KNOWN_ATTRIBUTES = frozenset(key for dialect in DIALECTS for key in dialect.attribute_keys)

# Earlier versions of the GenAI conventions record messages as span events.
_ROLES_BY_EVENT_NAME = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_FIELDS_BY_EVENT_ATTRIBUTE = {
    "gen_ai.input.messages": "input",
    "gen_ai.prompt": "input",
    "gen_ai.output.messages": "output",
    "gen_ai.completion": "output",
    "gen_ai.system_instructions": "instructions",
}


class _ExtractionPlan(NamedTuple):
    """The entries of the dialects' tables that apply to one set of attribute keys.

    The two mappings are in ascending priority, so that the preferred attribute is read last and overwrites the others.
    Their entries are plain tuples, which the interpreter unpacks faster than named ones.
    """

    kind_mappings: list[tuple[str, Mapping[str, str]]]  # attribute key, step kinds by attribute value
    field_mappings: list[tuple[str, str, bool]]  # attribute key, field name, whether the field is text
    redundant_attributes: list[str]
    preprocessors: list[Postprocessor]
    postprocessors: list[Postprocessor]


def extract_fields(span: Span) -> SpanFields:
    """Return the fields of `span`, and remove the attributes that they were read from."""
    pop_attribute = span.attributes.pop
    plan = _build_plan(span.origin.source, _KNOWN_ATTRIBUTES.intersection(span.attributes))
    fields: SpanFields = {}
    for preprocess in plan.preprocessors:
        preprocess(span, fields)
    for key, kinds_by_value in plan.kind_mappings:
        value = pop_attribute(key)
        if kind := kinds_by_value.get(str(value)):
            fields["kind"] = kind
        if kind in (None, "other"):  # the attribute is more specific than the step's kind, so it is stored
            span.attributes[key] = value
    for key, field, is_text in plan.field_mappings:
        value = pop_attribute(key)
        if value != "" or field == "output":
            fields[field] = str(value) if is_text else value
    for key in plan.redundant_attributes:
        pop_attribute(key)
    if span.events:
        _extract_event_fields(span, fields)
    for postprocess in plan.postprocessors:
        postprocess(span, fields)
    return fields


@lru_cache(maxsize=2048)
def _build_plan(source: str, attribute_keys: frozenset[str]) -> _ExtractionPlan:
    plan = _ExtractionPlan(
        kind_mappings=[], field_mappings=[], redundant_attributes=[], preprocessors=[], postprocessors=[]
    )
    for dialect in DIALECTS:
        plan.kind_mappings.extend((key, kinds) for key, kinds in dialect.kinds.items() if key in attribute_keys)
        for field, keys in dialect.fields.items():
            plan.field_mappings.extend((key, field, field in TEXT_FIELDS) for key in keys if key in attribute_keys)
        plan.redundant_attributes.extend(attribute_keys.intersection(dialect.redundant_attributes))
        if dialect.preprocess and dialect.matches_span(source, attribute_keys):
            plan.preprocessors.append(dialect.preprocess)
        if dialect.postprocess and dialect.matches_span(source, attribute_keys):
            plan.postprocessors.append(dialect.postprocess)
    plan.kind_mappings.reverse()
    plan.field_mappings.reverse()
    return plan


def _extract_event_fields(span: Span, fields: SpanFields) -> None:
    """Read exceptions and messages from the span's events. Store the other events in the attribute `events`."""
    messages_by_field: dict[str, list[Attributes]] = {"input": [], "output": []}
    unrecognized_events: list[Attributes] = []
    for name, attributes in span.events:
        if name == "exception" and span.failed:
            _extract_exception(span, attributes, fields)
        elif name in _ROLES_BY_EVENT_NAME:
            content = parse_json_or_keep(attributes.get("content"))
            messages_by_field["input"].append({**attributes, "role": _ROLES_BY_EVENT_NAME[name], "content": content})
        elif name == "gen_ai.choice":
            content = parse_json_or_keep(attributes.get("message"))
            messages_by_field["output"].append({"role": "assistant", "content": content})
        elif content_keys := attributes.keys() & _FIELDS_BY_EVENT_ATTRIBUTE.keys():
            for key in content_keys:
                fields.setdefault(_FIELDS_BY_EVENT_ATTRIBUTE[key], attributes[key])
        else:
            unrecognized_events.append({"name": name, **attributes})
    for field, messages in messages_by_field.items():
        if messages:
            fields.setdefault(field, messages[-1]["content"] if fields.get("kind") == "tool" else messages)
    if unrecognized_events:
        span.attributes["events"] = unrecognized_events


def _extract_exception(span: Span, event_attributes: Attributes, fields: SpanFields) -> None:
    """Read an exception event. It overwrites any earlier one, because the last exception ended the span."""
    if exception_type := event_attributes.get("exception.type"):
        fields["error_type"] = str(exception_type).rpartition(".")[2]
    if message := event_attributes.get("exception.message"):
        fields["error_message"] = str(message)
    if stack_trace := event_attributes.get("exception.stacktrace"):
        span.attributes["exception.stacktrace"] = stack_trace
