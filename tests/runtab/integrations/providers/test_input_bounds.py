"""What is held for input that a request's messages do not show."""

import pytest

import runtab
from runtab.testing import Reply
from tests.runtab.conftest import forget_prompt_counts
from tests.support.providers import (
    call_chat,
    call_generate_content,
    call_messages,
    call_responses,
    create_anthropic_client,
    create_gemini_client,
    create_mocked_client,
    create_openai_client,
)

pytestmark = pytest.mark.usefixtures("without_tracker")
FILE_PART = {"type": "file", "file": {"file_id": "file-1"}}
FILE_MESSAGES = [{"role": "user", "content": [FILE_PART]}]


@pytest.mark.parametrize("call_with_file", ["chat", "responses", "anthropic", "gemini"])
def test_file_by_id_is_counted_only_when_the_context_window_does_not_fit(provider, client, call_with_file):
    provider.stored_tokens["file-1"] = 20_000
    document = {"type": "document", "source": {"type": "file", "file_id": "file-1"}}
    input_file = {"type": "input_file", "file_id": "file-1"}
    file_data = {"file_data": {"file_uri": "file-1", "mime_type": "application/pdf"}}
    anthropic_client = create_anthropic_client(provider.url)
    gemini_client = create_gemini_client(provider.url)
    call = {
        "chat": lambda: call_chat(client, messages=FILE_MESSAGES),
        "responses": lambda: call_responses(client, input=[{"role": "user", "content": [input_file]}]),
        "anthropic": lambda: call_messages(anthropic_client, messages=[{"role": "user", "content": [document]}]),
        "gemini": lambda: call_generate_content(gemini_client, contents=[{"parts": [file_data]}]),
    }[call_with_file]
    with runtab.run("bot", budget_tokens=15_000), pytest.raises(runtab.BudgetExceeded):
        call()
    with runtab.run("bot", budget_tokens=25_000):
        call()
    assert (len(provider.count_requests), len(provider.calls)) == (2, 1)
    assert 20_000 <= provider.input_tokens < 20_100

    forget_prompt_counts()
    with runtab.run("bot", budget_tokens=3_000_000):
        call()
    assert len(provider.count_requests) == 2


def test_hidden_input_that_cannot_be_counted_is_refused_with_the_cause():
    client = create_mocked_client(create_openai_client, json={"error": "No such endpoint."})
    with runtab.run("bot", budget_usd="0.1"), pytest.raises(runtab.BudgetExceeded, match="window of 128,000 tokens"):
        call_chat(client, messages=FILE_MESSAGES)


def test_continued_thread_is_held_at_its_last_count_or_else_the_context_window(provider):
    client = create_anthropic_client(provider.url)
    provider.script = lambda _: Reply("Hi", input_tokens=5000)
    first = call_messages(client, extra_body={"thread": {"type": "create"}})

    def continue_thread(message_id, budget_tokens):
        with runtab.run("bot", budget_tokens=budget_tokens):
            call_messages(client, extra_body={"thread": {"type": "continue", "previous_message_id": message_id}})

    continue_thread(first.id, 6000)
    for message_id, budget_tokens in [(first.id, 5000), ("msg_from_another_process", 100_000)]:
        with pytest.raises(runtab.BudgetExceeded):
            continue_thread(message_id, budget_tokens)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_suffix_is_held_as_input_of_each_prompt(client):
    with runtab.run("bot", budget_tokens=1500), pytest.raises(runtab.BudgetExceeded) as raised:
        client.completions.create(model="gpt-3.5-turbo-instruct", prompt=["a", "b"], suffix="x" * 1000, max_tokens=1)
    assert raised.value.needed > 2000
