"""The visible runs in a segment.

The table "run" has a row for each run, and "run failure" one for each failed tool call. The other tables are an
inverted index, with a row for each of a run's terms. A term is one of its labels, or a fact about its steps.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import batched, chain
from typing import Any

from django.db.models import BooleanField, ExpressionWrapper

from runtab.core.tags import decode_tags
from tracker.columnar.arrays import np
from tracker.columnar.dictionary import Dictionary
from tracker.columnar.segments import ColumnData, Tables
from tracker.runs.filters import HAS_NO_VALUE, IS_CALL, match_start_time
from tracker.runs.labels import LabelSetField
from tracker.runs.models import Run, Step

SUMMED_COLUMNS = ("cost_nanos", "input_tokens", "output_tokens", "unpriced_calls", "estimated_calls")
FULL_LABEL_SET = ("flag", "full label set")  # the term of a run that may have more labels than it stores

_RUN_COLUMNS = ("id", "started_us", "duration_us", *SUMMED_COLUMNS, "agent", "name", "status")
_FAILURE_COLUMNS = ("id", "billed_us", "tool", "error_type")
_RUNS_PER_QUERY = 500

type Term = tuple[str, str]  # a kind and a value


def build_run_tables(project_id: int, start_us: int, end_us: int) -> Tables:
    """Read the runs that started in a range. The column "id" of every table has run ids."""
    runs = Run.objects.filter(match_start_time(start_us, end_us), project=project_id).filter_visible()
    rows = runs.order_by("started_us", "id").values_list(*_RUN_COLUMNS, "labels", named=True)
    run_rows = []
    failure_rows = []
    run_ids_by_term: defaultdict[Term, list[int]] = defaultdict(list)
    for batch in batched(rows.iterator(), _RUNS_PER_QUERY, strict=False):
        run_rows += [run[: len(_RUN_COLUMNS)] for run in batch]
        failures = Step.objects.filter(run__in=[run.id for run in batch], tool_failures__gt=0)
        failure_rows += sorted(failures.values_list("run", "billed_us", "name", "error_type"))
        for run_id, terms in _find_terms(batch).items():
            for term in terms:
                run_ids_by_term[term].append(run_id)
    return {
        "run": _build_columns(_RUN_COLUMNS, run_rows),
        "run failure": _build_columns(_FAILURE_COLUMNS, failure_rows),
        **_build_term_tables(run_ids_by_term),
    }


def get_table_name(term: Term) -> str:
    """Return the name of the table that has `term`. Each tag key has its own, so that a search reads no other."""
    kind, value = term
    return f"run {kind} {value.partition(':')[0]}" if kind == "tag" and ":" in value else f"run {kind}"


def _find_terms(runs: Sequence[Any]) -> dict[int, set[Term]]:
    """Return the terms of each run, by its id. The value of a "call" term lists the fields that one call has."""
    terms_by_run_id: dict[int, set[Term]] = {}
    for run in runs:
        terms_by_run_id[run.id] = {*LabelSetField.list_labels(run.labels), ("involving", run.agent)}
        if LabelSetField.is_full(run.labels):
            terms_by_run_id[run.id].add(FULL_LABEL_SET)
    flags = (ExpressionWrapper(condition, BooleanField()) for condition in (IS_CALL, *HAS_NO_VALUE.values()))
    steps = Step.objects.filter(run__in=terms_by_run_id)
    for run_id, agent, tags, is_call, *is_absent in steps.values_list("run", "agent", "tags", *flags).distinct():
        terms = terms_by_run_id[run_id]
        if ("agent", agent.replace("\n", " ")) in terms:  # as its label has it
            terms.add(("involving", agent))
        if is_call:
            fields = [field for field, has_no_value in zip(HAS_NO_VALUE, is_absent, strict=True) if not has_no_value]
            terms.add(("call", "\n".join([*fields, *(f"tag:{key}" for key in decode_tags(tags))])))
    return terms_by_run_id


def _build_term_tables(run_ids_by_term: dict[Term, list[int]]) -> Tables:
    terms_by_table: defaultdict[str, list[Term]] = defaultdict(list)
    for term in sorted(run_ids_by_term):
        if term[0] not in ("agent", "tool_source"):  # no filter reads these labels
            terms_by_table[get_table_name(term)].append(term)
    tables = {}
    for name, terms in terms_by_table.items():
        run_ids = [run_ids_by_term[term] for term in terms]
        codes, strings = _encode_strings([value for _, value in terms])
        tables[name] = {
            "id": ColumnData(np.fromiter(chain.from_iterable(run_ids), np.int64)),
            terms[0][0]: ColumnData(np.repeat(codes, [*map(len, run_ids)]), strings),
        }
    return tables


def _build_columns(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> dict[str, ColumnData]:
    return {
        name: _encode_strings(values) if isinstance(values[0], str) else ColumnData(np.array(values, np.int64))
        for name, values in zip(names, zip(*rows, strict=True), strict=False)
    }


def _encode_strings(strings: Sequence[str]) -> ColumnData:
    dictionary = Dictionary()
    return ColumnData(dictionary.encode(strings), dictionary.list_strings())
