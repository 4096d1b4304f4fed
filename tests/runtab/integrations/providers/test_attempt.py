"""The estimate that sizes an attempt's hold, and the messages that its step records."""

import pytest

import runtab
from runtab.client import get_client
from runtab.core.money import MAX_COUNT
from runtab.core.providers.messages import IMAGE_BYTES, MIN_FILE_BYTES
from runtab.testing import Reply
from tests.support.providers import (
    HELLO,
    call_chat,
    call_messages,
    call_responses,
    create_anthropic_client,
    create_mocked_client,
    create_openai_client,
)

SYSTEM = {"role": "system", "content": "Be brief."}
TOOL = {"type": "function", "function": {"name": "search", "description": "Finds things. " * 50}}


@pytest.fixture
def client(provider):
    return create_openai_client(provider.url)


def build_user_message(content):
    return {"role": "user", "content": content}


def build_turn(number):
    return [{"role": "assistant", "content": f"Answer {number}"}, build_user_message(f"Question {number}")]


def test_only_new_messages_are_recorded(fake_tracker, client):
    history = [SYSTEM, *HELLO]
    for number in range(3):
        call_chat(client, messages=history)
        history = history + build_turn(number)
    steps = fake_tracker.get_steps()
    assert [step["input"] for step in steps] == [[SYSTEM, *HELLO], build_turn(0), build_turn(1)]
    assert [step.get("attributes") for step in steps] == [None, {"earlier_messages": 2}, {"earlier_messages": 4}]


def test_repeated_question_is_recorded_again(fake_tracker, client):
    call_chat(client)
    call_chat(client)
    assert [step["input"] for step in fake_tracker.get_steps()] == [HELLO, HELLO]


def test_changed_system_prompt_is_recorded_without_the_history(fake_tracker, client):
    call_chat(client, messages=[SYSTEM, *HELLO])
    new_system = {"role": "system", "content": "It is noon."}
    call_chat(client, messages=[new_system, *HELLO, *build_turn(0)])
    assert fake_tracker.get_steps()[1]["input"] == [new_system, *build_turn(0)]


def test_edited_history_is_recorded_in_full(fake_tracker, client):
    call_chat(client)
    edited_history = [build_user_message("Goodbye"), *build_turn(0)]
    call_chat(client, messages=edited_history)
    assert fake_tracker.get_steps()[1]["input"] == edited_history


def test_moved_cache_marker_does_not_make_the_history_new(fake_tracker, provider):
    def build_marked_message(text):
        return build_user_message([{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}])

    client = create_anthropic_client(provider.url)
    call_messages(client, messages=[build_marked_message("Hello")])
    call_messages(client, messages=[*HELLO, build_turn(0)[0], build_marked_message("Question 0")])
    assert fake_tracker.get_steps()[1]["input"] == build_turn(0)


def test_content_is_omitted_when_capture_is_off(unattached_fake_tracker, client):
    unattached_fake_tracker.init(capture_content=False)
    list(call_chat(client, True))
    assert not {"input", "output"} & unattached_fake_tracker.get_step().keys()


def test_new_text_is_held_by_its_bytes_and_a_cached_prefix_by_its_count(fake_tracker, provider, client, estimates):
    provider.script = lambda request: Reply("Hi", input_tokens=2500)
    long_prompt = [build_user_message("語" * 3000)]
    call_chat(client, messages=long_prompt)
    call_chat(client, messages=long_prompt + build_turn(0))
    call_chat(client, messages=long_prompt + build_turn(0) + build_turn(1), tools=[TOOL])
    call_chat(client, messages=long_prompt + build_turn(0), model="gpt-5")
    first, second, with_tools, other_model = (estimate.input_tokens for estimate in estimates)
    assert 9000 <= first < 9100
    assert 3000 <= estimates[0].likely_input_tokens < 3100
    assert 2500 + len("Answer 0Question 0") <= second < 2600
    assert with_tools > 9700
    assert other_model > 9000


def test_attachment_gets_an_allowance_and_a_placeholder(fake_tracker, client, estimates):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 1_000_000}}
    call_chat(
        client,
        messages=[
            build_user_message([{"type": "text", "text": "Look"}, image, {"type": "file", "file": {"file_id": "f"}}])
        ],
    )
    assert IMAGE_BYTES + MIN_FILE_BYTES < estimates[0].input_tokens < IMAGE_BYTES + MIN_FILE_BYTES + 100
    assert fake_tracker.get_step()["input"] == [build_user_message("Look\n[image]\n[file]")]


def test_token_count_of_one_file_is_not_reused_for_another(fake_tracker, client, estimates):
    for file_id in "ab":
        call_chat(client, messages=[build_user_message([{"type": "file", "file": {"file_id": file_id}}])])
    assert estimates[0].input_tokens == estimates[1].input_tokens


@pytest.mark.parametrize(("options", "cap"), [({}, None), ({"max_completion_tokens": 300, "n": 4}, 1200)])
def test_output_cap_is_held_for_every_choice(fake_tracker, client, estimates, options, cap):
    call_chat(client, **options)
    assert estimates[0].max_output_tokens == cap


@pytest.mark.parametrize(
    ("marker", "keys"),
    [
        (None, set()),
        ({"type": "ephemeral"}, {"cache_write_tokens"}),
        ({"type": "ephemeral", "ttl": "1h"}, {"cache_write_tokens", "cache_write_1h_tokens"}),
    ],
)
def test_cache_writes_are_held_only_when_requested(fake_tracker, provider, estimates, marker, keys):
    text = 'About "cache_control":{"ttl":"1h"}'
    call_messages(
        create_anthropic_client(provider.url), system=[{"type": "text", "text": text, "cache_control": marker}]
    )
    assert (estimates[0].extra_usage or {}) == dict.fromkeys(keys, MAX_COUNT)


def test_previous_response_is_held_by_its_count_or_else_as_hidden_input(fake_tracker, provider, client, estimates):
    provider.script = lambda request: Reply("Hi", input_tokens=70_000, output_tokens=500)
    first = call_responses(client)
    call_responses(client, previous_response_id=first.id)
    call_responses(client, previous_response_id="resp_from_another_process")
    assert 70_500 < estimates[1].input_tokens < 70_600
    assert [estimate.has_hidden_input for estimate in estimates] == [False, False, True]


@pytest.mark.parametrize("conversation", ["conv_1", {"id": "conv_1"}])
def test_stored_conversation_is_hidden_input_since_others_can_extend_it(fake_tracker, estimates, conversation):

    reply = {"id": "resp_1", "conversation": {"id": "conv_1"}, "usage": {"input_tokens": 70_000, "output_tokens": 500}}
    client = create_mocked_client(create_openai_client, json=reply)
    for _ in range(2):
        call_responses(client, conversation=conversation)
    assert [estimate.has_hidden_input for estimate in estimates] == [True, True]
    assert 70_500 < estimates[1].input_tokens < 70_600


def test_tool_definition_tokens_are_recorded(fake_tracker, provider, client):
    call_chat(client)
    call_chat(client, tools=[TOOL])
    without_tools, with_tools = (step["call"] for step in fake_tracker.get_steps())
    added_tokens = with_tools["usage"]["input_tokens"] - without_tools["usage"]["input_tokens"]
    assert "definition_tokens" not in without_tools
    assert with_tools["definition_tokens"] == pytest.approx(added_tokens, rel=0.1)


@pytest.mark.parametrize(
    "invalid_messages", [["just text " * 100], [{"role": ["x"], "content": "just text " * 100}], "x" * 999]
)
def test_request_of_unknown_shape_is_held_by_its_size_and_recorded(fake_tracker, estimates, invalid_messages):
    body = {"usage": {"prompt_tokens": 9, "completion_tokens": 1}}
    call_chat(
        create_mocked_client(create_openai_client, json=body),
        extra_body={"messages": invalid_messages},
    )
    assert estimates[0].input_tokens > 1000
    assert fake_tracker.get_step()["call"]["usage"] == {"input_tokens": 9, "output_tokens": 1}


def test_internal_error_in_the_estimate_rejects_only_a_call_that_a_limit_covers(
    fake_tracker, provider, monkeypatch, internal_errors
):
    monkeypatch.setattr("runtab.integrations.attempt.build_estimate", lambda *_: 1 / 0)
    client = create_openai_client(provider.url)
    get_client().budgets.policy_poller.get_fresh_policy()  # until the policy is known, a limit may cover any call
    call_chat(client)
    with pytest.raises(runtab.BudgetExceeded, match="ZeroDivisionError"), runtab.run("bot", budget_usd=1):
        call_chat(client)
    assert len(provider.calls) == 1
    assert "ZeroDivisionError" in internal_errors.pop()
    assert [step["status"] for step in fake_tracker.get_steps() if step["kind"] == "model"] == ["ok"]


def test_request_with_an_integer_tool_call_id_is_admitted_and_recorded(fake_tracker, provider, client):
    messages = [{"role": "tool", "tool_call_id": 7, "content": "Sunny"}]
    provider.script = lambda _: Reply("Hi", output_tokens=5)
    with runtab.run("bot", budget_usd=1):
        call_chat(client, messages=messages, max_tokens=10)
    assert fake_tracker.get_step("model")["call"]["usage"]["output_tokens"] == 5
