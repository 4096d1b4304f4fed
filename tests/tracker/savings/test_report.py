import json
from decimal import Decimal

import pytest

from tests.support.otlp import export_spans, make_agent_span, make_chat_span
from tests.support.savings import SONNET, make_conversation_steps, make_runaway_steps
from tests.support.steps import make_agent_step, make_model_step, make_step_with_cost, make_tool_step
from tracker.common.timestamps import DAY_US, SECOND_US, get_period_start, now_us
from tracker.ledger.reprice import advance_repricings
from tracker.savings import jobs, loading, report, scheduling
from tracker.savings.jobs import analyze_outdated_days
from tracker.usage.rollups import merge_pending_deltas


@pytest.fixture
def start_us(project):
    """A time that leaves the rest of a day for a test's runs."""
    return get_period_start("day", now_us() - DAY_US, project.zone) + SECOND_US


def get_savings(api, **params):
    """Return the recommendations by agent and kind, in order."""
    analyze_outdated_days()
    return {(saving["agent"], saving["kind"]): saving for saving in api.get("/savings", **params)["recommendations"]}


def get_amounts(api, **params):
    return {key: saving["saving_usd"] for key, saving in get_savings(api, **params).items()}


def test_runaway_run_shows_its_loop_and_what_caching_would_save(api):
    steps = make_runaway_steps()
    api.send(*steps, make_step_with_cost(1, agent="bot"))
    savings = get_savings(api)
    totals = api.get("/savings")
    assert list(savings) == [("bot", "loops"), ("bot", "uncached_prefixes")]
    loop, caching = savings.values()
    assert round(Decimal(totals["analyzed_usd"])) == 297
    assert round(Decimal(loop["saving_usd"])) == 296
    assert round(Decimal(caching["saving_usd"])) == 264
    assert Decimal(loop["saving_usd"]) <= Decimal(totals["saving_usd"]) <= Decimal(totals["analyzed_usd"]) - 1
    assert loop["examples"] == [
        {"run_id": steps[0]["trace_id"], "step_id": steps[5]["id"], "saving_usd": loop["saving_usd"]}
    ]
    assert loop["items"] == [{"name": "search", "saving_usd": loop["saving_usd"]}]


def test_caching_is_net_of_write_fees_minimum_size_and_lifetime(api, start_us):
    token_counts = [10_000, 11_000, 12_000, 13_000]
    options_by_agent = {
        "fast": {},
        "slow": {"gap_s": 600},
        "expired": {"gap_s": 3700},
        "automatic": {"model": "gpt-4o"},
        "automatic-expired": {"model": "gpt-4o", "gap_s": 600},
        "no-cache-rate": {"model": "gpt-4-turbo"},
    }
    for agent, options in options_by_agent.items():
        api.send(*make_conversation_steps(token_counts, agent=agent, start_us=start_us, **options))
    api.send(*make_conversation_steps(range(3000, 4000, 50), agent="short", model="claude-haiku-4-5"))
    savings = get_savings(api)
    # 33,000 tokens are read, and 13,000 written.
    assert {agent: saving["saving_usd"] for (agent, _), saving in savings.items()} == {
        "fast": "0.07935",
        "slow": "0.0501",
        "automatic": "0.04125",
    }
    assert '"ttl": "1h"' in savings["slow", "uncached_prefixes"]["change"]
    assert savings["fast", "uncached_prefixes"]["calculation"] == (
        "33,000 tokens resent within the cache's lifetime \N{MULTIPLICATION SIGN} $2.70 per million of discount "
        "= $0.0891, less $0.0098 in write fees = $0.0794."
    )


def test_single_calls_share_only_an_identical_system_prompt(api, start_us):
    for index in range(10):
        for agent, suffix in (("stable", ""), ("timestamped", index)):
            system = {"role": "system", "content": f"{'Rule. ' * 4000}{suffix}"}
            fields = {"input": [system, {"role": "user", "content": f"{index} " * 4000}], "agent": agent}
            api.send(make_model_step(None, 8000, model=SONNET, start_us=start_us + index * 9 * SECOND_US, **fields))
    [(key, saving)] = get_savings(api).items()
    assert key == ("stable", "uncached_prefixes")
    assert float(saving["saving_usd"]) == pytest.approx(6000 * (9 * 2.7 - 0.75) / 1e6, rel=0.01)
    assert "system prompt only" in saving["change"]


def test_cache_writes_are_unread_only_if_no_later_call_reads_them(api, start_us):
    for index in range(4):
        write = {"cache_write_tokens": 10_000}
        for agent, usage in (("unread", write), ("read", {"cache_read_tokens": 10_000} if index else write)):
            call = {"usage": {"input_tokens": 10_000, "output_tokens": 10, **usage}}
            step_start_us = start_us + index * 9 * SECOND_US
            api.send(make_model_step(model=SONNET, call=call, agent=agent, start_us=step_start_us))
    assert get_amounts(api) == {("unread", "unread_cache_writes"): "0.03"}


def test_failed_and_abandoned_spend_counts_for_the_agent_that_spent_it(api):
    failed = make_agent_step(status="error")
    abandoned = make_agent_step()
    api.send(failed, make_step_with_cost(2, failed), make_step_with_cost(3, failed, agent="helper"))
    api.send(abandoned, make_step_with_cost(1, abandoned), make_step_with_cost(9, agent="bot"))
    api.send(
        make_step_with_cost(1, agent="rarely-fails", status="error"), make_step_with_cost(99, agent="rarely-fails")
    )
    assert get_amounts(api) == {("helper", "failed_runs"): "3", ("bot", "failed_runs"): "2"}
    assert get_amounts(api, agent="helper") == {("helper", "failed_runs"): "3"}
    assert api.client.get("/api/v1/savings?agent=nobody").status_code == 404


def test_loop_ends_where_the_run_makes_progress_again(api, start_us):
    root = make_agent_step(start_us=start_us)
    steps = []
    for index, name in enumerate(["plan", *["read", "write"] * 5, "test", "commit"]):
        steps.append(make_step_with_cost(1, root, start_us=start_us + 2 * index))
        steps.append(make_tool_step(root, name, input="a", output="b", start_us=start_us + 2 * index + 1))
    api.send(root, *steps)
    [saving] = get_savings(api).values()
    assert saving["items"] == [{"name": "read, write", "saving_usd": "6"}]


def test_oversized_result_counts_in_the_prompts_after_its_first(api):
    api.send(*make_conversation_steps([1000, 25_100, 25_300, 25_500], model="gpt-4-turbo"))
    [(key, saving)] = get_savings(api).items()
    assert key == ("bot", "oversized_results")
    assert saving["items"] == [{"name": "search", "saving_usd": "0.4"}]  # twice 20,000 tokens at $10 per million


def test_otlp_history_shows_resent_prefixes_and_tools_unused_in_the_whole_period(api, start_us):
    tools = [{"type": "function", "name": name, "description": "x" * 4000} for name in ("daily", "weekly", "never")]
    for day_start_us, called_tool in ((start_us - DAY_US, "weekly"), (start_us, "daily")):
        root = make_agent_span(startTimeUnixNano=day_start_us * 1000, endTimeUnixNano=(day_start_us + 99) * 1000)
        history = [{"role": "user", "parts": [{"type": "text", "content": "Describe the attached image."}]}]
        spans = []
        for index in range(10):
            reply = {"role": "assistant", "parts": [{"type": "tool_call", "id": str(index), "name": called_tool}]}
            attributes = {
                "gen_ai.provider.name": "anthropic",
                "gen_ai.request.model": SONNET,
                "gen_ai.usage.input_tokens": 4000 + 20 * index,
                "gen_ai.usage.cache_read.input_tokens": 0,
                "gen_ai.tool.definitions": json.dumps(tools),
                "gen_ai.input.messages": json.dumps(history),
                "gen_ai.output.messages": json.dumps([reply]),
            }
            start_ns = (day_start_us + 5 * index) * 1000
            spans.append(make_chat_span(root, attributes, startTimeUnixNano=start_ns, endTimeUnixNano=start_ns + 1000))
            history += [reply, {"role": "tool", "parts": [{"type": "tool_call_response", "response": "ok"}]}]
        export_spans(api, root, *spans)

    savings = get_savings(api)
    assert list(savings) == [("bot", "uncached_prefixes"), ("bot", "unused_tools")]
    assert savings["bot", "uncached_prefixes"]["inferred_usd"] == "0"
    [item] = savings["bot", "unused_tools"]["items"]
    assert (item["name"], float(item["saving_usd"])) == ("never", pytest.approx(20 * 1000 * 3 / 1e6, rel=0.02))
    items = get_savings(api, period="yesterday")["bot", "unused_tools"]["items"]
    assert {item["name"] for item in items} == {"weekly", "never"}


@pytest.mark.parametrize("max_agent_days", [0, 100], ids=["stored ranking", "ranked in the request"])
def test_job_follows_late_steps_and_prices_and_reports_unanalyzed_spend(api, monkeypatch, max_agent_days):
    monkeypatch.setattr(report, "MAX_AGENT_DAYS_PER_REQUEST", max_agent_days)
    monkeypatch.setattr(jobs, "PAUSE_FACTOR", 0)
    monkeypatch.setattr(jobs, "_paused_until_s", 0)
    monkeypatch.setattr(scheduling, "REPEAT_DELAY_FACTOR", 0)

    def get_report_amounts():
        savings = api.get("/savings")
        return savings["saving_usd"], savings["coverage"]["project_unanalyzed_usd"]

    root = make_agent_step(status="error")
    api.send(root, make_model_step(root, 1_000_000, 0))
    assert get_report_amounts() == ("0", "2.5")
    jobs.analyze_next_days()
    assert get_report_amounts() == ("2.5", "0")
    assert analyze_outdated_days() == 0

    api.send(make_step_with_cost(1, root))
    api.post("/prices", {"model": "gpt-4o", "input_usd_per_million": 5, "output_usd_per_million": 5})
    while advance_repricings():
        pass
    jobs.analyze_next_days()
    assert get_report_amounts() == ("6", "0")

    monkeypatch.setattr(loading, "MAX_STEPS", 1)
    api.send(make_step_with_cost(2, agent="bot", status="error", start_us=root["start_us"]))
    jobs.analyze_next_days()
    assert get_report_amounts() == ("6", "2")


@pytest.mark.parametrize("event", ["merge", "timeout"])
def test_job_waits_for_busy_ingest_until_a_merge_or_a_timeout(api, monkeypatch, event):
    monkeypatch.setattr(jobs, "MAX_BUSY_WAIT_S", float("inf"))
    monkeypatch.setattr(jobs, "BUSY_DELTA_COUNT", 2)
    monkeypatch.setattr(jobs, "PAUSE_FACTOR", 0)
    monkeypatch.setattr(jobs, "_paused_until_s", 0)
    api.send(make_step_with_cost(1, status="error"))  # one delta for the call, and one for its run
    jobs.analyze_next_days()
    assert api.get("/savings")["coverage"]["project_unanalyzed_usd"] == "1"
    if event == "merge":
        merge_pending_deltas()
    else:
        monkeypatch.setattr(jobs, "MAX_BUSY_WAIT_S", 0)
    jobs.analyze_next_days()
    assert api.get("/savings")["coverage"]["project_unanalyzed_usd"] == "0"


def test_failed_analysis_is_logged_and_its_spend_stays_unanalyzed(api, monkeypatch, caplog):
    monkeypatch.setattr(jobs, "analyze_runs", lambda runs: 1 / 0)
    api.send(make_step_with_cost(1, agent="bot", status="error"))
    assert analyze_outdated_days() == 1
    assert "ZeroDivisionError" in caplog.text
    assert api.get("/savings")["coverage"]["project_unanalyzed_usd"] == "1"


def test_changed_time_zone_or_root_agent_does_not_count_a_run_twice(api):
    root = make_agent_step("planner", status="error")
    api.send(make_step_with_cost(1, root, agent="helper"))
    analyze_outdated_days()
    api.send(root)
    for time_zone in ("UTC", "Asia/Kolkata", "America/Lima"):
        api.patch("/project", {"time_zone": time_zone})
        assert get_amounts(api) == {("helper", "failed_runs"): "1"}
        assert api.get("/savings/what-if", model=SONNET)["excluded_usd"] == "1"


def test_what_if_prices_each_call_at_its_own_tier(api):
    cached_usage = {"input_tokens": 100_000, "cache_read_tokens": 50_000, "output_tokens": 1000}
    api.send(
        make_model_step(model="gpt-4.1", call={"usage": cached_usage}),
        make_model_step(None, 300_000, 1000, model="gpt-4.1"),
        make_step_with_cost(7),
    )
    analyze_outdated_days()
    what_if = api.get("/savings/what-if", model=SONNET)
    # $0.15 + $0.015 + $0.015 below the tier's threshold, and $1.80 + $0.0225 above it.
    assert (what_if["cost_usd"], what_if["what_if_usd"], what_if["excluded_usd"]) == ("0.741", "2.0025", "7")
    assert "does not judge quality" in what_if["caveat"]
    assert api.get("/savings/what-if", model="gpt-4o")["models"][0]["exceeds_context_window"]
    for model in ("unheard-of", "text-embedding-3-small", ""):
        assert api.client.get("/api/v1/savings/what-if", {"model": model}).status_code == 422


def test_agents_that_are_analyzed_together_each_have_a_whole_limit(api, monkeypatch):
    monkeypatch.setattr(loading, "MAX_STEPS", 5)
    monkeypatch.setattr(loading, "BATCH_STEPS", 1)
    for agent in ("first", "second"):
        api.send(*make_conversation_steps([2000, 3000], agent=agent))
    analyze_outdated_days()
    assert api.get("/savings")["coverage"]["project_unanalyzed_usd"] == "0"
