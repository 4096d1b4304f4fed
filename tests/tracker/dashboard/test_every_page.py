import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.support.pages import (
    DESKTOP_VIEWPORT,
    PHONE_VIEWPORT,
    audit_page,
    get_page_url,
    open_browser_page,
    parse_csv_rows,
    sign_in_as,
    wait_for_page,
)
from tracker.accounts.models import Project

UNSAFE_NAME = '=1+1</script><a href="/x">"<img src=x>'
SHARD_COUNT = 2  # keeps each browser test well within its timeout
EXPECTED_CSP = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("shard_index", range(SHARD_COUNT))
def test_every_page_is_accessible_and_escapes_names(shard_index, populate_pages, project, admin, chromium, live_server):
    urls = populate_pages(UNSAFE_NAME)[shard_index::SHARD_COUNT]
    with open_browser_page(chromium, live_server.url, admin) as page:
        for index, url in enumerate(urls):
            page.emulate_media(color_scheme=("light", "dark")[index % 2])
            page.set_viewport_size(DESKTOP_VIEWPORT)
            assert page.goto(url).headers["content-security-policy"] == EXPECTED_CSP
            wait_for_page(page)
            assert UNSAFE_NAME in page.locator("main").text_content(), url
            if page.locator("#spend-plot").count():
                page.locator(".bars .point path:not([d='M0,0Z'])").last.hover(force=True)  # that path is an empty bar
                assert UNSAFE_NAME in page.locator(".hoverlayer .legend").text_content()
            assert not page.locator("main img, a[href='/x'], .chart a").count(), url
            page.set_viewport_size(PHONE_VIEWPORT)
            audit_page(page)
        page.goto(get_page_url("alert_rules", project))


def test_every_csv_export_escapes_formulas(populate_pages, project, admin):
    populate_pages(UNSAFE_NAME)
    for url_name, query, column in (
        ("overview", {"csv": "agents"}, "agent"),
        ("agent", {"csv": "models", "name": UNSAFE_NAME}, "model"),
        ("agent", {"csv": "users", "name": UNSAFE_NAME}, "user"),
        ("spend", {"csv": "spend", "group_by": "user,day", "period": "7d"}, "user"),
        ("runs", {"csv": "runs"}, "tags"),
        ("tools", {"csv": "tools"}, "tool"),
        ("tools", {"csv": "agents", "name": UNSAFE_NAME}, "agent"),
        ("budgets", {"csv": "budgets"}, "agent"),
    ):
        rows = parse_csv_rows(admin.get(get_page_url(url_name, project, **query)))
        assert f"'{UNSAFE_NAME}" in [row[column] for row in rows], url_name
        assert not any(cell.startswith("=") for row in rows for cell in row.values()), url_name


def test_query_counts_do_not_grow_with_rows(populate_pages, api, project, admin):
    page_urls = [
        *populate_pages("first"),
        *(get_page_url(url_name, project) for url_name in ("settings", "members", "keys")),
    ]
    endpoints = ("runs", "budgets", "alerts", "insights/overview", "insights/tools", "insights/agent?name=first")
    requests = [*((admin, url) for url in page_urls), *((api.client, f"/api/v1/{path}") for path in endpoints)]

    def count_queries():
        counts_by_url = {}
        for client, url in requests * 2:  # the second pass, with warm caches, overwrites the first
            with CaptureQueriesContext(connection) as queries:
                assert client.get(url).status_code == 200
            counts_by_url[url] = len(queries)
        return counts_by_url

    populate_pages("second")  # a filter on one value takes fewer queries than a filter on several
    initial_counts = count_queries()
    for name in ("third", "fourth", "fifth"):
        populate_pages(name)
        sign_in_as(project, "viewer")
    assert count_queries() == initial_counts


def test_pages_are_readable_only_by_members(populate_pages, project):
    *urls, channel_form_url = populate_pages("bot")
    viewer = sign_in_as(project, "viewer")
    non_member = sign_in_as(Project.objects.create(name="other"))
    for url in urls:
        assert viewer.get(url).status_code == 200, url
        assert non_member.get(url).status_code == 404, url
    assert viewer.get(channel_form_url).status_code == 403
