from fractions import Fraction

import pytest
from pydantic_core import from_json

import runtab
from runtab.tracing.step import Step

SECRET = "sk-" + "Q7" * 24


@runtab.tool
def echo(value):
    return value


def get_sent_bytes(fake_tracker):
    fake_tracker.get_steps()
    return b"".join(request.body for request in fake_tracker.requests)


def test_secrets_are_masked_in_content_and_error_messages(fake_tracker):
    with pytest.raises(ValueError, match=SECRET), runtab.run("bot"):
        raise ValueError(f"bad key {echo(SECRET)}")
    tool, run = fake_tracker.get_steps()
    assert tool["input"] == {"value": "[masked]"}
    assert tool["output"] == "[masked]"
    assert run["error_message"] == "bad key [masked]"
    assert b"Q7" not in get_sent_bytes(fake_tracker)


def test_calls_differing_in_a_masked_value_have_different_fingerprints(fake_tracker):
    for key in (SECRET, SECRET + "a", SECRET):
        echo(key)
    first, other, repeated = (step["fingerprint"] for step in fake_tracker.get_steps())
    assert first == repeated != other


def test_capture_content_false_sends_no_host_text(fake_tracker):
    fake_tracker.init(capture_content=False)

    @runtab.agent
    def bot(question):
        runtab.flush()
        raise ValueError(echo(question))

    with pytest.raises(ValueError, match="private"):
        bot("private")
    assert b"private" not in get_sent_bytes(fake_tracker)
    assert fake_tracker.get_step("agent")["error_type"] == "ValueError"


def test_content_is_serialized_at_call_time(fake_tracker):
    echo(items := [1]).append(2)
    assert fake_tracker.get_step()["output"] == [1]
    assert items == [1, 2]


def test_unprintable_exception_is_recorded_by_class_name(fake_tracker):
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    with pytest.raises(Unprintable), runtab.run("bot"):
        raise Unprintable
    assert fake_tracker.get_step()["error_message"] == "<Unprintable>"


def test_deeply_nested_content_is_truncated(fake_tracker):
    deep = []
    for _ in range(220):
        deep = [deep]
    echo(deep)
    assert "nested too deeply" in str(fake_tracker.get_step()["output"])
    assert all(from_json(request.body) for request in fake_tracker.requests if request.body)


@pytest.mark.parametrize(
    "invalid_value",
    ["a\0b", "\ud800", "x" * 1_000_000, 7, True, None, object()],
    ids=lambda invalid_value: ascii(invalid_value)[:8],
)
def test_invalid_name_or_field_keeps_the_usage(fake_tracker, invalid_value):
    with runtab.run("bot \udfff", user=invalid_value, conversation=invalid_value, tags=[invalid_value]):
        step = Step("model", invalid_value)
        usage = {"input_tokens": Fraction(10), "output_tokens": 2.4, "cache_read_tokens": None}
        call = {
            "model": invalid_value,
            "response_id": invalid_value,
            "context": {"speed": invalid_value},
            "usage": usage,
            "first_token_us": -1,
        }
        step.call = call
        step.fail(invalid_value, invalid_value)
        step.end()
    assert fake_tracker.get_step("model")["call"]["usage"] == {"input_tokens": 10, "output_tokens": 2}
    assert len(get_sent_bytes(fake_tracker)) < 10_000
