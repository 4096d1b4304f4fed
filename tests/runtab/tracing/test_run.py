import asyncio
import sys
import uuid
from decimal import Decimal

import pytest
from opentelemetry.sdk.trace import TracerProvider

import runtab

TRACE_ID = "ab" * 16
SPAN_ID = "cd" * 8


def test_run_sends_its_labels_and_limit(fake_tracker):
    user = uuid.UUID(int=7)
    with runtab.run("bot", user=user, conversation=12, tags=["eval", 3], budget_usd=0.5) as run:
        assert run.remaining.usd == Decimal("0.5")
    step = fake_tracker.get_step()
    assert step["trace_id"] == run.id
    assert step["agent"] == "bot"
    assert step["user"] == str(user)
    assert step["status"] == "ok"
    assert step["conversation"] == "12"
    assert step["tags"] == ["eval", "3"]
    assert step["limit_usd"] == "0.5"


def test_process_and_run_tags_follow_a_run_into_its_sub_agents(unattached_fake_tracker, monkeypatch):
    monkeypatch.setenv("RUNTAB_TAGS", "team=core, env=dev,url=http://a/?b=c")
    unattached_fake_tracker.init(tags={"env": "prod"})
    with runtab.run("outer", tags={"customer": 7, "plan": None}), runtab.run("inner", tags=["team:search"]):
        runtab.tool(lambda: None, name="inside")()
    runtab.tool(lambda: None, name="outside")()
    tags_by_name = {step["name"]: set(step["tags"]) for step in unattached_fake_tracker.get_steps()}
    assert tags_by_name["outside"] == {"team:core", "env:prod", "url:http://a/?b=c"}
    assert tags_by_name["outer"] == {*tags_by_name["outside"], "customer:7"}
    assert tags_by_name["inside"] == tags_by_name["inner"] == tags_by_name["outer"] ^ {"team:core", "team:search"}


@pytest.mark.parametrize(("tags", "sent"), [("eval", ["eval"]), ({"env": "prod"}, ["env:prod"]), ([" ", None], None)])
def test_tags_accept_a_string_a_mapping_or_blanks(fake_tracker, tags, sent):
    with runtab.run("bot", tags=tags):
        pass
    assert fake_tracker.get_step().get("tags") == sent


def test_agent_records_its_arguments_and_result(fake_tracker):
    class Desk:
        @runtab.agent
        def answer(self, question, *, tone):
            return [question, runtab.current_run().id]

    result = Desk().answer("why?", tone="dry")
    step = fake_tracker.get_step()
    assert step["name"] == "answer"
    assert step["input"] == {"question": "why?", "tone": "dry"}
    assert step["output"] == result == ["why?", step["trace_id"]]
    assert runtab.current_run() is None


async def test_sub_agents_in_tasks_share_the_run(fake_tracker):
    @runtab.agent("helper")
    async def helper():
        await asyncio.sleep(0)

    async with runtab.run("lead", user="acme") as run:
        await asyncio.gather(helper(), helper())
    *helpers, lead = fake_tracker.get_steps()
    summaries = [(step["trace_id"], step["parent_id"], step["agent"], step["user"]) for step in helpers]
    assert summaries == [(run.id, lead["id"], "helper", "acme")] * 2


async def test_agent_returning_a_coroutine_ends_with_the_coroutine(fake_tracker):
    async def work():
        return runtab.current_run().id

    assert await runtab.agent("bot")(lambda: work())() == fake_tracker.get_step()["output"]


def make_wrapped_budget_exceeded():
    error = RuntimeError("the framework failed")
    error.__cause__ = runtab.BudgetExceeded("over")
    return error


@pytest.mark.parametrize(
    ("error", "status", "error_type"),
    [
        (KeyError("x"), "error", "KeyError"),
        (asyncio.CancelledError(), "cancelled", "CancelledError"),
        (SystemExit(0), "ok", None),
        (SystemExit(2), "error", "SystemExit"),
        (make_wrapped_budget_exceeded(), "stopped", "BudgetExceeded"),
    ],
)
def test_run_records_its_status_and_propagates_the_exception(fake_tracker, error, status, error_type):
    with pytest.raises(type(error)) as raised, runtab.run("bot"):
        raise error
    assert raised.value is error
    assert fake_tracker.get_step()["status"] == status
    assert fake_tracker.get_step().get("error_type") == error_type


def test_run_continues_in_another_process(fake_tracker):
    with runtab.run("lead") as run:
        script = "import os, runtab; runtab.init()\nwith runtab.run('worker', traceparent=os.environ['PARENT']): pass"
        assert fake_tracker.run_script(script, PARENT=run.traceparent).stderr == ""
    remote_step, lead = fake_tracker.get_steps()
    assert remote_step["name"] == "worker"
    assert remote_step["trace_id"] == run.id
    assert remote_step["parent_id"] == lead["id"]
    assert lead["has_handoff"]
    assert remote_step["is_continuation"]


def test_traceparent_overrides_the_enclosing_run(fake_tracker):
    with runtab.run("worker", user="ops") as outer:
        with runtab.run("job", traceparent=f" 00-{TRACE_ID.upper()}-{SPAN_ID}-01\n".encode()):
            pass
        assert runtab.current_run().id == outer.id
    job, _ = fake_tracker.get_steps()
    assert job["trace_id"] == TRACE_ID
    assert job["parent_id"] == SPAN_ID
    assert job["user"] is None


@pytest.mark.parametrize("header", [None, "", "junk", f"00-{'0' * 32}-{SPAN_ID}-01", f"00-{TRACE_ID}-{SPAN_ID}0-01"])
def test_invalid_traceparent_starts_a_new_trace(fake_tracker, header):
    with runtab.run("bot", traceparent=header) as run:
        assert run.id not in (TRACE_ID, "0" * 32)
    assert fake_tracker.get_step()["parent_id"] is None


def test_run_joins_the_active_opentelemetry_trace(fake_tracker):
    with TracerProvider().get_tracer("host").start_as_current_span("request") as span, runtab.run("bot"):
        context = span.get_span_context()
    assert fake_tracker.get_step()["trace_id"] == f"{context.trace_id:032x}"
    assert fake_tracker.get_step()["parent_id"] == f"{context.span_id:016x}"


async def test_flush_option_sends_the_run_before_returning(fake_tracker):
    @runtab.agent("async", flush=True)
    async def handler():
        pass

    await handler()
    assert [step["name"] for step in fake_tracker.get_ended_steps()] == ["async"]
    with pytest.raises(KeyError), runtab.run("block", flush=True):
        raise KeyError
    assert [step["name"] for step in fake_tracker.get_ended_steps()] == ["async", "block"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (3, {}, "name must be a string, not int"),
        (" ", {}, "name must not be empty"),
        ("bot", {"budget_usd": -1}, "budget_usd must be a number of dollars"),
        ("bot", {"budget_usd": float("nan")}, "budget_usd must be a number of dollars"),
        ("bot", {"budget_usd": "lots"}, "not 'lots'"),
        ("bot", {"budget_tokens": 1.5}, "budget_tokens must be a whole number"),
        ("bot", {"max_steps": True}, "max_steps must be a whole number"),
        ("bot", {"tags": 5}, "tags must be a list"),
        ("bot", {"traceparent": {}}, "traceparent must be a string"),
        ("bot", {"budget": 1}, "no option 'budget'. It has .*budget_usd"),
    ],
)
def test_invalid_run_argument_is_named_in_the_error(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        runtab.run(name, **options)
    with pytest.raises((TypeError, ValueError), match=message):
        runtab.agent(name, **options)(sys.exit)


def test_run_rejects_use_before_begin_and_a_second_begin():
    run = runtab.run("bot")
    with pytest.raises(RuntimeError, match="has not begun"):
        _ = run.id
    with run, pytest.raises(RuntimeError, match="already begun"), run:
        pass
