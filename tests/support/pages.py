"""Helpers that open dashboard pages as a signed-in member, with Django's test client or in Chromium."""

import csv
import json
import os
import re
from contextlib import contextmanager
from io import StringIO
from pathlib import Path

from django.contrib.auth.models import User
from django.test import Client
from django.urls import reverse

from tracker.accounts.models import Member

DESKTOP_VIEWPORT = {"width": 1360, "height": 900}
PHONE_VIEWPORT = {"width": 390, "height": 844}


def sign_in_as(project, role="admin"):
    """Return a client that is signed in as a member of `project`, whose username is `role`."""
    user, _ = User.objects.get_or_create(username=role)
    Member.objects.get_or_create(project=project, user=user, defaults={"role": role})
    client = Client()
    client.force_login(user)
    return client


def get_page_url(url_name, project, /, *arguments, **query):
    return reverse(url_name, args=[project.id, *arguments], query=query)


@contextmanager
def open_browser_page(chromium, base_url, client=None, **options):
    """Yield a Playwright page for `base_url`, with the session of `client`, or signed out if there is no `client`.

    On exit, audit the current page, and fail if there was a console error or a request to another origin.
    """
    context = chromium.new_context(base_url=base_url, **{"viewport": DESKTOP_VIEWPORT, **options})
    context.set_default_timeout(60_000)
    if client:
        cookies = [{"name": cookie.key, "value": cookie.value, "url": base_url} for cookie in client.cookies.values()]
        context.add_cookies(cookies)
    errors = []

    def record_external_request(request):
        if not request.url.startswith((f"{base_url}/", "data:")):
            errors.append(f"external request: {request.url}")

    def record_console_error(message):
        if message.type == "error":
            errors.append(f"{message.text} {message.location}")

    context.on("request", record_external_request)  # the browser resolves no remote host; a route would disable caching
    page = context.new_page()
    page.on("console", record_console_error)
    page.on("pageerror", lambda error: errors.append(str(error)))
    try:
        yield page
        audit_page(page)
        assert not errors, errors
    finally:
        context.close()


def wait_for_page(page):
    """Wait until the page has loaded and its charts are drawn."""
    page.wait_for_load_state()
    for chart in page.locator("[data-chart]").all():
        chart.and_(page.locator("[data-drawn]")).wait_for(state="attached")


def audit_page(page):
    """Fail on a serious or critical axe violation, or on a page wider than the viewport."""
    from axe_playwright_python.sync_playwright import Axe

    wait_for_page(page)
    violations = [
        (violation["id"], node["html"], node["failureSummary"])
        for violation in Axe().run(page).response["violations"]
        if violation["impact"] in ("serious", "critical")
        for node in violation["nodes"][:3]
    ]
    assert not violations, (page.url, violations)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), f"{page.url} scrolls horizontally"


def save_screenshot(page, name):
    """If SCREENSHOT_DIR is set, save the page there in the dark theme, at a phone's width and in the light theme."""
    output_directory = os.environ.get("SCREENSHOT_DIR")
    if not output_directory:
        return
    for suffix, color_scheme, viewport in (
        ("dark", "dark", DESKTOP_VIEWPORT),
        ("phone", "light", PHONE_VIEWPORT),
        ("light", "light", DESKTOP_VIEWPORT),
    ):
        page.emulate_media(color_scheme=color_scheme)
        page.set_viewport_size(viewport)
        wait_for_page(page)
        page.wait_for_timeout(400)  # Plotly redraws shortly after a resize, and emits no event
        page.screenshot(path=Path(output_directory) / f"{name}-{suffix}.png", full_page=True)


def get_embedded_json(response, element_id):
    """Return the parsed content of the JSON script element `element_id`."""
    return json.loads(re.search(f'<script[^>]* id="{element_id}"[^>]*>(.*?)</script>', response.text)[1])


def parse_csv_rows(response):
    return list(csv.DictReader(StringIO(b"".join(response.streaming_content).decode("utf-8-sig"))))
