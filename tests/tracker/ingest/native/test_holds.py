import pytest

from tests.support.steps import make_step_with_cost


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"id": "xyz"}, "id"),
        ({"call": {"model": "gpt-4o"}}, "usage"),
        ({"call": {"usage": {"input_tokens": -1}}}, "input_tokens"),
        ({"call": {"cost_usd": float("nan")}}, "cost_usd"),
        ({"approval_id": 10**30, "ttl_s": 3600}, "ttl_s"),
    ],
)
def test_invalid_hold_request_is_rejected_with_its_cause(api, fields, cause):
    response = api.request("post", "/holds", {**make_step_with_cost(1, agent="bot"), **fields})
    assert response.status_code == 422
    assert cause in response.text
