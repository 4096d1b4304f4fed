"""Sums the recorded model calls that one provider billed on one day."""

from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cache

from django.db.models import BigIntegerField, JSONField, Q, Sum, Value
from django.db.models.fields.json import KT
from django.db.models.functions import Cast, Coalesce, NullIf

from runtab.core.pricing import catalog
from tracker.accounts.project_lock import ProjectState
from tracker.prices.price_list_cache import get_price_list
from tracker.reconciliation.statement import TokenType, add_service_tier, split_service_tier
from tracker.runs.models import Step

NO_MODEL = ""  # the row for charges that a provider reports without a model, such as web searches


@dataclass
class CallGroup:
    call_count: int = 0
    cost_nanos: int = 0
    tokens: Counter[str] = field(default_factory=Counter)  # by `TokenType`
    tokenless_nanos: int = 0  # the part of `cost_nanos` from calls that report a cost and no tokens


@dataclass
class RecordedUsage:
    """The calls to one model. `inexact` has the unpriced and the estimated ones."""

    exact: CallGroup = field(default_factory=CallGroup)
    inexact: CallGroup = field(default_factory=CallGroup)


class RecordedUsageReader:
    def __init__(self, project: ProjectState, provider: str) -> None:
        self._project = project
        self._provider = provider
        self._find_entry = cache(catalog.find_entry)

    def get_model_id(self, name: str) -> str:
        """Return the catalog's id for a model's dated name or display name, such as `Claude Haiku 4.5`."""
        model, tier = split_service_tier(name)
        slug = "-".join(model.lower().split())
        for candidate in (slug, slug.replace(".", "-")) if slug else ():
            if entry := self._find_entry(self._provider, candidate):
                return add_service_tier(entry.model.id, tier)
        return add_service_tier(slug, tier)

    def sum_usage(self, start_us: int, end_us: int, billed_models: Container[str]) -> dict[str, RecordedUsage]:
        """Return the provider's calls in [`start_us`, `end_us`), by model id.

        A service tier is kept separate only if `billed_models` has it, since not every bill names tiers.
        """
        priced_call_json = Coalesce(NullIf("preferred_call_json", Value("")), NullIf("call_json", Value("")))
        rows = (
            Step.objects.filter(
                project_id=self._project.id, billed_us__gte=start_us, billed_us__lt=end_us, model_calls=1
            )
            .alias(call_fields=Cast(priced_call_json, JSONField()))
            .values(
                "model",
                "unpriced_calls",
                "estimated_calls",
                reported_provider=Coalesce(KT("call_fields__context__platform"), KT("call_fields__provider")),
                request_model=KT("call_fields__request_model"),
                tier=Coalesce(KT("call_fields__context__processing"), KT("call_fields__context__service_tier")),
            )
            .annotate(
                call_count=Sum("model_calls"),
                cost=Sum("cost_nanos"),
                tokenless_cost=Sum("cost_nanos", filter=Q(input_tokens=0, output_tokens=0), default=0),
                input=Sum("input_tokens"),
                cache_read=Sum("cache_read_tokens"),
                cache_write=Sum("cache_write_tokens"),
                output=Sum("output_tokens"),
                web_searches=Sum(Cast(KT("call_fields__usage__web_searches"), BigIntegerField())),
            )
        )
        usage_by_model: defaultdict[str, RecordedUsage] = defaultdict(RecordedUsage)
        prices = get_price_list(self._project)
        for row in rows:
            reported_provider = str(row["reported_provider"] or "")
            entry = prices.find_entry(reported_provider, row["model"], str(row["request_model"] or ""), end_us - 1)
            if (entry.provider.id if entry else reported_provider.lower()) != self._provider:
                continue
            model = entry.model.id if entry else self.get_model_id(row["model"])
            tiered_model = add_service_tier(model, str(row["tier"] or ""))
            usage = usage_by_model[tiered_model if tiered_model in billed_models else model]
            group = usage.inexact if row["unpriced_calls"] or row["estimated_calls"] else usage.exact
            fee_nanos = min(row["cost"], self._price_web_searches(row["model"], row["web_searches"], start_us))
            if fee_nanos:
                usage_by_model[NO_MODEL].exact.cost_nanos += fee_nanos
            group.call_count += row["call_count"]
            group.cost_nanos += row["cost"] - fee_nanos
            group.tokenless_nanos += row["tokenless_cost"]
            group.tokens[TokenType.INPUT] += row["input"] - row["cache_read"] - row["cache_write"]
            group.tokens[TokenType.CACHE_READ] += row["cache_read"]
            group.tokens[TokenType.CACHE_WRITE] += row["cache_write"]
            group.tokens[TokenType.OUTPUT] += row["output"]
        return dict(usage_by_model)

    def _price_web_searches(self, model: str, search_count: int | None, at_us: int) -> int:
        if not search_count:
            return 0
        prices = get_price_list(self._project)
        price = prices.calculate_price(
            {"provider": self._provider, "model": model, "usage": {"web_searches": 1}}, at_us
        )
        return price.nanos * search_count
