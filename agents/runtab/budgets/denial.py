"""What a local or remote hold reports when it is not granted, or is granted for less output than it asked for."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

from runtab.errors import BudgetExceeded

type DelayCause = Literal["wait", "paused", "outage"]


class Delay(NamedTuple):
    """The hold should be requested again later."""

    cause: DelayCause
    timeout_error: BudgetExceeded  # raised if the delay lasts too long
    queue_key: Hashable = None  # identifies the limit that a `wait` is for


class OutputLimit(NamedTuple):
    """The hold covers only `tokens` of output, over all choices."""

    tokens: int
    cause: BudgetExceeded  # names the budget
