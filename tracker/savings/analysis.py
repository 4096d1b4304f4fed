"""Runs every detector on one day's runs, resolves the overlaps between their savings, and builds the rows to store."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import orjson

from runtab.core.pricing.usage import Usage
from tracker.savings.analyzed_runs import AnalyzedRun, AnalyzedStep, ModelCall, StepSaving
from tracker.savings.detectors.caching import find_cache_savings
from tracker.savings.detectors.tools import find_called_tools, find_oversized_results, find_unused_definitions
from tracker.savings.detectors.wasted_runs import find_wasted_steps
from tracker.savings.models import Finding, SavingKind, TokenUsage, ToolUse
from tracker.savings.prompt_history import link_calls

MAX_EXAMPLES = 3
# The input sizes above which some model's rates rise.
SIZE_CLASS_LIMITS = (32_000, 128_000, 200_000, 256_000, 272_000, 512_000)
TOKEN_COLUMNS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "cache_write_1h_tokens", "output_tokens")

_OTHER_TEXT_KEYS = ("cache_write_5m_tokens", "output_reasoning_tokens", "input_text_tokens", "output_text_tokens")
_TEXT_USAGE_KEYS = frozenset((*TOKEN_COLUMNS, *_OTHER_TEXT_KEYS))


class AnalysisResults(NamedTuple):
    """Unsaved rows, without the fields of `DayRow`."""

    findings: list[Finding]
    tool_uses: list[ToolUse]
    token_usages: list[TokenUsage]


def analyze_runs(runs: list[AnalyzedRun]) -> AnalysisResults:
    calls = [step.call for run in runs for step in run.steps if step.call]
    calls.sort(key=lambda call: call.step.started_us)
    link_calls(calls)
    called_tools = find_called_tools(runs)
    savings = chain(  # in the order of `SavingKind`
        *map(find_wasted_steps, runs),
        find_oversized_results(calls),
        find_unused_definitions(calls, called_tools),
        find_cache_savings(calls),
    )
    groups = defaultdict(list)
    for saving, marginal_nanos in _resolve_overlaps(savings):
        groups[saving.step.agent, saving.kind, saving.subject, saving.variant].append((saving, marginal_nanos))
    agents_with_definitions = {call.step.agent for call in calls if call.definition_tokens}
    return AnalysisResults(
        findings=[_build_finding(group) for group in groups.values()],
        tool_uses=[
            ToolUse(agent=agent, names_json=orjson.dumps(sorted(names)).decode())
            for agent, names in called_tools.items()
            if agent in agents_with_definitions
        ],
        token_usages=_build_token_usages(runs),
    )


def _resolve_overlaps(savings: Iterator[StepSaving]) -> Iterator[tuple[StepSaving, int]]:
    """Yield each saving with what remains of it once the earlier savings of its step have been made."""
    removed_steps = set()
    removed_tokens: Counter[AnalyzedStep] = Counter()
    for saving in savings:
        step = saving.step
        marginal_nanos = saving.nanos
        if step in removed_steps:
            marginal_nanos = 0
        elif saving.kind in (SavingKind.LOOPS, SavingKind.FAILED_RUNS):
            removed_steps.add(step)
        elif saving.kind in (SavingKind.OVERSIZED_RESULTS, SavingKind.UNUSED_TOOLS):
            removed_tokens[step] += saving.tokens
        elif saving.tokens:  # a token that is no longer sent cannot be cached
            marginal_nanos = saving.nanos * max(0, saving.tokens - removed_tokens[step]) // saving.tokens
        yield saving, marginal_nanos


def _build_finding(group: list[tuple[StepSaving, int]]) -> Finding:
    savings = [saving for saving, _ in group]
    nanos_by_run: Counter[AnalyzedRun] = Counter()
    first_span_ids: dict[AnalyzedRun, str] = {}
    for saving in savings:
        nanos_by_run[saving.step.run] += saving.nanos
        if saving.nanos > 0:
            first_span_ids.setdefault(saving.step.run, saving.step.span_id)
    top_runs = nanos_by_run.most_common(MAX_EXAMPLES)
    examples = [(nanos, run.trace_id, first_span_ids[run]) for run, nanos in top_runs if nanos > 0]
    return Finding(
        agent=savings[0].step.agent,
        kind=savings[0].kind.value,
        subject=savings[0].subject,
        variant=savings[0].variant,
        run_count=len(nanos_by_run),
        call_count=len(savings),
        tokens=sum(saving.tokens for saving in savings),
        saving_nanos=nanos_by_run.total(),
        fee_nanos=sum(saving.fee_nanos for saving in savings),
        inferred_nanos=sum(saving.nanos for saving in savings if saving.is_inferred),
        marginal_nanos=sum(marginal_nanos for _, marginal_nanos in group),
        examples_json=orjson.dumps(examples).decode(),
        top_example_nanos=top_runs[0][1],
    )


def _build_token_usages(runs: list[AnalyzedRun]) -> list[TokenUsage]:
    """Return rows whose costs sum to that of `runs`."""
    calls_by_key: defaultdict[tuple[str, str, int], list[ModelCall]] = defaultdict(list)
    other_nanos: Counter[str] = Counter()
    for step in chain.from_iterable(run.steps for run in runs):
        if (call := step.call) and _has_only_text_tokens(call.usage):
            calls_by_key[step.agent, call.model, bisect_left(SIZE_CLASS_LIMITS, call.input_tokens)].append(call)
        elif step.cost_nanos:
            other_nanos[step.agent] += step.cost_nanos
    rows = [TokenUsage(agent=agent, size_class=0, cost_nanos=nanos) for agent, nanos in other_nanos.items()]
    for (agent, model, size_class), calls in calls_by_key.items():
        usages = [call.usage for call in calls]
        row = TokenUsage(
            agent=agent,
            model=model,
            size_class=size_class,
            call_count=len(calls),
            max_input_tokens=max(call.input_tokens for call in calls),
            cost_nanos=sum(call.step.cost_nanos for call in calls),
            **{column: sum([usage.get(column, 0) for usage in usages]) for column in TOKEN_COLUMNS},
        )
        rows.append(row)
    return rows


def _has_only_text_tokens(usage: Usage) -> bool:
    return usage.keys() <= _TEXT_USAGE_KEYS or not any(usage[key] for key in usage.keys() - _TEXT_USAGE_KEYS)
