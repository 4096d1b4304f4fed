"""The HTTP endpoints for savings."""

from ninja import Query, Router
from ninja.errors import HttpError
from pydantic import Field

from tracker.accounts.api_keys import ApiRequest, read_key
from tracker.common.schemas import Name
from tracker.runs.api import handle_read_query
from tracker.runs.models import Agent
from tracker.runs.time_range import TimeRangeParams
from tracker.savings.report import DEFAULT_LIMIT, MAX_LIMIT, SavingsReport, build_savings_report
from tracker.savings.scope import ReportScope, build_scope
from tracker.savings.what_if import WhatIf, build_what_if

router = Router(tags=["savings"], auth=read_key, by_alias=True)


class ScopeParams(TimeRangeParams):
    agent: Name = Field(default="", description="Only this agent's own calls")


class SavingsParams(ScopeParams):
    limit: int = Field(default=DEFAULT_LIMIT, ge=1, le=MAX_LIMIT)


class WhatIfParams(ScopeParams):
    model: Name = Field(description="The model to price the tokens on")
    provider: Name = Field(default="", description="Who sells it; by default its vendor")


@router.get("/savings", response=SavingsReport)
def get_savings(request: ApiRequest, params: Query[SavingsParams]) -> SavingsReport:
    """Rank the changes that would have saved the most. The default period is the last seven days."""
    with handle_read_query():
        return build_savings_report(_resolve_scope(request, params), params.limit)


@router.get("/savings/what-if", response=WhatIf)
def get_what_if(request: ApiRequest, params: Query[WhatIfParams]) -> WhatIf:
    """Price the same tokens on another model. This does not judge quality."""
    with handle_read_query():
        return build_what_if(_resolve_scope(request, params), params.model, params.provider)


def _resolve_scope(request: ApiRequest, params: ScopeParams) -> ReportScope:
    project = request.auth.project
    if params.agent and not Agent.objects.filter(project=project.id, name=params.agent).exists():
        raise HttpError(404, f"This project has no agent named {params.agent!r}.")
    return build_scope(project, params.resolve_range(project.zone), params.agent)
