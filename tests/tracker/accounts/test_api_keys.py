import pytest
from django.core.management import CommandError, call_command
from django.test import Client

from tests.support.api import Api
from tracker.accounts.api_keys import authenticate_key
from tracker.accounts.models import ApiKey, Project


def get_usage_status(key):
    return Client().get("/api/v1/usage", headers={"Authorization": f"Bearer {key}"}).status_code


def test_new_key_is_shown_once_and_its_use_is_recorded(api):
    created = api.post("/keys", {"name": "grafana", "scope": "read"})
    assert created["last_used_at"] is None
    assert get_usage_status(created["key"]) == 200

    listed = api.get("/keys")["results"][0]
    assert listed["last_used_at"]
    assert created["key"].startswith(listed["prefix"])
    assert created["key"] not in f"{listed} {ApiKey.objects.values()}"


def test_revoked_key_is_rejected(api):
    created = api.post("/keys", {"scope": "read"})
    assert get_usage_status(created["key"]) == 200

    api.delete(f"/keys/{created['id']}")
    assert get_usage_status(created["key"]) == 401
    assert api.get("/keys")["results"][-1]["revoked_at"]


def test_key_of_another_project_cannot_be_revoked(api):
    other = Api(Project.objects.create(name="other"))
    assert api.request("delete", f"/keys/{other.project.keys.get().id}").status_code == 404
    assert get_usage_status(other.key) == 200


@pytest.mark.parametrize("body", [{"name": "a\0"}, {"name": "\ud800"}, {"name": "x" * 101}, {"scope": "root"}])
def test_invalid_key_fields_are_rejected(api, body):
    assert api.request("post", "/keys", body).status_code == 422


@pytest.mark.parametrize(("name", "reason"), [(" ", "needs a name"), ("x" * 101, "at most 100")])
def test_create_key_command_rejects_invalid_project_name(project, name, reason):
    with pytest.raises(CommandError, match=reason):
        call_command("create_key", project=name)


def test_create_key_command_finds_its_project_after_a_rename(api, project):
    def get_project_id(**options):
        return authenticate_key(call_command("create_key", **options)).project.id

    api.patch("/project", {"name": "Production"})
    assert get_project_id() == get_project_id(project="production") == project.id
    assert get_project_id(project="staging") != project.id
    with pytest.raises(CommandError, match="--project: 'Production', 'staging'"):
        get_project_id()
    assert Project.objects.count() == 2
