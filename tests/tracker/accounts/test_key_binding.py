import pytest
from django.core.management import call_command
from django.test import Client

from tests.support.pages import get_page_url, sign_in_as
from tests.support.steps import make_agent_step, make_step_with_cost
from tracker.accounts.api_keys import authenticate_key
from tracker.accounts.key_binding import KeyBinding
from tracker.usage import tags


def test_sender_cannot_override_bound_user_or_tags(api, monkeypatch):
    monkeypatch.setattr(tags, "MAX_NEW_KEYS_PER_DAY", 0)
    key = api.post("/keys", {"user": "acme", "tags": {"team": "core"}, "agent": "bot"})
    assert (key["agent"], key["user"], key["tags"]) == ("bot", "acme", ["team:core"])
    other_tags = [f"key{index}:1" for index in range(100)]
    root = make_agent_step("other", user="globex", tags=[" team : search", *other_tags])
    steps = [root, make_step_with_cost(1, root, user="globex", tags=["team:search"]), make_step_with_cost(2)]

    sender = Client(headers={"Authorization": f"Bearer {key['key']}"})
    assert sender.post("/api/v1/steps", {"steps": steps}, "application/json").json()["accepted"] == 3

    assert api.get_groups("tag:team,user") == {"core,acme": "3"}
    assert api.get_groups("agent") == {"bot": "3"}
    assert api.get("/runs", tag="team:search")["results"] == []
    assert len(api.get("/runs", tag="team:core", user="acme")["results"]) == 2


def test_key_is_bound_by_the_command_and_by_the_form(project, monkeypatch):
    monkeypatch.setattr("tracker.management.commands.create_key.migrate_database", lambda: None)
    command_key = call_command("create_key", "--user", "acme", "--tag", "team:core", "--tag", "env:prod")
    form_data = {"scope": "ingest", "user": "acme", "tags": "team:core, env:prod"}
    form_key = sign_in_as(project).post(get_page_url("keys", project), form_data).context["new_key"]
    for key in (command_key, form_key):
        assert authenticate_key(key).binding == KeyBinding(user="acme", tags="\nenv:prod\nteam:core\n")


def test_otlp_span_cannot_override_bound_tags_and_overrides_its_resource(api):
    def build_attributes(values):
        return [{"key": key, "value": {"stringValue": value}} for key, value in values.items()]

    attributes = {"gen_ai.operation.name": "execute_tool", "user.id": "globex", "tag.tags": '["team:x", "env:prod"]'}
    attributes["openinference.span.kind"] = "TOOL"
    span = {"traceId": "1" * 32, "spanId": "2" * 16, "name": "search", "attributes": build_attributes(attributes)}
    span |= {"startTimeUnixNano": str(10**18), "endTimeUnixNano": str(10**18 + 10**9)}
    resource = {"attributes": build_attributes({"team": "y", "env": "dev", "region": "eu"})}
    key = api.post("/keys", {"user": "acme", "tags": ["team:core"]})["key"]
    body = {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": [span]}]}]}
    Client(headers={"Authorization": f"Bearer {key}"}).post("/v1/traces", body, "application/json")
    assert api.get_groups("tag:team,user", "tool_calls", tag=["env:prod", "region:eu"]) == {"core,acme": 1}


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        ({"tags": ["core"]}, "must be key:value"),
        ({"tags": ["team:a", "team:b"]}, "one value of each"),
        ({"user": "x" * 201}, "at most 200"),
        ({"user": "acme", "scope": "read"}, "Only an ingest key"),
        ({"tag": "team:core"}, "tag"),
    ],
)
def test_invalid_binding_is_rejected(api, body, expected_text):
    response = api.request("post", "/keys", body)
    assert response.status_code == 422
    assert expected_text in response.content.decode()
