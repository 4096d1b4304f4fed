"""A new user's main workflow, from a wheel installed in a separate virtual environment."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect
from standardwebhooks import Webhook

from runtab.core.money import format_usd, to_nanos
from runtab.testing import Provider
from tests.support.accounts import PASSWORD
from tests.support.pages import open_browser_page, wait_for_page
from tests.support.receivers import HttpReceiver
from tests.support.services import wait_until
from tracker.demo.provider_script import build_reply

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


def run_uv(*arguments):
    result = subprocess.run([sys.executable, "-m", "uv", "-q", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_uv("build", "--wheel", "-o", directory, ROOT)
    return next(directory.glob("*.whl"))


def create_virtualenv(directory, *requirements):
    run_uv("venv", "-p", sys.executable, directory)
    run_uv("pip", "install", "-p", directory, "-c", ROOT / "constraints.txt", *requirements)
    return directory / "bin"


@pytest.mark.cluster
def test_agent_run_shows_its_cost_and_triggers_an_overrun_alert(wheel, tmp_path, new_tracker, chromium):
    bin = create_virtualenv(tmp_path / "venv", f"{wheel}[server]")
    [example] = bin.parent.glob("lib/*/site-packages/tracker/agents/examples/research_bot.py")
    with new_tracker(bin=bin) as tracker, Provider(build_reply) as provider, HttpReceiver() as receiver:
        tracker.post("/budgets", {"agent": "research-bot", "period": "run", "limit_usd": "0.05", "thresholds": []})
        channel = tracker.post("/channels", {"kind": "webhook", "url": receiver.url})
        subprocess.run([bin / "python", example], env=tracker.agent_env | provider.env, cwd=tmp_path, check=True)
        bill = format_usd(to_nanos(provider.bill_usd))
        assert bill == "$0.1042"

        [request] = receiver.wait()
        Webhook(channel["secret"]).verify(request.body, request.headers)
        [run] = tracker.get("/runs")["results"]
        expected_fields = {
            "cost_usd": f"{provider.bill_usd.normalize()}",
            "overrun": True,
            "status": "ok",
            "input_tokens": provider.input_tokens,
            "output_tokens": provider.output_tokens,
        }
        assert {name: run[name] for name in expected_fields} == expected_fields

        with open_browser_page(chromium, tracker.url) as page:
            page.goto(re.findall(r"http\S+/welcome/\S+", tracker.read_log())[0])
            page.locator("[name=username]").fill("admin")
            for field in page.locator("[type=password]").all():
                field.fill(PASSWORD)
            page.get_by_role("button", name="Create account").click()
            expect(page.get_by_role("row", name="research-bot").first).to_contain_text("$0.10")  # a column shows cents
            wait_for_page(page)
            series = page.locator("[data-chart]").first.evaluate(
                "chart => chart.data.map(trace => [trace.name, trace.y])"
            )
            spend = {name: sum(filter(None, heights)) for name, heights in series}
            assert spend == {"research-bot": float(provider.bill_usd)}

            page.get_by_role("link", name="Tools", exact=True).click()
            expect(page.get_by_role("row", name="fetch_page")).to_contain_text("50%")

            page.goto(request.alerts[0]["url"])
            expect(page.get_by_role("heading", level=1)).to_contain_text(re.compile("over", re.IGNORECASE))
            expect(page.locator("#live")).to_contain_text(bill)
            expect(page.get_by_role("treeitem")).to_have_count(1 + len(provider.calls) + 3)

        wait_until(lambda: tracker.get(f"/channels/{channel['id']}/messages")["results"][0]["status"] == "sent")
        assert len(tracker.get("/alerts")["results"]) == len(receiver.requests) == 1
        tracker.verify()


def test_base_install_has_no_django_and_coexists_with_openai_agents(wheel, tmp_path):
    bin = create_virtualenv(tmp_path / "venv", wheel, "openai-agents")
    program = """
import importlib.util, runtab
assert not importlib.util.find_spec("django")
assert importlib.util.find_spec("agents").origin.endswith("agents/__init__.py")
with runtab.run("bot", budget_usd=0.001):
    runtab.model_call("gpt-4o", input_tokens=1000, max_output_tokens=100).__enter__()
"""
    result = subprocess.run([bin / "python", "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "BudgetExceeded" in result.stderr.splitlines()[-1]
    result = subprocess.run([bin / "runtab", "serve"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert "runtab[server]" in result.stderr
