"""The API for channels and their delivery logs."""

from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated, Any

from django.http import Http404
from django.shortcuts import get_object_or_404
from ninja import Body, Router, Schema, Status
from ninja.errors import HttpError
from ninja.errors import ValidationError as RequestValidationError
from pydantic import Field, RootModel, ValidationError, create_model

from tracker.accounts.api_keys import ApiRequest, admin_key, read_key
from tracker.alerts import channel_services
from tracker.alerts.channels import BACKENDS
from tracker.alerts.models import Channel
from tracker.alerts.schemas import ChannelOut, MessageOut, NewChannelOut, PageSize, Routing
from tracker.db.pagination import Cursor, get_page

router = Router(tags=["alerts"], auth=admin_key)

# A tagged union with one schema per backend: its own fields and those of Routing. mypy cannot evaluate it.
if TYPE_CHECKING:
    AnyChannel = Any
    ChannelPatch = Routing
else:
    _schemas = [
        create_model(f"{kind.title()}Channel", __base__=(backend, Routing)) for kind, backend in BACKENDS.items()
    ]
    AnyChannel = Annotated[reduce(or_, _schemas), Field(discriminator="kind")]
    # The channel's own backend validates these.
    _backend_fields = {
        name: (str | list[str], None)
        for backend in BACKENDS.values()
        for name in backend.model_fields
        if name != "kind"
    }
    ChannelPatch = create_model("ChannelPatch", __base__=Routing, **_backend_fields)


class ChannelIn(RootModel[AnyChannel]):
    pass


class ChannelList(Schema):
    results: list[ChannelOut]


class MessagePage(Schema):
    results: list[MessageOut]
    next: int | None


class TestResult(Schema):
    ok: bool
    error: str


@router.get("/channels", response=ChannelList, auth=read_key)
def list_channels(request: ApiRequest) -> dict[str, Any]:
    """List channels. A channel's URL and secrets are never returned."""
    return {"results": list(Channel.objects.filter(project_id=request.auth.project.id).order_by("id"))}


@router.post("/channels", response={201: NewChannelOut})
def create_channel(request: ApiRequest, body: Body[ChannelIn]) -> Status[NewChannelOut]:
    """Create a channel. It receives every later alert of the project that matches `agents` and `min_severity`."""
    fields = body.root.model_dump(mode="json")
    routing = {name: fields.pop(name) for name in Routing.model_fields}
    backend = BACKENDS[fields["kind"]](**fields)
    try:
        channel = channel_services.create_channel(request.auth.project.id, request.auth.name, backend, **routing)
    except channel_services.ChannelLimitError as error:
        raise HttpError(409, str(error)) from error
    return Status(201, NewChannelOut(**dict(ChannelOut.model_validate(channel)), secret=fields.get("secret")))


@router.get("/channels/{int:channel_id}", response=ChannelOut, auth=read_key)
def get_channel(request: ApiRequest, channel_id: int) -> Channel:
    return get_object_or_404(Channel, project_id=request.auth.project.id, id=channel_id)


@router.patch("/channels/{int:channel_id}", response=ChannelOut)
def update_channel(request: ApiRequest, channel_id: int, body: ChannelPatch) -> Channel:
    """Update a channel, and retry its pending messages. Omitted fields keep their values.

    To change the host or port of a mail server that has a `password`, send that too.
    """
    changes = body.model_dump(exclude_unset=True)
    routing = {name: changes.pop(name) for name in Routing.model_fields if name in changes}
    try:
        return channel_services.update_channel(get_channel(request, channel_id), request.auth.name, routing, changes)
    except Channel.DoesNotExist as error:
        raise Http404 from error
    except ValidationError as error:
        details = error.errors(include_url=False, include_context=False, include_input=False)
        raise RequestValidationError([{**detail, "loc": ("body", *detail["loc"])} for detail in details]) from None


@router.delete("/channels/{int:channel_id}", response={204: None})
def delete_channel(request: ApiRequest, channel_id: int) -> Status[None]:
    """Delete a channel, with its unsent messages and its delivery log."""
    channel_services.delete_channel(get_channel(request, channel_id), request.auth.name)
    return Status(204, None)


@router.post("/channels/{int:channel_id}/test", response=TestResult)
def test_channel(request: ApiRequest, channel_id: int) -> dict[str, Any]:
    """Send a sample alert, and wait for the receiver's response."""
    error = channel_services.send_test_message(get_channel(request, channel_id))
    return {"ok": not error, "error": error}


@router.get("/channels/{int:channel_id}/messages", response=MessagePage, auth=read_key)
def list_messages(
    request: ApiRequest, channel_id: int, cursor: Cursor | None = None, limit: PageSize = 100
) -> dict[str, Any]:
    """List the channel's delivery log, newest first."""
    messages, next_cursor = get_page(get_channel(request, channel_id).messages.all(), cursor, limit)
    return {"results": [MessageOut.from_message(message) for message in messages], "next": next_cursor}


@router.post("/channels/{int:channel_id}/messages/{slug:message_id}/retry", response=MessageOut)
def retry_message(request: ApiRequest, channel_id: int, message_id: str) -> MessageOut:
    message = get_object_or_404(get_channel(request, channel_id).messages.all(), public_id=message_id)
    channel_services.retry_message(message)
    return MessageOut.from_message(message)
