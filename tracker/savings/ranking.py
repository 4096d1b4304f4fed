"""Sums a period's findings into recommendations, ranked by amount."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import orjson
from django.db.models import F, Sum, Window
from django.db.models.functions import RowNumber
from pydantic import Field

from runtab.core.money import NANOS_PER_USD
from tracker.savings.analysis import MAX_EXAMPLES
from tracker.savings.descriptions import TITLES, Quantities, describe_calculation, describe_change
from tracker.savings.models import Finding, SavingKind, TokenUsage, ToolUse
from tracker.savings.scope import ReportScope
from tracker.usage.insights.common import InsightSchema, NanosOut

MAX_ITEMS = 8
# A saving is recommended from a share of its agent's spend, or from an amount that matters at any share.
MIN_SHARE = 0.02
MIN_NANOS = NANOS_PER_USD // 100
SIGNIFICANT_NANOS = 50 * NANOS_PER_USD
MIN_CALLS_WITH_UNUSED_TOOLS = 10  # fewer calls do not show that a tool is never needed


class SavingItem(InsightSchema):
    """The part of a saving that is due to one model, tool or run status."""

    name: str
    saving_nanos: NanosOut


class Example(InsightSchema):
    run_id: str
    step_id: str = Field(description="The first step that would have cost less")
    saving_nanos: NanosOut


class Recommendation(InsightSchema):
    kind: SavingKind
    agent: str
    title: str
    saving_nanos: NanosOut = Field(description="If only this change is made")
    inferred_nanos: NanosOut = Field(description="The part of the saving that was inferred without content")
    agent_spend_nanos: NanosOut
    calculation: str
    change: str
    items: list[SavingItem] = Field(description="The largest parts")
    item_count: int
    examples: list[Example]


class Ranking(InsightSchema):
    analyzed_nanos: NanosOut = Field(description="The analyzed spend of the agent, or of the project")
    saving_nanos: NanosOut = Field(description="If every change is made, with overlaps counted once")
    overlap_nanos: NanosOut = Field(description="The sum of all recommendations, less the total saving")
    recommendation_count: int
    recommendations: list[Recommendation]


class _Part(NamedTuple):
    """The sum of the findings with one agent, kind, subject and variant."""

    variant: str
    sums: Quantities
    nanos_by_name: dict[str, int]


class _Candidate(NamedTuple):
    agent: str
    kind: SavingKind
    sums: Quantities
    parts: list[_Part]


def build_ranking(scope: ReportScope, limit: int) -> Ranking:
    """Return the `limit` largest recommendations, and the total of all of them."""
    candidates = [candidate for candidate in _load_candidates(scope) if candidate.sums.saving_nanos >= MIN_NANOS]
    spend_by_agent = _sum_spend({scope.agent} if scope.agent else {candidate.agent for candidate in candidates}, scope)
    candidates = [
        candidate
        for candidate in candidates
        if candidate.sums.saving_nanos >= min(SIGNIFICANT_NANOS, MIN_SHARE * spend_by_agent[candidate.agent])
    ]
    candidates.sort(key=lambda candidate: (-candidate.sums.saving_nanos, candidate.agent, candidate.kind))
    saving_nanos = _sum_without_overlaps(candidates)
    examples = _load_examples(scope, candidates[:limit])
    return Ranking(
        analyzed_nanos=spend_by_agent[scope.agent] if scope.agent else scope.sum_project_analyzed_nanos(),
        saving_nanos=saving_nanos,
        overlap_nanos=sum(candidate.sums.saving_nanos for candidate in candidates) - saving_nanos,
        recommendation_count=len(candidates),
        recommendations=[
            _build_recommendation(candidate, spend_by_agent[candidate.agent], examples[candidate.agent, candidate.kind])
            for candidate in candidates[:limit]
        ],
    )


def _sum_spend(agents: set[str], scope: ReportScope) -> Counter[str]:
    """Return the analyzed spend of each of `agents`."""
    usages = scope.filter_results(TokenUsage.objects.filter(agent__in=agents))
    return Counter(dict(usages.values_list("agent").annotate(Sum("cost_nanos"))))


def _load_candidates(scope: ReportScope) -> list[_Candidate]:
    called_tools = defaultdict(set)
    for agent, names_json in scope.filter_results(ToolUse.objects.all()).values_list("agent", "names_json").distinct():
        called_tools[agent].update(orjson.loads(names_json))

    parts_by_key = defaultdict(list)
    findings = scope.filter_results(Finding.objects.all()).values_list("agent", "kind", "subject", "variant")
    rows = findings.annotate(*(Sum(column) for column in Quantities._fields))
    for agent, kind, subject, variant, *values in rows:
        sums = Quantities._make(values)
        if kind != SavingKind.UNUSED_TOOLS:
            parts_by_key[agent, kind].append(_Part(variant, sums, {subject: sums.saving_nanos}))
        elif part := _exclude_called_tools(sums, orjson.loads(subject), called_tools[agent]):
            parts_by_key[agent, kind].append(part)
    candidates = [
        _Candidate(agent, SavingKind(kind), _sum_quantities(part.sums for part in parts), parts)
        for (agent, kind), parts in parts_by_key.items()
    ]
    return [
        candidate
        for candidate in candidates
        if candidate.kind != SavingKind.UNUSED_TOOLS or candidate.sums.call_count >= MIN_CALLS_WITH_UNUSED_TOOLS
    ]


def _exclude_called_tools(sums: Quantities, tokens_by_name: dict[str, int], called_tools: set[str]) -> _Part | None:
    """Return the share of `sums` that is due to the tools that were not called on any other day either."""
    total_tokens = sum(tokens_by_name.values())
    unused = {name: tokens for name, tokens in tokens_by_name.items() if name not in called_tools}
    if not unused:
        return None
    unused_tokens = sum(unused.values())
    unused_sums = sums._replace(
        tokens=sums.tokens * unused_tokens // total_tokens,
        saving_nanos=sums.saving_nanos * unused_tokens // total_tokens,
        marginal_nanos=sums.marginal_nanos * unused_tokens // total_tokens,
    )
    return _Part("", unused_sums, {name: sums.saving_nanos * tokens // total_tokens for name, tokens in unused.items()})


def _sum_quantities(addends: Iterable[Quantities]) -> Quantities:
    return Quantities._make(map(sum, zip(*addends, strict=True)))


def _sum_without_overlaps(candidates: list[_Candidate]) -> int:
    """Return the saving of all `candidates` together.

    A marginal saving excludes its overlap even with a finding that is too small to recommend. So an agent's sum may
    be less than its largest saving, which then counts instead.
    """
    marginal_nanos: Counter[str] = Counter()
    largest_nanos: Counter[str] = Counter()
    for agent, _, sums, _ in candidates:
        marginal_nanos[agent] += max(0, min(sums.marginal_nanos, sums.saving_nanos))
        largest_nanos[agent] = max(largest_nanos[agent], sums.saving_nanos)
    return (marginal_nanos | largest_nanos).total()


def _load_examples(scope: ReportScope, candidates: list[_Candidate]) -> defaultdict[tuple[str, str], list[Example]]:
    """Return the runs that would save the most, by agent and kind."""
    rank = Window(RowNumber(), partition_by=[F("agent"), F("kind")], order_by="-top_example_nanos")
    findings = scope.filter_results(Finding.objects.filter(agent__in={candidate.agent for candidate in candidates}))
    top_findings = findings.annotate(rank=rank).filter(rank__lte=MAX_EXAMPLES)
    rows = [
        (nanos, run_id, step_id, agent, kind)
        for agent, kind, examples_json in top_findings.values_list("agent", "kind", "examples_json")
        for nanos, run_id, step_id in orjson.loads(examples_json)
    ]
    examples_by_key: defaultdict[tuple[str, str], list[Example]] = defaultdict(list)
    for nanos, run_id, step_id, agent, kind in sorted(rows, reverse=True):
        examples = examples_by_key[agent, kind]
        if len(examples) < MAX_EXAMPLES and all(example.run_id != run_id for example in examples):
            examples.append(Example(run_id=run_id, step_id=step_id, saving_nanos=nanos))
    return examples_by_key


def _build_recommendation(candidate: _Candidate, agent_spend_nanos: int, examples: list[Example]) -> Recommendation:
    nanos_by_name: Counter[str] = Counter()
    nanos_by_variant: Counter[str] = Counter()
    for part in candidate.parts:
        nanos_by_name.update(part.nanos_by_name)
        nanos_by_variant[part.variant] += part.sums.saving_nanos
    [(variant, _)] = nanos_by_variant.most_common(1)
    return Recommendation(
        kind=candidate.kind,
        agent=candidate.agent,
        title=TITLES[candidate.kind],
        saving_nanos=candidate.sums.saving_nanos,
        inferred_nanos=max(0, min(candidate.sums.inferred_nanos, candidate.sums.saving_nanos)),
        agent_spend_nanos=agent_spend_nanos,
        calculation=describe_calculation(candidate.kind, candidate.sums),
        change=describe_change(candidate.kind, variant),
        items=[SavingItem(name=name, saving_nanos=nanos) for name, nanos in nanos_by_name.most_common(MAX_ITEMS)],
        item_count=len(nanos_by_name),
        examples=examples,
    )
