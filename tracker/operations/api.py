"""The API for the settings of the key's project, and for deleting it, its content or an end user."""

from datetime import datetime

from ninja import Router, Schema, Status
from pydantic import Field, StrictInt

from tracker.accounts.api_keys import ApiRequest, admin_key, read_key
from tracker.accounts.models import Project
from tracker.accounts.projects import rename_project, set_retention
from tracker.common.schemas import Strict
from tracker.common.timestamps import to_datetime
from tracker.db.transactions import write_transaction
from tracker.operations import project_deletion, retention
from tracker.operations.deleted_bytes import is_vacuum_due
from tracker.operations.erasure.services import erase_end_user
from tracker.operations.project_settings import set_time_zone

router = Router(tags=["data"], auth=admin_key)


class ProjectIn(Strict):
    """Only the fields that are sent change. With a `retention_days` of null, content never expires."""

    name: str = ""
    time_zone: str = ""
    retention_days: StrictInt | None = None


class ProjectOut(Schema):
    id: int
    name: str
    time_zone: str
    retention_days: int | None
    content_bytes: int
    oldest_content_at: datetime | None


class ContentDeletionOut(Schema):
    runs: int


class ErasureIn(Strict):
    user: str


class ErasureOut(Schema):
    pseudonym: str | None = Field(description="Null if nothing in the project had this id")
    runs: int
    finished: bool
    vacuum_due: bool = Field(description="Whether `runtab vacuum` must be run to clear unused space in a SQLite file")


@router.get("/project", response=ProjectOut, auth=read_key)
def get_project(request: ApiRequest) -> ProjectOut:
    project = Project.objects.get(id=request.auth.project.id)
    content = retention.get_content_size(project.id)
    return ProjectOut(
        id=project.id,
        name=project.name,
        time_zone=project.time_zone,
        retention_days=project.retention_days,
        content_bytes=content.size_bytes,
        oldest_content_at=None if content.oldest_us is None else to_datetime(content.oldest_us),
    )


@router.patch("/project", response=ProjectOut)
def change_project(request: ApiRequest, body: ProjectIn) -> ProjectOut:
    project_id = request.auth.project.id
    with write_transaction():
        if "name" in body.model_fields_set:
            rename_project(project_id, body.name, request.auth.name)
        if "retention_days" in body.model_fields_set:
            set_retention(project_id, body.retention_days, request.auth.name)
        if "time_zone" in body.model_fields_set:
            set_time_zone(project_id, body.time_zone, request.auth.name)
    return get_project(request)


@router.delete("/project", response={204: None})
def delete_project(request: ApiRequest, name: str) -> Status[None]:
    """Permanently delete the project, with all of its data, keys and members. Its `name` confirms that."""
    project_deletion.delete_project(request.auth.project.id, name, request.auth.actor)
    return Status(204, None)


@router.delete("/content", response=ContentDeletionOut)
def delete_content(request: ApiRequest, user: str = "", run: str = "") -> ContentDeletionOut:
    """Permanently delete the content of one end `user` or one `run`, but not its spend. `runs` counts the matches."""
    run_count = retention.delete_content(request.auth.project.id, request.auth.name, user=user, trace_id=run)
    return ContentDeletionOut(runs=run_count)


@router.post("/erasures", response={200: ErasureOut, 202: ErasureOut})
def create_erasure(request: ApiRequest, body: ErasureIn) -> Status[ErasureOut]:
    """Permanently delete an end user's content, and replace their id with a pseudonym. No total changes.

    A 202 means that workers are finishing it. Send the request again to wait for them.
    """
    result = erase_end_user(request.auth.project.id, body.user, request.auth.name)
    erasure = ErasureOut(
        pseudonym=result.pseudonym, runs=result.run_count, finished=result.is_finished, vacuum_due=is_vacuum_due()
    )
    return Status(200 if result.is_finished else 202, erasure)
