from datetime import timedelta

import pytest
from django.utils import timezone

from tracker.alerts.models import Mute
from tracker.db import pagination

BODY_BUILDERS = {
    "/keys": lambda name: {"name": name},
    "/members": lambda name: {"username": name},
    "/controls": lambda name: {"agent": name, "suspended": True},
    "/prices": lambda name: {"model": name, "free": True},
}


@pytest.mark.parametrize("path", [*BODY_BUILDERS, "/mutes"])
def test_pages_have_every_row_once_in_order(api, monkeypatch, path):
    until = timezone.now() + timedelta(hours=1)
    for name in "cadb":
        if path == "/mutes":
            Mute.objects.create(project=api.project, kind="spike", agent=name, until=until)
        else:
            api.post(path, BODY_BUILDERS[path](name))
    expected = api.get(path)["results"]
    monkeypatch.setattr(pagination, "OFFSET_PAGE_SIZE", 3)

    first_page = api.get(path)
    last_page = api.get(path, cursor=first_page["next"])

    assert first_page["results"] == expected[:3]
    assert last_page["results"] == expected[3:]
    assert last_page["next"] is None
    assert api.get(path, cursor=2**63 - 1)["results"] == []
