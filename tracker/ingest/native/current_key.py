"""The endpoint with which the gateway checks the key of one of its callers."""

from ninja import Router, Schema

from tracker.accounts.api_keys import ApiRequest, ingest_key

router = Router(tags=["native protocol"])


class CurrentKey(Schema):
    project_id: int
    agent: str
    user: str
    tags: list[str]


@router.get("/key", response=CurrentKey, auth=ingest_key)
def get_current_key(request: ApiRequest) -> CurrentKey:
    """Return the project of the request's key, and the agent, end user and tags that the key is bound to."""
    binding = request.auth.binding
    return CurrentKey(
        project_id=request.auth.project.id, agent=binding.agent, user=binding.user, tags=binding.list_tags()
    )
