"""Finds the steps of a batch of runs whose content or error contains a text.

It reads the stored content itself, so it finds a step as soon as that is committed, and never finds erased content.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from compression import zstd
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

import orjson

from runtab.core.providers.tool_definitions import TOOL_SIZES_ATTRIBUTE
from tracker.accounts.models import Project
from tracker.common.timestamps import DAY_US, now_us
from tracker.db import bulk
from tracker.runs.models import HAS_ERROR_SQL, Content, Step
from tracker.runs.text_matching import Excerpt, TextQuery, format_error

MAX_MATCHES_PER_RUN = 3

type MatchField = Literal["input", "output", "attributes", "error"]

_STEP_COLUMNS = ("span_id", "kind", "name")
_ERROR_COLUMNS = ("run_id", "ended_us", "error_type", "error_message", *_STEP_COLUMNS)
_SDK_METADATA_ATTRIBUTES = ("derived_from", "earlier_messages", TOOL_SIZES_ATTRIBUTE)


class StepMatch(NamedTuple):
    span_id: str
    kind: str
    name: str
    field: MatchField
    excerpt: Excerpt


class RunMatches(NamedTuple):
    """The first `MAX_MATCHES_PER_RUN` matching steps of a run, with errors first."""

    steps: list[StepMatch]
    has_more: bool


class ContentSearch:
    """A search for `query` in the content of one project that has not expired."""

    def __init__(self, project_id: int, query: TextQuery) -> None:
        self._query = query
        retention_days = Project.objects.values_list("retention_days", flat=True).get(id=project_id)
        # The retention job may not have deleted all the content before this time yet.
        self._cutoff_us = now_us() - retention_days * DAY_US if retention_days else 0

    def iterate_matches(self, run_ids: Sequence[int]) -> Iterator[RunMatches | None]:
        """Yield the matches of each run, or None if it has none. A run's content is decompressed on its turn."""
        keys = [(run_id,) for run_id in run_ids]
        error_matches = self._find_error_matches(keys)
        chunks_by_run_id = defaultdict(list)
        for run_id, *chunk in bulk.select_by_keys(Content, ("run_id", "ended_us", "key", "data"), ("run_id",), keys):
            chunks_by_run_id[run_id].append(chunk)

        for run_id in run_ids:
            content_matches = self._iterate_content_matches(run_id, chunks_by_run_id[run_id])
            matches_by_span_id: dict[str, StepMatch] = {}
            for match in chain(error_matches.get(run_id, ()), content_matches):
                matches_by_span_id.setdefault(match.span_id, match)
                if len(matches_by_span_id) > MAX_MATCHES_PER_RUN:
                    break
            if matches_by_span_id:
                steps = list(islice(matches_by_span_id.values(), MAX_MATCHES_PER_RUN))
                yield RunMatches(steps, has_more=len(matches_by_span_id) > MAX_MATCHES_PER_RUN)
            else:
                yield None

    def _find_error_matches(self, run_keys: list[tuple[int]]) -> dict[int, list[StepMatch]]:
        matches_by_run_id: defaultdict[int, list[StepMatch]] = defaultdict(list)
        rows = bulk.select_by_keys(Step, _ERROR_COLUMNS, ("run_id",), run_keys, HAS_ERROR_SQL)
        for run_id, ended_us, error_type, error_message, span_id, kind, name in sorted(rows):
            matches = matches_by_run_id[run_id]
            if ended_us < self._cutoff_us or len(matches) > MAX_MATCHES_PER_RUN:
                continue
            if excerpt := self._query.find_excerpt(format_error(error_type, error_message)):
                matches.append(StepMatch(span_id, kind, name, "error", excerpt))
        return matches_by_run_id

    def _iterate_content_matches(self, run_id: int, chunks: list[list[Any]]) -> Iterator[StepMatch]:
        for _, key, data in sorted(chunks):
            document = zstd.decompress(data)
            if not self._query.may_match_json(document):
                continue
            for span_id, content in orjson.loads(document).items():
                if not (found := self._match_content(content)):
                    continue
                # A chunk with another key holds an earlier version of the step.
                condition = f"content_key = {key:d} AND ended_us + 0 >= {self._cutoff_us:d}"
                step_key = (run_id, span_id)
                for _, kind, name in bulk.select_by_keys(
                    Step, _STEP_COLUMNS, ("run_id", "span_id"), [step_key], condition
                ):
                    yield StepMatch(span_id, kind, name, *found)

    def _match_content(self, content: dict[str, Any]) -> tuple[MatchField, Excerpt] | None:
        """Return the first match in one step's content. The names of attributes are not searched."""
        attributes = content.get("attributes")
        if not isinstance(attributes, dict):
            attributes = {"": attributes}
        values: list[tuple[MatchField, Any]] = [("input", content.get("input")), ("output", content.get("output"))]
        values += [("attributes", value) for name, value in attributes.items() if name not in _SDK_METADATA_ATTRIBUTES]
        for field, value in values:
            if excerpt := self._query.find_excerpt(value):
                return field, excerpt
        return None
