"""Applies the top recommendation to a real agent, and compares the prediction with the fake provider's bill."""

from contextlib import closing
from decimal import Decimal

import anthropic
import pytest

import runtab
from runtab.testing import PromptCache, Provider, Reply, ToolCall
from tests.runtab.conftest import detach_tracker
from tests.support.sdk import FakeTracker
from tracker.savings.jobs import analyze_outdated_days

CACHE_CONTROL = {"type": "ephemeral"}
SYSTEM_PROMPT = "Follow the refund policy. " * 300
LOOKUP_TOOL = {"name": "lookup", "description": "Look up a page.", "input_schema": {"type": "object"}}
UNUSED_TOOL = {"name": "reset_password", "description": "Reset it. " * 600, "input_schema": {"type": "object"}}


class Agent:
    """A tool-calling agent, with one option for each recommendation."""

    def __init__(self, provider, uses_cache=False, ends_loops=False, tools=(LOOKUP_TOOL,)):
        self.client = anthropic.Anthropic(base_url=provider.url, api_key="stand-in")
        self.ends_loops = ends_loops
        cache_option = {"cache_control": CACHE_CONTROL} if uses_cache else {}
        system = [{"type": "text", "text": SYSTEM_PROMPT, **cache_option}]
        self.options = {"model": "claude-sonnet-4-5", "max_tokens": 200, "system": system, "tools": list(tools)}
        self.options |= cache_option

    def answer(self, question):
        messages = [{"role": "user", "content": question}]
        previous_result = None
        while (reply := self.client.messages.create(messages=messages, **self.options)).stop_reason == "tool_use":
            call = reply.content[-1]
            result = f"Page {call.input['page']} for {question}. " * 60
            if self.ends_loops and result == previous_result:
                return
            previous_result = result
            messages.append({"role": "assistant", "content": reply.content})
            messages.append(
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": result}]}
            )


def read_five_pages(request):
    page = len(request.tool_results)
    return Reply("Done.") if page == 5 else Reply(tool_calls=[ToolCall("lookup", {"page": page})])


def get_stuck_on_page_three(request):
    count = len(request.tool_results)
    return Reply("I give up.") if count == 16 else Reply(tool_calls=[ToolCall("lookup", {"page": min(count, 3)})])


@pytest.fixture
def run_agent(api, tmp_path, monkeypatch):
    """A function that runs an agent on a new provider, and returns the provider's bill and the agent's savings."""
    monkeypatch.setenv("RUNTAB_SPOOL_DIR", str(tmp_path / "spool"))

    def run(name, script, capture_content=True, **options):
        with (
            closing(FakeTracker(tmp_path / "spool")) as tracker,
            Provider(script, prompt_cache=PromptCache()) as provider,
        ):
            tracker.init(capture_content=capture_content)
            agent = Agent(provider, **options)
            for index in range(2):
                with runtab.run(name):
                    agent.answer(f"{name} order {index}")
            agent.client.close()
            steps = tracker.get_steps()
            detach_tracker()
        api.send(*steps)
        analyze_outdated_days()
        return provider.bill_usd, api.get("/savings", agent=name)

    yield run
    detach_tracker()


@pytest.mark.parametrize(
    ("kind", "script", "options", "change"),
    [
        ("uncached_prefixes", read_five_pages, {}, {"uses_cache": True}),
        ("loops", get_stuck_on_page_three, {"uses_cache": True}, {"ends_loops": True}),
        (
            "unused_tools",
            read_five_pages,
            {"uses_cache": True, "tools": [LOOKUP_TOOL, UNUSED_TOOL]},
            {"tools": [LOOKUP_TOOL]},
        ),
    ],
)
def test_top_recommendation_predicts_the_measured_saving(run_agent, kind, script, options, change):
    bill_usd, report = run_agent("before", script, **options)
    top = report["recommendations"][0]
    assert (top["kind"], top["inferred_usd"]) == (kind, "0")
    assert Decimal(report["analyzed_usd"]) == bill_usd

    improved_bill_usd, improved_report = run_agent("after_", script, **options | change)
    assert Decimal(top["saving_usd"]) == pytest.approx(bill_usd - improved_bill_usd, rel=Decimal("0.1"))
    assert improved_report["recommendations"] == []


def test_total_predicts_the_saving_of_all_overlapping_changes(run_agent):
    bill_usd, report = run_agent("before", get_stuck_on_page_three, tools=[LOOKUP_TOOL, UNUSED_TOOL])
    assert {saving["kind"] for saving in report["recommendations"]} == {"loops", "uncached_prefixes", "unused_tools"}
    assert sum(Decimal(saving["saving_usd"]) for saving in report["recommendations"]) > bill_usd

    improved_bill_usd, _ = run_agent("after_", get_stuck_on_page_three, uses_cache=True, ends_loops=True)
    assert Decimal(report["saving_usd"]) == pytest.approx(bill_usd - improved_bill_usd, rel=Decimal("0.1"))


def test_caching_without_content_is_inferred_and_does_not_exceed_the_measured_saving(run_agent):
    bill_usd, report = run_agent("before", read_five_pages, capture_content=False)
    [saving] = report["recommendations"]
    assert (saving["kind"], saving["inferred_usd"]) == ("uncached_prefixes", saving["saving_usd"])

    improved_bill_usd, improved_report = run_agent("after_", read_five_pages, capture_content=False, uses_cache=True)
    assert 0.8 < Decimal(saving["saving_usd"]) / (bill_usd - improved_bill_usd) <= 1
    assert improved_report["recommendations"] == []
