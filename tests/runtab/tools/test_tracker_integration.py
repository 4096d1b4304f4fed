import subprocess
import sys

from tests.support.services import wait_until

AGENT_SCRIPT = """
import runtab
from runtab.tools import collect_tools

runtab.init(capture_content=False)

@runtab.tool(cost_usd="0.004")
def poll(job: int):
    return next(results)

tools = collect_tools(poll)
for name, results in (("looping", iter(["pending"] * 6)), ("progressing", iter(range(6)))):
    with runtab.run(name):
        tools.call(f"unknown_{name}")
        for _ in range(6):
            tools.call("poll", {"job": 1})
"""


def test_tracker_reports_costs_failures_and_loops_without_content(tracker):
    subprocess.run([sys.executable, "-c", AGENT_SCRIPT], env=tracker.agent_env, check=True)
    wait_until(lambda: tracker.get("/usage")["totals"]["tool_calls"] == 14)
    groups = tracker.get("/usage", group_by="tool")["groups"]
    metrics = ("tool_calls", "tool_failures", "cost_usd")
    assert {group["key"]: {metric: group[metric] for metric in metrics} for group in groups} == {
        "poll": {"tool_calls": 12, "tool_failures": 0, "cost_usd": "0.048"},
        "(unknown)": {"tool_calls": 2, "tool_failures": 2, "cost_usd": "0"},
    }
    assert {run["agent"]: run["looping"] for run in tracker.get("/runs")["results"]} == {
        "looping": True,
        "progressing": False,
    }
