import pytest

from runtab.core.providers import openai_chat


@pytest.mark.parametrize(
    ("usage", "expected_counts"),
    [
        (
            {"completion_tokens": 200, "total_tokens": 250, "completion_tokens_details": {"reasoning_tokens": 150}},
            {"output_tokens": 200, "output_reasoning_tokens": 150},
        ),
        (
            {"completion_tokens": 100, "total_tokens": 260, "completion_tokens_details": {"reasoning_tokens": 110}},
            {"output_tokens": 210, "output_reasoning_tokens": 110},
        ),
        (
            {"completion_tokens": 100, "total_tokens": 180, "completion_tokens_details": {"reasoning_tokens": 30}},
            {"output_tokens": 130, "output_reasoning_tokens": 30},
        ),
        ({"prompt_cache_hit_tokens": 40}, {"cache_read_tokens": 40}),
        ({"prompt_cache_hit_tokens": 40, "cached_tokens": 40}, {"cache_read_tokens": 40}),
        (
            {"prompt_tokens_details": {"audio_tokens": 9, "cached_tokens": None, "cache_write_tokens": 20}},
            {"input_audio_tokens": 9, "cache_write_tokens": 20},
        ),
        ({"prompt_tokens_details": {"cached_tokens": -5}, "total_tokens": 10**30}, {}),
    ],
)
def test_usage_totals_include_their_child_counts(usage, expected_counts):
    reported = openai_chat.parse_usage({"prompt_tokens": 50, "completion_tokens": 5} | usage)
    assert reported.counts == {"input_tokens": 50, "output_tokens": 5} | expected_counts


@pytest.mark.parametrize(
    ("options", "expected_cap"),
    [({}, None), ({"max_tokens": 300}, 300), ({"max_completion_tokens": 300, "n": 4}, 1200), ({"n": 4}, None)],
)
def test_output_cap_covers_every_choice(options, expected_cap):
    request = openai_chat.parse_request({"model": "gpt-4o", "messages": [], **options})
    assert request.max_output_tokens == expected_cap


def test_stream_with_list_content_records_its_text_and_counts_its_thinking():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Add two and two. "}]}
    parser = openai_chat.ChatParser()
    for content in ([thinking], [{"type": "text", "text": "It is "}], "four."):
        parser.parse_event({"choices": [{"delta": {"content": content}}]})
    assert [message.texts for message in parser.get_output_messages()] == [["It is four."]]
    assert parser.delta_count == 3
