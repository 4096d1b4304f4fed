import pytest
from django.urls import resolve

from tracker.common import page_urls


@pytest.mark.parametrize(
    ("build_url", "arguments", "expected_url", "expected_url_name"),
    [
        (page_urls.build_inbox_url, [], "/p/7/alerts", "alerts"),
        (page_urls.build_prices_url, [], "/p/7/prices", "prices"),
        (page_urls.build_run_url, ["ab12"], "/p/7/runs/ab12", "run"),
        (page_urls.build_run_url, ["ab12", "cd34"], "/p/7/runs/ab12?step=cd34", "run"),
        (page_urls.build_agent_url, ["a&b c"], "/p/7/agent?name=a%26b+c", "agent"),
        (page_urls.build_budget_url, [3], "/p/7/budgets/3", "budget"),
        (page_urls.build_approval_url, [3], "/p/7/approvals/3", "approval"),
    ],
)
def test_page_url_resolves_to_its_route(build_url, arguments, expected_url, expected_url_name):
    url = build_url(7, *arguments)
    assert url == expected_url
    assert resolve(url.partition("?")[0]).url_name == expected_url_name


def test_empty_query_values_are_omitted():
    assert page_urls.build_page_url("runs", 7, {"agent": "", "sort": "cost"}) == "/p/7/runs?sort=cost"
    assert page_urls.build_page_url("runs", 7, {"agent": ""}) == "/p/7/runs"
