import pytest

from tests.support.forms import find_form
from tests.support.install import get_all_rows
from tests.support.pages import get_page_url
from tracker.dashboard.forms.editing import CONFLICT_MESSAGE

# The page, the form's button, one admin's change, and another admin's change to a different field.
CASES = [
    ("budget_edit", "Save budget", {"limit": "$7.00", "sub_agents": []}, {"thresholds": "50"}),
    ("alert_rules", "Save rules", {"kinds_on": ["spike"]}, {"spike_factor": "9"}),
    ("settings", "Save project", {"time_zone": "Asia/Tokyo"}, {"name": "renamed"}),
    ("settings", "Save retention", {"retention_days": "90"}, {}),
    ("reconciliation", "Reporting delay", {"delay_hours": "48"}, {"alert_percent": "9"}),
]


@pytest.mark.parametrize(("url_name", "button_label", "first_change", "second_change"), CASES)
def test_stale_form_saves_nothing_and_then_saves_both_changes(
    project, api, admin, url_name, button_label, first_change, second_change
):
    arguments = {"budget_edit": [api.post("/budgets", {"period": "day", "limit_usd": "5"})["id"]]}
    url = get_page_url(url_name, project, *arguments.get(url_name, ()))
    first_form = find_form(admin.get(url), button_label)
    stale_form = find_form(admin.get(url), button_label)
    assert first_form.submit(admin, **first_change).status_code == 302

    rows = get_all_rows()
    conflict_page = stale_form.submit(admin, **second_change)
    assert CONFLICT_MESSAGE in conflict_page.text
    assert get_all_rows() == rows

    assert find_form(conflict_page, button_label).submit(admin).status_code == 302
    saved_values = find_form(admin.get(url), button_label).values
    for name, expected in (first_change | second_change).items():
        assert saved_values.get(name, []) == (expected if isinstance(expected, list) else [expected])


def test_form_of_a_deleted_object_says_so(project, api, admin):
    budget_id = api.post("/budgets", {"period": "day", "limit_usd": "5"})["id"]
    form = find_form(admin.get(get_page_url("budget_edit", project, budget_id)), "Save budget")
    api.delete(f"/budgets/{budget_id}")
    assert "Someone else may have deleted it" in form.submit(admin).text
