from runtab.core import key_fingerprint
from tracker.accounts.api_keys import create_key, get_project_keys, revoke_key
from tracker.accounts.models import Project


def test_fingerprints_cover_revoked_keys_and_no_other_project(db, client):
    project = Project.objects.create(name="ours")
    old_key = create_key(project, "ingest")
    revoke_key(get_project_keys(project.id).get())
    new_key = create_key(project, "ingest")
    create_key(Project.objects.create(name="theirs"), "ingest")
    response = client.get("/api/v1/key-fingerprints", headers={"Authorization": f"Bearer {new_key}"})
    assert response.json()["results"] == [key_fingerprint.compute_from_key(key) for key in (old_key, new_key)]
