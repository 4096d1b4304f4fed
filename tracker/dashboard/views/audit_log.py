"""The page of the audit log."""

from django.http import HttpResponse
from django.shortcuts import render

from tracker.audit.actions import Category
from tracker.dashboard.decorators import PageRequest, read_only_view
from tracker.dashboard.filter_controls import FilterField, build_filter_chips
from tracker.dashboard.query_params import PERIOD_PRESETS, parse_query_params
from tracker.operations.audit_search import AuditSearchParams, search_audit_log

PAGE_SIZE = 50
CATEGORY_LABELS = {category.value: category.capitalize() for category in Category}
# The filters that only a link sets. The page shows each as a chip that removes it.
CHIP_LABELS = {"actor": "By", "action": "Action", "budget_id": "Budget", "since": "From", "until": "Until"}


@read_only_view
def audit_entry_list(request: PageRequest) -> HttpResponse:
    """Show a page of the entries that match the query string."""
    search = parse_query_params(request, AuditSearchParams)
    entries, next_cursor = search_audit_log(request.project_state, search, PAGE_SIZE)
    chip_fields = [FilterField(name, label, request.GET.get(name, "")) for name, label in CHIP_LABELS.items()]
    context = {
        "search": search,
        "entries": entries,
        "next_cursor": next_cursor,
        "category_labels": CATEGORY_LABELS,
        "period_presets": PERIOD_PRESETS,
        "chips": build_filter_chips(request.GET, chip_fields),
    }
    return render(request, "settings/audit_log.html", context)
