import json

import pytest

import runtab
from runtab.core.redaction import MASK, personal_data

PERSONAL_DATA = [
    "jo.o'neil+shop@mail.example.co.uk",
    "josé@example.com",
    "jo%40example.com",
    "+1 (415) 555-2671",
    "+442079460958",
    "(415) 555-2671",
    "415-555-2671",
    "020 7946 0958",
    "06 12 34 56 78",
    "4111 1111 1111 1111",
    "5555-5555-5555-4444",
    "378282246310005",
]
ORDINARY_TEXTS = [
    "2027-01-09 13:44:17+00:00, at 1799501033636943 and 1799501033",
    "order 4111111111111112 of 1,234,567.89 or 0.4111111111111111",
    "192.168.100.200 and 7c9e6679-7425-4012-9441-407123456789",
    "react@18.2.0, @decorator and user@localhost",
]


@runtab.tool
def look_up(query):
    raise LookupError(f"no customer {query}")


def record_failed_lookup(query):
    with pytest.raises(LookupError):
        look_up(query)


@pytest.mark.parametrize("value", PERSONAL_DATA)
def test_personal_data_is_masked_in_text_and_in_json_text(value):
    template = "Use {}.\n{}, please"
    assert personal_data.mask_text(template.format(value, value)) == template.format(MASK, MASK)
    assert personal_data.mask_text(json.dumps(f"a\n{value}", ensure_ascii=False)) == json.dumps(f"a\n{MASK}")


@pytest.mark.parametrize("text", ORDINARY_TEXTS)
def test_dates_ids_and_amounts_are_not_personal_data(text):
    assert personal_data.mask_text(text) == text


@pytest.mark.parametrize("fragment", ["a", "a.", "a@", "1", "+1 ", "phone "])
def test_personal_data_is_masked_in_linear_time(fragment):
    assert personal_data.mask_text(f"{fragment * 2**16} x jo@example.com 4111111111111111").endswith(f"{MASK} {MASK}")


@pytest.mark.parametrize("is_enabled", [False, True])
def test_personal_data_is_masked_only_on_request(unattached_fake_tracker, is_enabled):
    unattached_fake_tracker.init(mask_personal_data=is_enabled)
    query = {"email": "jo@example.com", "card": 4111111111111111, "phone": "4155552671"}
    record_failed_lookup(query)
    step = unattached_fake_tracker.get_step()
    expected = dict.fromkeys(query, MASK) if is_enabled else query
    assert step["input"] == {"query": expected}
    assert ("jo@example.com" in step["error_message"]) is not is_enabled
    assert ("4155552671" in step["error_message"]) is not is_enabled


def test_mask_is_applied_to_every_string_of_content(unattached_fake_tracker):
    unattached_fake_tracker.init(mask=lambda text: text.replace("Jo", "[name]"))
    record_failed_lookup({"Jo": ["Jo", 7], "password": "hunter2"})
    step = unattached_fake_tracker.get_step()
    assert step["input"] == {"query": {"[name]": ["[name]", 7], "password": MASK}}
    assert "Jo" not in json.dumps(step)


def raise_with_text(text):
    raise SystemExit(text)


@pytest.mark.parametrize("mask", [raise_with_text, int, lambda text: None])
def test_failing_mask_drops_the_content_and_keeps_the_step(unattached_fake_tracker, caplog, mask):
    unattached_fake_tracker.init(mask=mask)
    record_failed_lookup("Jo Private")
    step = unattached_fake_tracker.get_step()
    assert step["error_type"] == "LookupError"
    assert "mask failed with" in caplog.text
    assert "Jo Private" not in caplog.text
    assert not any(b"Jo Private" in request.body for request in unattached_fake_tracker.requests)


@pytest.mark.parametrize("options", [{"mask": "email"}, {"mask_personal_data": "false"}])
def test_invalid_masking_argument_is_named_in_the_error(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        runtab.init(**options)
