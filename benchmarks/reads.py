"""Measures every page and read endpoint with each filter and sort order, and MLflow's run list and cost query."""

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from urllib.parse import urlencode

import httpx2

from benchmarks import traffic
from benchmarks.harness import BenchmarkContext, measure_median_ms, measure_seconds, print_results
from benchmarks.http_client import HttpClient, RuntabClient
from benchmarks.mlflow_server import start_mlflow
from tests.support.services import wait_until

STEP_COUNT = 20_000
LONG_RUN_STEP_COUNT = 10_000
PAGE_SIZE = 50
TARGET_MS = 150
WORKER_TIMEOUT_S = 3600
WORKER_POLL_INTERVAL_S = 15  # longer than the interval of the job that finds missing segments

AGENT = traffic.AGENTS[3]
TOOL = traffic.TOOLS[1]
USER = traffic.USERS[7]
PERIODS = ("today", "7d", "90d")
LIST_PERIODS = ("this_month", "last_month", "90d")
SPEND_QUERIES = [
    "group_by=tag:team&tag=env:prod&period=last_month",
    "group_by=tag:team,model&tag=env:prod&period=90d",
    "group_by=tag:team,tag:env&period=today",
    "group_by=tag:team,day&period=30d",
    "group_by=provider,month&period=90d",
    "group_by=tool,tag:team&period=last_month",
    "group_by=agent&period=last_month",
    "group_by=agent,model&tag=team:team-3&period=last_month",
    "group_by=tag:customer&period=last_month",
    "group_by=tag:customer,model&tag=env:prod&period=last_month",
    "group_by=agent,model&tag=customer:company-7&period=last_month",
    "group_by=user&period=last_month",
    f"group_by=model&user={USER}&period=last_month",
    f"group_by=user,model&agent={AGENT}&period=90d",
    # These have the most groups.
    "group_by=user&period=90d",
    "group_by=user&period=90d&cursor=50000",
    "group_by=user,model&period=90d",
    "group_by=user,day&period=30d",
    "group_by=agent,user&period=90d",
    "group_by=agent,model&period=90d",
    "group_by=tag:customer,model&period=90d",
    "group_by=tool,user&period=last_month",
    "group_by=tool,tag:customer&period=90d",
    "group_by=agent&tool=run_sql&tag=env:prod&period=this_month",
    "group_by=user&period=today",
]
RUN_QUERIES = [
    *(f"sort={sort}" for sort in ("started", "cost", "tokens", "duration")),
    "sort=cost&period=7d",
    f"sort=cost&agent={AGENT}",
    f"sort=tokens&agent={AGENT}&period=30d",
    f"agent={AGENT}",
    f"user={USER}",
    "model=gpt-4o",
    f"tool={TOOL}",
    f"failed_tool={TOOL}",
    "min_cost_usd=0.08",
    "tag=team:team-3&tag=env:prod&period=last_month&sort=cost",
    f"involving={AGENT}&sort=cost&period=7d",
    # These match many runs, which the page sums.
    "tag=env:prod",
    "model=gpt-5-mini&sort=cost&period=90d",
    "model=(none)&sort=cost&period=last_month",
    "tag=customer:company-7&sort=cost&period=90d",
    "q=agent-1",
    # These select runs that are newer than PostgreSQL's planner statistics.
    "sort=cost&period=today",
    f"failed_tool={TOOL}&period=today",
    # These match no run, which is the worst case for a scan.
    "status=error",
    "overrun=true",
    "looping=true",
    "unpriced=true",
    "tag=rare",
    "conversation=rare",
    "q=rare",
    "model=rare",
    "status=error&sort=cost",
    "tag=rare&sort=duration",
    "involving=rare&period=7d",
    "involving=rare",
    "tag=team:(none)",
    "min_cost_usd=100",
    "q=abcdef12",
    f"failed_tool={TOOL}&error_type=rare",
    # A text search reads content: of a few runs for a common text, and until its timeout for an absent one.
    "text=eta",
    "text=no+response+within",
    "text=absent+text",
    "text=Z%C3%BCrich&sort=cost",
    f"text=absent+text&agent={AGENT}&period=7d",
]
STATEMENT_GROUPINGS = ("tag:team", "agent", "user", "tag:customer,model")
# Budgets with many partitions. They exist only while reads are measured, because they slow down ingest.
WIDE_BUDGETS = [
    {"agent": "*", "period": "day"},
    {"user": "*", "period": "month"},
    {"user": "*", "period": "total"},
    {"tag": "customer:*", "period": "week"},
]
ADVICE_QUERIES = ["agent=*&period=day", "user=*&period=month", "period=hour", "tag=customer:*&period=run"]


def run_benchmark(context: BenchmarkContext) -> None:
    with context.start_tracker() as tracker:
        api = RuntabClient(tracker)
        api.ingest_traffic(context.seed, STEP_COUNT, days=7)
        tracker.post("/budgets", {"agent": "*", "period": "day", "limit_usd": "1000"})
        tracker.run_command("analyze-savings")
        time.sleep(3)
        browser = create_browser_session(tracker)
        print_results(measure_reads(tracker, browser))
        print_results(_measure_long_run_page(api, browser, context.seed))
    if context.mlflow_executable:
        with start_mlflow(context.mlflow_executable) as mlflow:
            mlflow.ingest_traffic(context.seed, STEP_COUNT, days=7, protocol=traffic.OTLP)
            print_results({"MLflow run list (ms)": measure_median_ms(partial(mlflow.list_traces, PAGE_SIZE))})
            print_results({"MLflow cost by model (ms)": measure_median_ms(mlflow.query_cost_by_model)})


def measure_reads(tracker: Any, browser: HttpClient) -> dict[str, float]:
    """Return the latency of each endpoint and page: the median, and that of the first request if it is a miss."""
    api = RuntabClient(tracker)
    results = {}
    with ExitStack() as stack:
        run_ids = [run["id"] for run in tracker.get("/runs", limit=2)["results"]]
        budget_ids = [tracker.get("/budgets")["results"][0]["id"]]
        for scope in WIDE_BUDGETS:
            started_s = time.perf_counter()
            budget_ids.append(tracker.post("/budgets", {**scope, "limit_usd": "1000"})["id"])
            elapsed_ms = 1000 * (time.perf_counter() - started_s)
            results[f"creating a budget for {urlencode(scope, safe='*:')} (ms)"] = elapsed_ms
            stack.callback(tracker.api.delete, f"/budgets/{budget_ids[-1]}")
        statement_ids = [
            tracker.post("/statements", {"month": get_last_month(), "group_by": group_by})["id"]
            for group_by in STATEMENT_GROUPINGS
        ]
        for path in iterate_paths(run_ids, budget_ids, statement_ids):
            send_request = partial((browser if path.startswith("/p/") else api).send_request, path)
            label = path.replace(run_ids[0], "ID").replace(run_ids[1], "OTHER_ID")
            first_ms = 1000 * measure_seconds(send_request)
            results[f"{label} (ms)"] = measure_median_ms(send_request, repeat_count=5)
            if results[f"{label} (ms)"] <= TARGET_MS < first_ms:
                results[f"{label}, the first request (ms)"] = first_ms
    return results


def wait_for_workers(api: RuntabClient) -> None:
    """Wait until every delta is merged and every segment is built."""

    def is_idle() -> bool:
        metrics = api.send_request("/metrics")
        return all(f"\nruntab_{name}_pending 0.0\n".encode() in metrics for name in ("rollups", "segments"))

    time.sleep(WORKER_POLL_INTERVAL_S)
    wait_until(is_idle, timeout_s=WORKER_TIMEOUT_S, every_s=WORKER_POLL_INTERVAL_S)


def get_last_month() -> str:
    return f"{datetime.now(UTC).replace(day=1) - timedelta(days=1):%Y-%m}"


def iterate_paths(run_ids: list[str], budget_ids: list[int], statement_ids: list[int]) -> Iterator[str]:
    """Yield the path of every read. `benchmarks.run_pages` has those of long runs and conversations."""
    shared_paths = [
        *(f"budgets/{budget_id}" for budget_id in budget_ids),
        *(f"statements/{statement_id}" for statement_id in statement_ids),
        *(f"statements/draft?month={get_last_month()}&group_by={fields}" for fields in ("tool,user", "day,agent")),
        *("statements", "conversations", "reconciliation", "channels", "keys", "members", "audit"),
    ]
    yield from (f"/api/v1/{path}" for path in (*_build_api_paths(run_ids, budget_ids), *shared_paths))
    yield from (f"/p/1/{path}" for path in (*_build_page_paths(run_ids, budget_ids), *shared_paths))
    yield "/metrics"


def create_browser_session(tracker: Any) -> HttpClient:
    return HttpClient(tracker.port, {"Cookie": create_session_cookie(tracker)})


def create_session_cookie(tracker: Any) -> str:
    """Create the first account through the tracker's single-use welcome link, and return its Cookie header."""
    welcome_url = re.findall(r"http\S+/welcome/\S+", tracker.read_log())[-1]
    with httpx2.Client(timeout=60, trust_env=False) as client:
        csrf_token = re.findall(r'name="csrfmiddlewaretoken" value="(\w+)"', client.get(welcome_url).text)[0]
        passwords = dict.fromkeys(("password1", "password2"), tracker.key)
        client.post(welcome_url, data={"csrfmiddlewaretoken": csrf_token, "username": "admin", **passwords})
        return "; ".join(f"{name}={value}" for name, value in client.cookies.items())


def _build_api_paths(run_ids: list[str], budget_ids: list[int]) -> list[str]:
    run_id, other_run_id = run_ids
    return [
        *(f"usage?group_by={dimension}" for dimension in ("", "agent", "model", "tool", "user", "day")),
        *(f"usage?limit={PAGE_SIZE}&{query}" for query in SPEND_QUERIES),
        *(f"runs?limit={PAGE_SIZE}&{query}" for query in RUN_QUERIES),
        *(f"insights/overview?period={period}" for period in PERIODS),
        *(f"insights/agent?name={AGENT}&period={period}" for period in PERIODS),
        *(f"insights/tools?period={period}" for period in PERIODS),
        *(f"insights/tool?name={TOOL}&period={period}" for period in PERIODS),
        *(f"runs/{run_id}{suffix}" for suffix in ("", "/steps", "/summary", f"/comparison/{other_run_id}")),
        *(f"savings?period={period}" for period in PERIODS),
        f"savings?period=90d&agent={AGENT}",
        "savings/what-if?period=90d&model=gpt-5-mini",
        "budgets",
        *(f"budgets/{budget_id}/{name}" for budget_id in budget_ids for name in ("periods", "burn-down")),
        *(f"budget-advice?{query}" for query in ADVICE_QUERIES),
        *("alerts", "alert-rules", "mutes", "approvals", "controls", "report-schedules"),
        *("prices", "project", "drops"),
    ]


def _build_page_paths(run_ids: list[str], budget_ids: list[int]) -> list[str]:
    run_id = run_ids[0]
    return [
        *(f"?period={period}" for period in PERIODS),
        *(f"agent?name={AGENT}&period={period}" for period in PERIODS),
        *(f"tools?period={period}" for period in PERIODS),
        *(f"spend?{query}" for query in SPEND_QUERIES),
        *(f"{name}?period={period}" for name in ("spend", "agents", "models", "users") for period in LIST_PERIODS),
        "agents?q=29",
        "users?q=2999",
        "users?q=2999&period=90d",
        "runs",
        *(f"savings?period={period}&model=gpt-5-mini" for period in PERIODS),
        "runs?period=last_month",
        *(f"runs?{query}" for query in RUN_QUERIES),
        f"runs/{run_id}",
        f"runs/{run_id}/compare",
        "budgets",
        "budgets/new",
        *(f"budgets/{budget_id}?q=2999" for budget_id in budget_ids),
        *(f"budgets/advice?{query}&unit=usd" for query in ADVICE_QUERIES),
        *(f"tools?name={TOOL}&period={period}" for period in PERIODS),
        *("alerts", "alerts/rules", "alerts/log", "settings", "prices", "connect"),
    ]


def _measure_long_run_page(api: RuntabClient, browser: HttpClient, seed: int) -> dict[str, float]:
    trace_id = "1" * 32
    for batch in traffic.generate_batches(seed + 1, LONG_RUN_STEP_COUNT, days=0.01):
        api.request_json("/api/v1/steps", {"steps": [step | {"trace_id": trace_id} for step in batch]})
    time.sleep(3)
    latency_ms = measure_median_ms(partial(browser.send_request, f"/p/1/runs/{trace_id}"))
    return {f"timeline of {LONG_RUN_STEP_COUNT:,} steps (ms)": latency_ms}
