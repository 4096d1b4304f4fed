import time_machine
from django.contrib.auth.models import User
from django.utils import timezone

from tests.support.accounts import create_member, make_signed_in_client
from tests.support.api import Api
from tests.support.install import build_url_parameters, get_all_rows, populate_project
from tests.support.pages import get_page_url
from tests.support.steps import make_model_step
from tracker.accounts.models import Project
from tracker.accounts.projects import get_or_create_project
from tracker.alerts.jobs import evaluate_changes, resolve_alerts
from tracker.ledger.verify import find_mismatches
from tracker.operations import project_deletion
from tracker.operations.transfer.format import get_exported_models
from tracker.runs.models import Step


def test_every_table_is_purged_unless_it_belongs_to_the_install():
    other_models = set(get_exported_models().values()) - set(project_deletion._get_lookups())
    assert not [model for model in other_models if hasattr(model, "project_id") or hasattr(model, "run_id")]


def test_deletion_ends_access_at_once_and_purges_only_that_project(project, receiver, monkeypatch):
    api = populate_project(project, receiver.url)
    build_url_parameters(api)
    api.send(make_model_step())
    staging = Project.objects.get(name="staging")
    staging_rows = [list(rows.order_by("pk").values()) for rows in project_deletion._list_project_rows(staging.id)]
    assert "exact name" in api.request("delete", "/project?name=staging").text

    api.delete("/project?name=default")
    assert api.request("get", "/usage").status_code == 401
    assert [user.username for user in User.objects.all()] == ["owner"]
    assert list(Project.objects.all()) == [staging]

    monkeypatch.setattr(project_deletion, "READ_BATCH_SIZE", 40)
    assert project_deletion.purge_deleted_projects()
    assert Step.objects.filter(project=project).exists()
    evaluate_changes()
    resolve_alerts()
    assert not list(find_mismatches())
    while project_deletion.purge_deleted_projects():
        pass
    assert Project.all_objects.filter(id=project.id).exists()
    with time_machine.travel(timezone.now() + project_deletion.GRACE_PERIOD * 2):
        project_deletion.purge_deleted_projects()
    assert list(Project.all_objects.all()) == [staging]
    assert not [table for table, rows in get_all_rows().items() for row in rows if row.get("project_id") == project.id]
    assert staging_rows == [
        list(rows.order_by("pk").values()) for rows in project_deletion._list_project_rows(staging.id)
    ]


def test_page_deletes_any_project_but_the_last_and_frees_its_name(project):
    client = make_signed_in_client(create_member(project, "root", "admin", owner=True))
    url = get_page_url("settings_delete", project)
    assert "only project" in client.post(url, {"name": "default"}).text

    get_or_create_project("staging")
    assert "The project default is deleted" in client.post(url, {"name": " default "}, follow=True).text
    assert client.get(get_page_url("overview", project)).status_code == 404
    assert Api(get_or_create_project("default")).get("/project")["id"] != project.id
