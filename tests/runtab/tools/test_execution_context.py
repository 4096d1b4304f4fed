import inspect
import typing

import pytest

import runtab
from runtab import client
from runtab.client import get_client
from runtab.tools import ExecutionContext, collect_tools, tool
from tests.support.services import wait_until


@tool
def get_context(context: ExecutionContext, order: dict, note: str = ""):
    return context


@tool
def get_key(order: dict, context: ExecutionContext | None = None):
    return context.idempotency_key


def dispatch_and_get_keys(*calls):
    reply = [
        {"type": "tool_use", "id": call_id, "name": "get_key", "input": {"order": order}} for call_id, order in calls
    ]
    return [result["content"] for result in collect_tools(get_key).dispatch(reply)[0]["content"]]


def test_context_describes_call_and_is_not_recorded(fake_tracker):
    with runtab.run("bot", user="acme") as run:
        first = get_context({}, "a")
        second = get_context(order={})
    assert first.agent == "bot"
    assert first.user == "acme"
    assert first.run_id == run.id
    assert first.is_tracked is True
    assert first.step_index == 0
    assert second.step_index == 1
    assert first.is_cancelled() is False
    assert [step["input"] for step in fake_tracker.get_steps("tool")] == [{"order": {}, "note": "a"}, {"order": {}}]


def test_step_index_counts_all_tool_calls_of_run():
    with runtab.run("bot") as run:
        tool(lambda: None, name="without_context")()
        with runtab.run("sub-agent"):
            assert get_context({}).step_index == 1
        assert get_context({}).step_index == 2
    with runtab.run("worker", traceparent=run.traceparent):
        assert get_context({}).step_index == 3
    with runtab.run("bot"):
        assert get_context({}).step_index == 0


def test_least_recently_used_step_counter_is_evicted(monkeypatch):
    monkeypatch.setattr(client, "MAX_COUNTED_RUNS", 2)
    monkeypatch.setattr(get_client(), "get_tool_call_counter", client.Client().get_tool_call_counter)

    def get_step_index(run_number):
        with runtab.run("bot", traceparent=f"00-{run_number:032x}-{1:016x}-01"):
            return get_context({}).step_index

    assert [get_step_index(run_number) for run_number in (1, 2, 1, 3, 1, 2)] == [0, 0, 1, 0, 2, 0]


def test_context_is_injected_without_run_or_tracker():
    assert not get_context({}).is_tracked


def test_context_is_hidden_from_schema_and_signature():
    assert list(collect_tools(get_context)["get_context"].parameters["properties"]) == ["order", "note"]
    assert (
        list(inspect.signature(get_context).parameters) == list(typing.get_type_hints(get_context)) == ["order", "note"]
    )
    assert collect_tools(get_context).call("get_context", {"order": {}, "context": "forged"}).failed


def test_model_cannot_set_context_through_var_keyword():
    def save_note(context: ExecutionContext, **fields):
        return type(context).__name__

    assert collect_tools(save_note).call("save_note", {"context": "forged"}).error_type == "InvalidArguments"


def test_explicit_context_overrides_injected_one():
    context = ExecutionContext(run_id="test")
    assert (
        get_context(context, {})
        is get_context({}, context=context)
        is get_context(context=context, order={})
        is context
    )


async def test_context_is_injected_into_async_and_generator_methods():
    class Shop:
        @tool
        async def sell(self, context: ExecutionContext, item: str):
            return context.call_id, item

        @tool
        def list_shelves(self, item: str, *, context: ExecutionContext):
            yield context.call_id, item

    tools = collect_tools(Shop())
    assert await Shop().sell("tea") == ("", "tea")
    assert list(Shop().list_shelves("tea")) == [("", "tea")]
    assert (await tools.call_async("sell", {"item": "tea"}, "call_1")).value == ["call_1", "tea"]
    assert (await tools.call_async("list_shelves", {"item": "tea"}, "call_2")).value == [["call_2", "tea"]]


def test_replayed_call_has_same_idempotency_key_in_another_process(unattached_fake_tracker):
    with runtab.run("bot"):
        [key] = dispatch_and_get_keys(("call_1", {"a": 1, "b": 2}))
    process = unattached_fake_tracker.run_script("""
        from runtab.tools import ExecutionContext, collect_tools

        def get_key(order: dict, context: ExecutionContext):
            return context.idempotency_key

        print(collect_tools(get_key).call("get_key", '{"order": {"b": 2, "a": 1}}', "call_1").text)
    """)
    assert process.stdout.strip() == key, process.stderr


def test_different_calls_have_different_idempotency_keys():
    keys = dispatch_and_get_keys(
        ("call_1", {}), ("call_2", {}), ("call_1", {}), ("", {}), ("", {})
    ) + dispatch_and_get_keys(("call_1", {"a": 1}))
    with runtab.run("bot", user="someone else"):
        keys += dispatch_and_get_keys(("call_1", {}))
    assert len(set(keys)) == 7


def test_equal_calls_without_id_have_distinct_keys_that_a_replay_of_the_run_repeats():
    def get_keys():
        keys = [*dispatch_and_get_keys(("", {})), *dispatch_and_get_keys(("", {}), ("", {})), get_key({}), get_key({})]
        with runtab.run("sub-agent"):
            return [*keys, get_key({})]

    with runtab.run("bot") as run:
        first_keys = get_keys()
    assert len(set(first_keys)) == 6
    with runtab.run("bot", traceparent=run.traceparent):
        assert sorted(get_keys()) == sorted(first_keys)
    with runtab.run("bot"):
        assert not set(get_keys()) & set(first_keys)


def test_retry_of_failed_call_without_id_has_same_key():
    keys = []

    @tool
    def refund(context: ExecutionContext):
        keys.append(context.idempotency_key)
        if len(keys) == 2:
            raise TimeoutError

    with runtab.run("bot"):
        refund()
        with pytest.raises(TimeoutError):
            refund()
        refund()
        refund()
    assert [keys.index(key) for key in keys] == [0, 1, 1, 3]


def test_equal_calls_inside_dispatched_call_have_keys_that_its_replay_repeats():
    def refund_twice():
        return [get_key({}), get_key({})]

    tools = collect_tools(refund_twice)
    with runtab.run("bot"):
        first_keys = tools.call("refund_twice", {}, "call_1").value
        assert tools.call("refund_twice", {}, "call_1").value == first_keys
    assert len(set(first_keys)) == 2


def test_is_cancelled_becomes_true_when_run_is_stopped(fake_tracker):
    with runtab.run("bot") as run:
        context = get_context({})
        fake_tracker.policy |= {"version": "2", "stopped_runs": {run.id: "stopped"}}
        assert wait_until(context.is_cancelled)
