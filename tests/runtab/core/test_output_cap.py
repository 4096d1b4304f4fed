from hypothesis import given
from hypothesis import strategies as st

from runtab.core.budget import BudgetBalance, HoldAmount
from runtab.core.output_cap import OutputCost, evaluate_capped_hold

MAX_TOKENS = 16_384
amounts = st.integers(0, 10**9)
balances = st.builds(BudgetBalance, st.just("usd"), amounts, amounts, amounts, st.booleans())


@given(st.lists(balances, min_size=1, max_size=3), st.integers(1, 10**7), st.integers(0, 10**9), st.booleans())
def test_granted_hold_fits_every_balance_and_a_call_never_waits_for_nothing(
    balances, input_nanos, output_nanos, leaves_room
):
    cost = OutputCost(HoldAmount(input_nanos), HoldAmount(input_nanos + output_nanos), MAX_TOKENS)
    cap = {
        "min_tokens": 16,
        "max_tokens": MAX_TOKENS,
        "typical_tokens": 1024,
        "preferred_tokens": 8192,
        "leaves_room": leaves_room,
    }
    decision = evaluate_capped_hold(cost, cap, balances)
    if decision.status == "granted":
        assert 16 <= decision.output_tokens <= MAX_TOKENS
        assert decision.amount.cost_nanos >= input_nanos + output_nanos * decision.output_tokens / MAX_TOKENS
        assert all(decision.amount.cost_nanos <= balance.limit - balance.spent - balance.held for balance in balances)
    idle_decision = evaluate_capped_hold(cost, cap, [balance._replace(held=0) for balance in balances])
    assert idle_decision.status == ("refused" if decision.status == "refused" else "granted")
