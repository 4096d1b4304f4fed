"""The whole prompt equals the messages that were sent, when steps store what the SDK's estimator selects."""

from itertools import count

import pytest

from runtab.core.providers.input_estimator import InputEstimator
from runtab.core.providers.messages import Message
from runtab.core.providers.request import ModelRequest
from tests.support.steps import make_agent_step, make_model_step


@pytest.fixture
def record_call(api):
    """A function that sends a model step, and returns a function that fetches its prompt."""
    estimator = InputEstimator()
    offsets_us = count(1)

    def record(parent, messages, reply):
        estimate = estimator.estimate_input(
            ModelRequest(model="gpt-4o", messages=[Message(*pair) for pair in messages])
        )
        estimator.record_prompt(estimate, 100)
        step = make_model_step(
            parent,
            start_us=parent["start_us"] + next(offsets_us),
            input=[message.to_dict() for message in estimate.new_messages],
            output=[{"role": "assistant", "content": reply}],
            attributes={"earlier_messages": estimate.earlier_message_count},
        )
        api.send(parent, step)
        return lambda: api.get(f"/runs/{step['trace_id']}/steps/{step['id']}/prompt")

    return record


def to_prompt(messages, missing_count=0):
    return {"messages": [{"role": role, "content": text} for role, text in messages], "missing_messages": missing_count}


def test_interleaved_histories_with_changing_system_prompts_are_reassembled(record_call):
    root = make_agent_step()
    turns_by_thread = {"a": [], "b": []}
    expected_prompts = {}
    for index, system_prompts in enumerate((["old"], ["old"], ["new", "extra"], ["new", "extra"], [], [])):
        for thread, turns in turns_by_thread.items():
            turns.append(("user", f"question {thread}{index}"))
            messages = [*(("system", text) for text in system_prompts), *turns]
            expected_prompts[record_call(root, messages, f"answer {thread}{index}")] = to_prompt(messages)
            turns.append(("assistant", f"answer {thread}{index}"))
    assert [fetch_prompt() for fetch_prompt in expected_prompts] == list(expected_prompts.values())


def test_prompt_spans_runs_of_conversation_until_they_are_erased(api, record_call):
    first_root = make_agent_step(conversation="chat", seconds=20)
    messages = [("system", "Be brief"), ("user", "Hello")]
    record_call(first_root, messages, "Hi")
    messages += [("assistant", "Hi"), ("user", "Bye")]
    fetch_prompt = record_call(make_agent_step(conversation="chat"), messages, "Goodbye")
    fetch_unrelated_prompt = record_call(make_agent_step(), messages, "Goodbye")
    assert fetch_prompt() == to_prompt(messages)
    assert fetch_unrelated_prompt() == to_prompt(messages[2:], missing_count=2)
    api.delete(f"/content?run={first_root['trace_id']}")
    assert fetch_prompt() == to_prompt(messages[2:], missing_count=2)
