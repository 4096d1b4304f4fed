"""Alerts, once per model and month, when tokens are used on a model with no price, which makes USD totals too low."""

from collections.abc import Iterator, Sequence

import orjson
from django.db.models import Min, Q

from runtab.core.protocol import Call
from tracker.alerts.models import Alert, Occurrence, Severity
from tracker.alerts.rules.base import Rule, Trigger
from tracker.alerts.rules.context import RuleContext, build_dedup_key
from tracker.common import page_urls
from tracker.common.timestamps import to_datetime
from tracker.prices.price_list_cache import get_price_list
from tracker.runs.models import Step

KIND = "unpriced"


def find_alerts(context: RuleContext) -> Iterator[Alert]:
    run_ids = [run.id for run in context.runs if run.unpriced_calls]
    if not run_ids:
        return
    # A call with no usage is unpriced too, but adding a price would not change that.
    steps = Step.objects.filter(Q(input_tokens__gt=0) | Q(output_tokens__gt=0), run_id__in=run_ids, unpriced_calls=1)
    for model, agent, call_json in steps.values_list("model").annotate(Min("agent"), Min("call_json")):
        yield Alert(
            dedup_key=build_dedup_key(KIND, model),
            dedup_stage=f"{to_datetime(context.now_us):%Y-%m}",  # in UTC, so that a new time zone repeats nothing
            severity=Severity.WARNING,
            agent=agent,
            title=f"{agent} is calling {model or 'an unnamed model'}, which has no price",
            detail="Its tokens are counted, but its cost is missing from totals and USD budgets. "
            "Give it a price or an alias.",
            link=page_urls.build_prices_url(context.project.id),
            facts={"model": model, "provider": orjson.loads(call_json or "{}").get("provider")},
        )


def find_resolved(context: RuleContext, occurrences: Sequence[Occurrence]) -> Iterator[Occurrence]:
    """Yield those whose model has a price."""
    prices = get_price_list(context.project)
    for occurrence in occurrences:
        call: Call = {"model": occurrence.facts["model"], "usage": {"input_tokens": 1, "output_tokens": 1}}
        if provider := occurrence.facts.get("provider"):
            call["provider"] = provider
        if prices.calculate_price(call, context.now_us).source != "unpriced":
            yield occurrence


RULE = Rule(
    kind=KIND,
    label="Model with no price",
    description="A model has no price",
    trigger=Trigger.CHANGE,
    find_alerts=find_alerts,
    find_resolved=find_resolved,
)
