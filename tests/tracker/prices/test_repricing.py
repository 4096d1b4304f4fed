"""Price rules, and the repricing of stored steps that they cause."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from runtab.budgets.policy import Policy
from tests.support.services import wait_until
from tests.support.steps import make_agent_step, make_model_step, make_step_with_cost
from tracker.accounts.project_lock import get_project_state
from tracker.common.timestamps import DAY_US, now_us, to_datetime
from tracker.ledger import reprice
from tracker.ledger.verify import find_mismatches
from tracker.runs.cost_breakdown import build_cost_breakdown
from tracker.runs.models import Run, Step

RATES = {"input_usd_per_million": "2", "output_usd_per_million": "8"}


def finish_repricing():
    """Run the repricing job to completion, and assert that all totals are consistent."""
    while reprice.advance_repricings():
        pass
    assert list(find_mismatches()) == []


def test_backdated_rule_reprices_steps_runs_rollups_and_budgets(api):
    budget = api.post("/budgets", {"agent": "bot", "period": "total", "limit_usd": "1"})
    root = make_agent_step()
    old_step = make_model_step(None, 10**6, 0, "custom-model", agent="bot", start_us=now_us() - 30 * DAY_US)
    api.send(
        root,
        make_model_step(root, 10**6, 0, "custom-model"),
        old_step,
        make_step_with_cost("0.04", model="custom-model"),
    )
    assert (api.get_totals()["unpriced_calls"]) == (2)
    assert (api.get_totals()["cost_usd"]) == ("0.04")

    since = to_datetime(now_us() - 7 * DAY_US).isoformat()
    rule = api.post("/prices", {"model": " Custom-Model ", "since": since, **RATES})
    assert api.get("/prices")["repricing_percent"] == 0
    for _ in range(2):
        finish_repricing()
        assert (api.get_totals()["unpriced_calls"]) == (1)
        assert (api.get_totals()["cost_usd"]) == ("2.04")
        api.post("/prices/reprice")
    assert Run.objects.get(trace_id=root["trace_id"]).cost_nanos == 2 * 10**9
    assert api.get(f"/budgets/{budget['id']}")["spent"] == "2"

    api.delete(f"/prices/{rule['id']}")
    finish_repricing()
    assert api.get("/prices") == {"results": [], "next": None, "repricing_percent": None}
    assert api.get_totals()["cost_usd"] == "0.04"


def test_rule_change_during_repricing_restarts_it(api, monkeypatch):
    monkeypatch.setattr(reprice, "READ_BATCH_SIZE", 10**9)
    api.send(*(make_model_step(None, 10**6, 0, "custom-model") for _ in range(4)))
    api.post("/prices", {"model": "custom-model", **RATES})
    find_mispriced_steps = reprice._find_mispriced_step_ids

    def change_rule_during_batch(*arguments):
        monkeypatch.setattr(reprice, "_find_mispriced_step_ids", find_mispriced_steps)
        api.post("/prices", {"model": "custom-model", "free": True})
        return find_mispriced_steps(*arguments)[:2]

    monkeypatch.setattr(reprice, "_find_mispriced_step_ids", change_rule_during_batch)
    finish_repricing()
    assert (api.get_totals()["unpriced_calls"]) == (0)
    assert (api.get_totals()["cost_usd"]) == ("0")


def test_alias_rule_applies_the_target_models_price(api):
    api.post("/prices", {"model": "team-chat", "alias_of": "gpt-4o"})
    api.send(make_model_step(model="team-chat"))
    assert api.get_totals()["cost_usd"] == "0.0035"


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ({"alias_of": "nothing"}, "has no price"),
        ({}, "exactly one"),
        ({"free": True, **RATES}, "exactly one"),
        ({"input_usd_per_million": 1}, "both an input and an output"),
        ({**RATES, "cache_write_1h_usd_per_million": 1}, "ordinary cache write"),
        ({**RATES, "input_usd_per_million": -1}, "greater than or equal to 0"),
        ({**RATES, "input": 1}, "Extra inputs"),
    ],
)
def test_invalid_rule_gets_422_with_its_cause(api, body, expected_message):
    response = api.request("post", "/prices", {"model": "mine", **body})
    assert (response.status_code) == (422)
    assert expected_message in response.text


def test_cost_breakdown_sums_to_the_step_cost(api, project):
    usage = {
        "input_tokens": 1000,
        "cache_read_tokens": 600,
        "cache_write_tokens": 100,
        "output_tokens": 10,
        "web_searches": 1,
    }
    api.send(make_model_step(model="claude-sonnet-4-5", call={"usage": usage}))
    step = Step.objects.get()
    lines = build_cost_breakdown(get_project_state(project), step)
    assert [{"label": line.label, "count": line.count, "rate": line.rate} for line in lines] == [
        {"label": "Input", "count": 300, "rate": "$3.00 per million"},
        {"label": "Cache reads", "count": 600, "rate": "$0.30 per million"},
        {"label": "Cache writes", "count": 100, "rate": "$3.75 per million"},
        {"label": "Output", "count": 10, "rate": "$15.00 per million"},
        {"label": "Web searches", "count": 1, "rate": "$0.01 each"},
    ]
    assert sum(line.nanos for line in lines) == step.cost_nanos == 11_605_000
    assert step.cache_saved_nanos == 600 * 2700 - 100 * 750


def test_catalog_is_refreshed_from_the_prices_url(new_tracker):
    model = {"id": "brand-new", "match": {"equals": "brand-new"}, "prices": {"input_mtok": 7}}
    catalog_json = json.dumps([{"id": "openai", "name": "OpenAI", "api_pattern": "x", "models": [model]}]).encode()

    class CatalogHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(catalog_json)

    def is_new_model_priced():
        tracker.post("/steps", {"steps": [make_model_step(None, 10**6, 0, "brand-new", {"provider": "openai"})]})
        return tracker.get("/usage")["totals"]["cost_usd"] == "7"

    with ThreadingHTTPServer(("127.0.0.1", 0), CatalogHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with new_tracker(RUNTAB_PRICES_URL=f"http://127.0.0.1:{server.server_port}") as tracker:
            wait_until(is_new_model_priced)
        server.shutdown()


def test_discount_reprices_history_and_is_published_in_the_policy(api):
    api.send(make_model_step(), make_step_with_cost("1"))
    rule = api.post("/prices", {"provider": "OpenAI", "discount_percent": "15.0"})
    assert (rule["provider"], rule["model"], rule["discount_percent"]) == ("openai", "", "15")
    finish_repricing()
    assert api.get_totals()["cost_usd"] == "1.002975"

    policy = api.get("/policy")
    assert policy["prices"] == []
    prices = Policy(policy).prices
    prices.load()
    assert prices.loaded.calculate_price(make_model_step()["call"], now_us()).nanos == 2_975_000


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ({"discount_percent": 15}, "Give the provider, the model, or both"),
        ({"provider": "acme", "discount_percent": 15}, "no provider 'acme'"),
        ({"model": "custom", "discount_percent": 15}, "no price for 'custom'"),
        ({"provider": "anthropic", "model": "gpt-4o", "discount_percent": 15}, "'gpt-4o' at anthropic"),
        ({"provider": "openai", "discount_percent": 101}, "100"),
        ({"model": "gpt-4o", "discount_percent": 15, **RATES}, "exactly one"),
        ({"provider": "openai", "model": "gpt-4o", **RATES}, "Only a discount"),
    ],
)
def test_invalid_discount_is_rejected_with_its_cause(api, body, expected_message):
    response = api.request("post", "/prices", body)
    assert response.status_code == 422
    assert expected_message in response.text


def test_every_price_change_is_audited(api):
    api.post("/prices", {"model": "custom", "since": "2026-06-01", **RATES})
    rule = api.post("/prices", {"model": "custom", "since": "2026-06-01", "free": True})
    api.delete(f"/prices/{rule['id']}")
    api.post("/prices/reprice")
    assert [entry["summary"] for entry in api.get("/audit", category="prices")["results"]] == [
        "repriced all past calls",
        "removed the price of custom from Jun 1 2026: free",
        "set the price of custom from Jun 1 2026: free (was $2 in, $8 out)",
        "set the price of custom from Jun 1 2026: $2 in, $8 out",
    ]


def test_step_names_what_it_lacks_until_a_rule_prices_it(api):
    step = make_model_step(model="grok-3", call={"usage": {"input_tokens": 1000, "web_searches": 2}})
    path = f"/runs/{step['trace_id']}/steps/{step['id']}"
    api.send(step)
    assert (api.get(path)["estimated_calls"], api.get(path)["missing"]) == (1, ["rate:web_searches"])

    api.post("/prices", {"model": "grok-3", "web_search_usd_per_thousand": "5", **RATES})
    finish_repricing()
    detail = api.get(path)
    assert (detail["estimated_calls"], detail["missing"]) == (0, [])
    assert {line["label"]: line["cost_usd"] for line in detail["working"]} == {"Input": "0.002", "Web searches": "0.01"}


@pytest.mark.parametrize("step", [1, -1], ids=["rates first", "discount first"])
def test_discount_and_rates_of_one_model_do_not_replace_each_other(api, step):
    rates = {"model": "gpt-4o", "input_usd_per_million": "1", "output_usd_per_million": "1"}
    for body in [rates, {"model": "gpt-4o", "discount_percent": "10"}][::step]:
        api.post("/prices", body)
    api.post("/prices", {"model": "gpt-4o", "discount_percent": "50"})
    api.send(make_model_step())
    assert api.get_totals()["cost_usd"] == "0.0011"

    [rates_rule] = [rule for rule in api.get("/prices")["results"] if not rule["discount_percent"]]
    api.delete(f"/prices/{rates_rule['id']}")
    finish_repricing()
    assert api.get_totals()["cost_usd"] == "0.00175"
