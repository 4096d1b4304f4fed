"""The context of a continued run, while the tracker has yet to return it."""

from typing import TYPE_CHECKING

from runtab.local_limits import LocalLimits

if TYPE_CHECKING:
    from runtab.core.protocol import RunContext


class PendingContext:
    """Shared by the scopes of one continued run. `budgets.run_context` fetches it, and imports it into each."""

    def __init__(self, span_id: str, is_required: bool, is_unpublished: bool) -> None:
        self.span_id = span_id  # of the step from which the run continues
        self.is_required = is_required  # that step may be under limits in code, so paid calls must wait for them
        self.is_unpublished = is_unpublished  # its process is still trying to publish them
        self.document: RunContext | None = None  # None until it is fetched
        self.limits: LocalLimits | None = None  # those of `document`
