"""Loads the runs that some agents started on one day, up to a bounded amount of work."""

from bisect import bisect_right
from compression import zstd
from itertools import accumulate
from typing import NamedTuple

import orjson
from django.db.models import F

from runtab.core.pricing.price_list import PriceList
from tracker.accounts.project_lock import ProjectState
from tracker.common.timestamps import get_period_bounds
from tracker.db import bulk
from tracker.db.planner_hints import suppress_index
from tracker.prices.price_list_cache import get_price_list
from tracker.runs.models import Content, Run, Step
from tracker.savings.analyzed_runs import AnalyzedRun, AnalyzedStep, ModelCall
from tracker.savings.content_digests import (
    EMPTY_MODEL_DIGEST,
    EMPTY_TOOL_DIGEST,
    digest_model_content,
    digest_tool_content,
)

# No further batch of runs is loaded once either limit is reached. Agents that are loaded together pool their limits.
MAX_STEPS = 50_000
MAX_CONTENT_BYTES = 256 * 2**20
BATCH_STEPS = 1000

_RUN_COLUMNS = ("id", "trace_id", "agent", "status", "looping", "conversation", "step_count")
_IS_COUNTED_SQL = "(tool_calls > 0 OR cost_nanos > 0)"


class _StepRow(NamedTuple):
    started_us: int
    id: int
    run_id: int
    span_id: str
    name: str
    status: str
    agent: str
    ended_us: int
    cost_nanos: int
    tool_calls: int
    model: str
    price_source: str
    call_json: str
    preferred_call_json: str
    content_key: int


def load_day_runs(project: ProjectState, root_agents: list[str], day_us: int) -> list[AnalyzedRun]:
    """Return the runs with their steps, costliest first. The cheapest are omitted if there are too many."""
    _, day_end_us = get_period_bounds("day", day_us, project.zone)
    day_runs = Run.objects.filter(project=project.id, agent__in=root_agents, started_us__range=(day_us, day_end_us - 1))
    rows = day_runs.order_by(suppress_index(F("cost_nanos")).desc(), "started_us").values_list(*_RUN_COLUMNS)
    max_steps = MAX_STEPS * len(root_agents)
    max_content_bytes = MAX_CONTENT_BYTES * len(root_agents)
    runs = [AnalyzedRun(*row) for row in rows[:max_steps]]
    step_offsets = [0, *accumulate(run.step_count for run in runs)]

    prices = get_price_list(project)
    loaded_count = 0
    content_bytes = 0
    while loaded_count < len(runs) and step_offsets[loaded_count] < max_steps and content_bytes < max_content_bytes:
        batch_end = max(loaded_count + 1, bisect_right(step_offsets, step_offsets[loaded_count] + BATCH_STEPS) - 1)
        content_bytes += _load_steps(runs[loaded_count:batch_end], prices)
        loaded_count = batch_end
    return runs[:loaded_count]


def _load_steps(runs: list[AnalyzedRun], prices: PriceList) -> int:
    """Fill in the steps of `runs`. Return the number of bytes of content that were read."""
    runs_by_id = {run.id: run for run in runs}
    run_keys = [(run_id,) for run_id in runs_by_id]
    steps_by_content_key = {}
    for values in sorted(bulk.select_by_keys(Step, _StepRow._fields, ("run_id",), run_keys, _IS_COUNTED_SQL)):
        row = _StepRow._make(values)
        run = runs_by_id[row.run_id]
        step = _build_step(run, row, prices)
        run.steps.append(step)
        if step.tool:
            run.tool_steps.append(step)
        steps_by_content_key[row.run_id, row.content_key, row.span_id] = step

    content_bytes = 0
    for run_id, key, data in bulk.select_by_keys(Content, ("run_id", "key", "data"), ("run_id",), run_keys):
        document = zstd.decompress(data)
        content_bytes += len(document)
        for span_id, content in orjson.loads(document).items():
            if owner := steps_by_content_key.get((run_id, key, span_id)):
                if owner.tool:
                    owner.tool = digest_tool_content(content)
                elif owner.call:
                    owner.call.digest = digest_model_content(content)
    return content_bytes


def _build_step(run: AnalyzedRun, row: _StepRow, prices: PriceList) -> AnalyzedStep:
    step = AnalyzedStep(run, row.span_id, row.name, row.status, row.agent, row.started_us, row.ended_us, row.cost_nanos)
    if row.tool_calls:
        step.tool = EMPTY_TOOL_DIGEST
    elif row.price_source in ("catalogue", "override"):
        step.call = _build_call(step, row, prices)
    return step


def _build_call(step: AnalyzedStep, row: _StepRow, prices: PriceList) -> ModelCall | None:
    """Return the step's call, or None unless it has reported counts of input and output tokens, and rates for them."""
    call = orjson.loads(row.preferred_call_json or row.call_json)
    usage = call.get("usage", {})
    quote = prices.get_quote(call, row.started_us)
    if call.get("estimated") or not (quote and usage.get("input_tokens") and usage.get("output_tokens")):
        return None
    unreported = call.get("unreported")
    return ModelCall(
        step=step,
        model=row.model or quote.priced_as,
        model_id=quote.priced_as,
        rate_table=quote.rate_table,
        usage=usage,
        input_tokens=usage["input_tokens"],
        cache_read_tokens=usage.get("cache_read_tokens", 0),
        cache_write_tokens=usage.get("cache_write_tokens", 0),
        definition_tokens=call.get("definition_tokens", 0),
        reports_cache_usage=not (unreported and any(key.startswith("cache_read") for key in unreported)),
        digest=EMPTY_MODEL_DIGEST,
    )
