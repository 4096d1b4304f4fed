"""The ledger's in-memory step: the columns of `runs.Step`, without the overhead of a model instance.

The objects that ingest creates for every step are structs, which are built and copied in C. They are in no reference
cycle, so the garbage collector does not track them.
"""

from enum import IntEnum

import orjson
from msgspec import Struct

from runtab.core import protocol
from runtab.core.pricing.price_list import Price
from tracker.ledger.row_mapper import RowMapper
from tracker.runs.models import Step
from tracker.runs.totals import ZERO_TOTALS, Totals

# Plain integers, which the database drivers bind without an adapter.
ORIGIN_NONE = Step.Origin.NONE.value
ORIGIN_INHERITED = Step.Origin.INHERITED.value
ORIGIN_OWN = Step.Origin.OWN.value

type StepKey = tuple[int, str]  # run id and span id


class StateRank(IntEnum):
    """How final a step's status is. A step is replaced only by a version of itself with a higher rank."""

    RUNNING = 0
    ABANDONED = 1
    FINISHED = 2


_UNFINISHED_RANK_BY_STATUS = {"running": StateRank.RUNNING, "abandoned": StateRank.ABANDONED}


class StepRow(Struct, eq=False, gc=False):
    """A step. `runs.Step` documents the stored fields. Instances are compared and hashed by identity."""

    span_id: str
    parent_id: str
    kind: str
    name: str
    status: str
    started_us: int
    ended_us: int
    billed_us: int
    source: str
    error_type: str
    error_message: str
    agent: str
    agent_origin: int
    user: str
    user_origin: int
    id: int = 0  # 0 until it is stored
    project_id: int = 0
    run_id: int = 0
    enclosing_agents: str = ""
    reported_start_us: int = 0
    service: str = ""
    model: str = ""
    provider: str = ""
    tags: str = ""
    own_tags: str = ""
    call_json: str = ""
    content_key: int = 0
    id_key: int = 0
    usage_key: int = 0
    has_descendant_usage: int = 0
    repeats: str = ""
    preferred_call_json: str = ""
    price_source: str = ""
    priced_as: str = ""
    missing_json: str = ""
    totals: Totals = ZERO_TOTALS

    # Not stored.
    parsed_call: protocol.Call | None = None  # caches `call`
    price: Price | None = None  # the price of `call`, if it was computed before the lock was taken

    @property
    def call(self) -> protocol.Call:
        """The call that this step itself reported, or an empty dict."""
        if self.parsed_call is None:
            self.parsed_call = orjson.loads(self.call_json) if self.call_json else {}
        return self.parsed_call

    @property
    def state_rank(self) -> StateRank:
        return _UNFINISHED_RANK_BY_STATUS.get(self.status, StateRank.FINISHED)

    @property
    def is_finished(self) -> bool:
        return self.status not in _UNFINISHED_RANK_BY_STATUS

    @property
    def reports_usage(self) -> bool:
        """Whether it reports the usage or cost of model calls. A tool's stated cost is for the tool itself."""
        if not self.call_json:
            return False
        call = self.call
        return "usage" in call or ("cost_usd" in call and self.kind != "tool")


STEP_MAPPER = RowMapper(StepRow, Step)
