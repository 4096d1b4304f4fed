from datetime import datetime
from zoneinfo import ZoneInfo

import orjson
import pytest

from runtab.core import budget_errors
from runtab.core.budget import BudgetBalance

RESETS_AT = datetime(2026, 6, 18, tzinfo=ZoneInfo("Asia/Tokyo"))


@pytest.mark.parametrize(
    "error",
    [
        budget_errors.make_limit_error("$1.00 per day", BudgetBalance("usd", 10**9, 0, 0), 1, "denied", RESETS_AT),
        budget_errors.make_limit_error("5 tokens per run", BudgetBalance("tokens", 5, 0, 0), 6),
        budget_errors.make_unpriced_error("$1.00 per day", "made-up"),
        budget_errors.make_stop_error("suspended", "bot"),
    ],
    ids=["usd", "tokens", "unpriced", "suspended"],
)
def test_error_survives_a_round_trip_through_a_hold_response(error):
    response = orjson.loads(orjson.dumps(budget_errors.to_hold_response("refused", error)))
    restored = budget_errors.from_hold_response(response)
    assert str(restored) == str(error)
    assert vars(restored) == vars(error)


def test_hold_response_omits_attributes_outside_the_protocol():
    error = budget_errors.make_stop_error("stopped")
    error.internal_detail = "not for clients"
    assert budget_errors.to_hold_response("refused", error) == {
        "status": "refused",
        "reason": "stopped",
        "message": "This run was stopped from the tracker.",
    }
