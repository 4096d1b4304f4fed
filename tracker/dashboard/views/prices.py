"""The settings page for price rules and unpriced models."""

from collections.abc import Iterable
from typing import NamedTuple

from django.contrib import messages
from django.db.models import Count
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.http import require_POST

from tracker.accounts.forms import catch_validation_error
from tracker.accounts.project_lock import ProjectState
from tracker.audit.actions import Category
from tracker.common.timestamps import get_midnight_us
from tracker.dashboard.decorators import PageRequest, admin_view, project_view
from tracker.dashboard.forms.prices import DiscountForm, PriceRuleForm
from tracker.dashboard.polling import render_polled_page
from tracker.operations import price_changes
from tracker.prices import services
from tracker.prices.descriptions import describe_price, describe_scope, describe_start
from tracker.prices.models import PriceRule, Repricing
from tracker.runs.models import IS_FLAGGED_OR_NOT_OK, Run, Step
from tracker.usage.queries import query_usage

MAX_UNPRICED_MODELS = 50
MAX_SAMPLED_RUNS = 1000
MAX_AUDIT_ENTRIES = 20


class UnpricedModel(NamedTuple):
    name: str
    call_count: int
    lacks_usage: bool  # none of its unpriced calls has usage, so no price would apply to them


class RuleRow(NamedTuple):
    id: int
    scope: str
    start: str
    price: str
    is_broken_alias: bool
    dependent_aliases: list[str]  # the models that would have no price without this rule


@project_view
def price_rule_list(request: PageRequest) -> HttpResponse:
    """List the price rules and unpriced models, or save a rule."""
    project = request.project
    is_discount = "discount_percent" in request.POST
    form = PriceRuleForm(None if is_discount else request.POST or None, initial={"model": request.GET.get("model")})
    discount_form = DiscountForm(request.POST if is_discount else None, auto_id="id_discount_%s")
    posted_form = discount_form if is_discount else form
    if posted_form.is_valid():
        values = posted_form.cleaned_data
        since = values.pop("since")
        since_us = max(0, get_midnight_us(since, project.zone)) if since else 0
        rates = {name: values.pop(name, None) for name in services.CATALOG_KEYS_BY_RATE_NAME}
        with catch_validation_error(posted_form):
            rule = services.build_rule(project.id, since_us=since_us, rates=rates, **values)
            price_changes.set_rule(rule, request.user.get_username())
            messages.success(request, "Saved. Past calls are being priced again.")
            return redirect("prices", project.id)
    context = {
        "form": form,
        "discount_form": discount_form,
        "rate_fields": [form[name] for name in services.CATALOG_KEYS_BY_RATE_NAME],
        "rules": _build_rule_rows(project.price_rules.order_by("model", "provider", "since_us"), project.time_zone),
        "unpriced_models": _find_unpriced_models(request.project_state),
        "repricing": Repricing.objects.filter(project=project).first(),
        "audit_entries": project.audit_entries.in_category(Category.PRICES)[:MAX_AUDIT_ENTRIES],
    }
    return render_polled_page(request, "prices/prices.html", context, element_id="pricing-status")


@admin_view
@require_POST
def price_rule_delete(request: PageRequest, rule_id: int) -> HttpResponse:
    price_changes.delete_rule(get_object_or_404(request.project.price_rules, id=rule_id), request.user.get_username())
    return redirect("prices", request.project.id)


@admin_view
@require_POST
def history_reprice(request: PageRequest) -> HttpResponse:
    price_changes.reprice_history(request.project.id, request.user.get_username())
    return redirect("prices", request.project.id)


def _build_rule_rows(queryset: Iterable[PriceRule], time_zone: str) -> list[RuleRow]:
    rules = list(queryset)
    broken_aliases = services.find_broken_aliases(rules)
    return [
        RuleRow(
            id=rule.id,
            scope=describe_scope(rule),
            start=describe_start(rule, time_zone),
            price=describe_price(rule),
            is_broken_alias=rule in broken_aliases,
            dependent_aliases=[alias.model for alias in services.find_dependent_aliases(rule, rules)],
        )
        for rule in rules
    ]


def _find_unpriced_models(project: ProjectState) -> list[UnpricedModel]:
    """Return the models that have unpriced calls, in descending order of their count."""
    usage = query_usage(project, by=["name"], dimensions=["model"])
    counts = sorted(((aggregate.totals.unpriced_calls, model) for (model,), aggregate in usage.items()), reverse=True)
    counts = [(call_count, model) for call_count, model in counts[:MAX_UNPRICED_MODELS] if call_count]
    counts_without_usage = _count_calls_without_usage(project) if counts else {}
    return [
        UnpricedModel(name=model, call_count=call_count, lacks_usage=counts_without_usage.get(model, 0) >= call_count)
        for call_count, model in counts
    ]


def _count_calls_without_usage(project: ProjectState) -> dict[str, int]:
    """Count the unpriced calls that have no usage, by model, in the latest runs that have any unpriced call."""
    runs = Run.objects.filter(IS_FLAGGED_OR_NOT_OK, project_id=project.id, unpriced_calls__gt=0).order_by("-started_us")
    run_ids = list(runs.values_list("id", flat=True)[:MAX_SAMPLED_RUNS])
    steps = Step.objects.filter(run_id__in=run_ids, unpriced_calls=1, preferred_call_json="")
    return dict(steps.exclude(call_json__contains='"usage":').values_list("model").annotate(Count("id")))
