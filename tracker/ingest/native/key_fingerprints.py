"""The endpoint from which an SDK learns which of the spools on its machine belong to its project."""

from ninja import Router, Schema

from runtab.core import key_fingerprint
from tracker.accounts.api_keys import ApiRequest, ingest_key
from tracker.accounts.models import ApiKey

router = Router(tags=["native protocol"])


class KeyFingerprintList(Schema):
    results: list[str]


@router.get("/key-fingerprints", response=KeyFingerprintList, auth=ingest_key)
def list_key_fingerprints(request: ApiRequest) -> KeyFingerprintList:
    """List a fingerprint for each key of the project, including revoked keys. A fingerprint grants no access."""
    digests = ApiKey.objects.filter(project_id=request.auth.project.id).order_by("id").values_list("digest", flat=True)
    return KeyFingerprintList(results=[key_fingerprint.compute_from_digest(digest) for digest in digests])
