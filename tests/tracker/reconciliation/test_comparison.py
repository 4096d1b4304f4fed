from collections import Counter
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cost_api import ADMIN_KEY, CostApi
from tests.support.steps import make_model_step
from tracker.alerts.jobs import evaluate_trends
from tracker.common.timestamps import HOUR_US, get_midnight_us
from tracker.reconciliation.comparison import compare_model
from tracker.reconciliation.importers import anthropic, openai
from tracker.reconciliation.models import ProviderAccount
from tracker.reconciliation.recorded_usage import CallGroup, RecordedUsage
from tracker.reconciliation.services import reconcile_next_account
from tracker.runs.models import Step

TODAY = datetime.now(UTC).date()
DAY = TODAY - timedelta(days=4)
RATES = {
    "gpt-4o-2024-08-06": {"input": "2.5", "cache_read": "1.25", "output": "10"},
    "claude-haiku-4-5-20251001": {"input": "1", "cache_read": "0.1", "output": "5"},
    "private-preview": {"input": "4", "cache_read": "1", "output": "20"},
}


@pytest.fixture
def cost_api(monkeypatch):
    with closing(CostApi(RATES)) as server:
        monkeypatch.setattr(openai, "BASE_URL", server.url)
        monkeypatch.setattr(anthropic, "BASE_URL", server.url)
        yield server


def send_call(api, provider, model, day=DAY, hour=12, **usage):
    usage = {"input_tokens": 100_000, "output_tokens": 10_000, **usage}
    start_us = get_midnight_us(day, UTC) + hour * HOUR_US
    api.send(make_model_step(model=model, call={"provider": provider, "usage": usage}, start_us=start_us))


def import_file(api, provider, text):
    return api.client.post(f"/api/v1/reconciliation-imports?provider={provider}", text, content_type="text/csv")


def run_jobs():
    while reconcile_next_account():
        pass
    evaluate_trends()


def get_gap_alerts(api):
    return [alert for alert in api.get("/alerts")["results"] if alert["kind"] == "billing_gap"]


@pytest.mark.parametrize(
    ("provider", "model", "untracked_usd", "rates_usd"),
    [("openai", "gpt-4o-2024-08-06", "9.67", "1.155"), ("anthropic", "claude-haiku-4-5-20251001", "4.335", "0.08")],
)
def test_planted_untracked_caller_wrong_rate_and_unpriced_model_are_found_exactly(
    api, cost_api, provider, model, untracked_usd, rates_usd
):
    wrong_rates = {"input_usd_per_million": "0.8", "output_usd_per_million": "4", "cache_read_usd_per_million": "0.08"}
    api.post("/prices", {"model": model, **wrong_rates})
    send_call(api, "google", "gemini-2.5-flash", day=DAY - timedelta(days=1))
    send_call(api, "azure", "gpt-4o")
    for _ in range(10):
        send_call(api, provider, model, cache_read_tokens=50_000, input_tokens=80_000, output_tokens=1_000)
        cost_api.bill_call(DAY, model, input=30_000, cache_read=50_000, output=1_000)
    cost_api.bill_call(DAY, model, input=2_000_000, output=467_000)  # the untracked caller
    send_call(api, provider, "private-preview")
    cost_api.bill_call(DAY, "private-preview", input=100_000, output=10_000)
    steps_before = list(Step.objects.order_by("id").values())

    api.post(f"/reconciliation?provider={provider}", {"admin_key": ADMIN_KEY})
    run_jobs()

    totals = api.get(f"/reconciliation/{provider}")["totals"]
    assert totals["untracked_usd"] == untracked_usd
    assert totals["rates_usd"] == rates_usd
    assert totals["inexact_usd"] == "0.6"
    assert totals["unexplained_usd"] == "0"
    assert [alert["facts"]["day"] for alert in get_gap_alerts(api)] == [str(DAY)]
    assert list(Step.objects.order_by("id").values()) == steps_before


def test_costs_are_fetched_once_a_day_and_pending_days_raise_no_alert(api, cost_api):
    send_call(api, "openai", "gpt-4o")
    cost_api.bill_call(DAY, "gpt-4o-2024-08-06", input=100_000, output=10_000)
    cost_api.bill_call(TODAY, "gpt-4o-2024-08-06", input=9_000_000)
    api.post("/reconciliation?provider=openai", {"admin_key": ADMIN_KEY})
    run_jobs()
    page_count = cost_api.request_count
    ProviderAccount.objects.update(next_run_us=0)
    run_jobs()

    assert cost_api.request_count == page_count == 6
    report = api.get("/reconciliation/openai")
    assert {row["day"]: row["final"] for row in report["results"]} == {str(TODAY): False, str(DAY): True}
    assert report["totals"]["difference_usd"] == "0"
    assert get_gap_alerts(api) == []


def test_rejected_key_is_reported_and_never_returned(api, cost_api):
    response = api.request("post", "/reconciliation?provider=openai", {"admin_key": "sk-wrong-key"})
    run_jobs()
    listing = api.client.get("/api/v1/reconciliation")
    assert listing.json()["results"][0]["fetch_error"].startswith("The provider rejected the key (HTTP 401).")
    assert "sk-wrong-key" not in response.text + listing.text


def test_anthropic_cost_file_is_split_once_its_token_file_is_imported(api):
    send_call(api, "anthropic", "claude-haiku-4-5", web_searches=3)
    cost_file = (
        "usage_date_utc,model,token_type,cost_usd\n"
        f"{DAY},Claude Haiku 4.5,input_no_cache,0.30\n{DAY},Claude Haiku 4.5,output,0.05\n{DAY},--,--,0.03\n"
    )
    for _ in range(2):
        assert import_file(api, "anthropic", cost_file).json() == {"since": str(DAY), "until": str(DAY)}
    assert api.get("/reconciliation/anthropic")["totals"]["unexplained_usd"] == "0.2"

    token_file = (
        "usage_date_utc,model_version,usage_input_tokens_no_cache,usage_output_tokens\n"
        f"{DAY} 02:00,claude-haiku-4-5-20251001,300000,10000\n"
    )
    import_file(api, "anthropic", token_file)
    rows = {row["model"]: row for row in api.get("/reconciliation/anthropic")["results"]}
    assert rows["claude-haiku-4-5"]["untracked_usd"] == rows["claude-haiku-4-5"]["difference_usd"] == "0.2"
    assert rows[""]["billed_usd"] == rows[""]["recorded_usd"] == "0.03"


def test_untracked_batch_caller_does_not_distort_the_rate_of_standard_calls(api):
    send_call(api, "openai", "gpt-4o", output_tokens=0)
    import_file(
        api,
        "openai",
        "date,cost,quantity,quantity_unit,line_item\n"
        f'{DAY},0.25,100000,tokens,"gpt-4o, input"\n{DAY},1.25,1000000,tokens,"batch api | gpt-4o, input"',
    )
    rows = api.get("/reconciliation/openai")["results"]
    assert {row["model"]: row["untracked_usd"] for row in rows} == {"gpt-4o": "0", "gpt-4o (batch)": "1.25"}
    assert {row["rates_usd"] for row in rows} == {"0"}


def test_stated_cost_without_usage_matches_and_changed_costs_discard_old_tokens(api):
    start_us = get_midnight_us(DAY, UTC)
    api.send(make_model_step(input_tokens=0, output_tokens=0, call={"cost_usd": "0.25"}, start_us=start_us))
    import_file(api, "openai", f'date,cost,quantity,quantity_unit,line_item\n{DAY},0.25,100000,tokens,"gpt-4o, input"')
    totals = api.get("/reconciliation/openai")["totals"]
    assert totals["untracked_usd"] == totals["rates_usd"] == "0"

    import_file(api, "openai", f'date,cost,line_item\n{DAY},1.25,"gpt-4o, input"')
    assert api.get("/reconciliation/openai")["totals"]["unexplained_usd"] == "1"


def test_days_follow_the_provider_time_zone(api):
    api.post("/reconciliation?provider=openai", {"time_zone": "America/Los_Angeles"})
    send_call(api, "openai", "gpt-4o", day=DAY + timedelta(days=1), hour=3)
    import_file(api, "openai", f"date,cost\n{DAY},0.35\n{DAY + timedelta(days=1)},0")
    [row] = api.get("/reconciliation/openai")["results"]
    assert row["day"] == str(DAY)
    assert row["billed_usd"] == row["recorded_usd"] == "0.35"


def test_invalid_file_or_setting_changes_nothing(api):
    response = import_file(api, "openai", f"date,cost\n{DAY},1\n{DAY},lots")
    assert response.status_code == 422
    assert "Line 3" in response.json()["detail"]
    for provider, settings in [("nobody", {}), ("google", {"admin_key": "k"}), ("openai", {"time_zone": "PT"})]:
        assert api.request("post", f"/reconciliation?provider={provider}", settings).status_code == 422
    assert api.get("/reconciliation")["results"] == []


amounts = st.dictionaries(st.sampled_from(["input", "cache_read", "output", "other"]), st.integers(0, 10**12))
call_groups = st.builds(CallGroup, st.integers(0, 3), st.integers(0, 10**12), amounts.map(Counter))


@given(amounts, amounts, st.builds(RecordedUsage, call_groups, call_groups))
def test_causes_add_up_to_the_difference(costs, tokens, usage):
    comparison = compare_model(costs, tokens, usage)
    assert (
        comparison.untracked + comparison.inexact + comparison.rates + comparison.unexplained == comparison.difference
    )


@pytest.mark.parametrize(
    ("provider", "model", "call"),
    [
        ("google", "claude-haiku-4-5", {"provider": "anthropic", "context": {"platform": "vertex_ai"}}),
        ("anthropic", "team-chat", {}),
        ("anthropic", "team-chat", {"provider": "anthropic"}),
        ("anthropic", "internal-name", {"provider": "anthropic", "request_model": "claude-haiku-4-5"}),
    ],
)
def test_call_is_compared_under_the_provider_and_model_that_priced_it(api, provider, model, call):
    api.post("/prices", {"model": "team-chat", "alias_of": "claude-haiku-4-5"})
    api.send(make_model_step(model=model, call=call, start_us=get_midnight_us(DAY, UTC)))
    import_file(api, provider, f"date,model,cost\n{DAY},claude-haiku-4-5,0.0015")
    [row] = api.get(f"/reconciliation/{provider}")["results"]
    assert row["recorded_usd"] == row["billed_usd"] == "0.0015"
