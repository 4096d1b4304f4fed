from runtab.core.tags import encode_tags
from tracker.accounts.models import ApiKey


def test_key_is_described_with_its_project_and_its_binding(api):
    assert api.get("/key") == {"project_id": api.project.id, "agent": "", "user": "", "tags": []}
    ApiKey.objects.update(bound_agent="ci", bound_user="bob", bound_tags=encode_tags({"team": "ml"}))
    assert api.get("/key") == {"project_id": api.project.id, "agent": "ci", "user": "bob", "tags": ["team:ml"]}
