"""Holds and steps that carry the shapes of provider requests. tests/typescript covers them with real clients."""

import pytest

from runtab.core.exchange_protocol import STRUCTURAL_KEYS
from tests.support.holds import create_blocking_budget
from tracker.common.timestamps import now_us
from tracker.ingest.native.exchanges.shapes import MAX_FILLER_BYTES, fill_placeholders, parse_request_shape

IDS = {"trace_id": "a" * 32, "id": "b" * 16}
CHAT_SHAPE = {
    "url": "https://api.openai.com/v1/chat/completions",
    "body": {"model": "gpt-4o", "messages": [{"role": "user", "content": "<<0:90:100>>"}]},
}


def request_hold(api, shape=CHAT_SHAPE, limits=(), **fields):
    hold = {**IDS, "agent": "bot", "call": {}, "limits": list(limits)}
    return api.post("/holds/exchange", {"hold": hold, "request": shape, **fields})


def build_step(exchange, **fields):
    times = {"start_us": now_us(), "end_us": now_us()}
    return {**IDS, **times, "kind": "model", "name": "", "status": "ok", "agent": "bot", "exchange": exchange, **fields}


@pytest.mark.parametrize("text", ["a", "abc", "é", "€€ab", "😀😀", "é€😀x"])
def test_filler_has_the_characters_and_bytes_of_its_text(text):
    filler = fill_placeholders({"text": f"<<12:{len(text)}:{len(text.encode())}>>"})["text"]
    assert (len(filler), len(filler.encode())) == (len(text), len(text.encode()))


def test_filler_is_bounded_by_shortening_only_the_longest_texts():
    texts = fill_placeholders({"texts": ["<<0:999999999999:999999999999>>"] * 2 + ["<<1:1000:1000>>"]})["texts"]
    assert (sum(map(len, texts)), len(texts[-1])) == (MAX_FILLER_BYTES, 1000)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/images/generations", {"model": "gpt-image-2.6", "output_format": "gif"}),
        ("/v1/chat/completions", {"model": "grok-4", "messages": [], "reasoning_effort": "none"}),
        ("/v1/responses", {"model": "grok-4", "reasoning": {"effort": "none"}}),
        ("/v1beta/interactions", {"agent": "deep-research"}),
    ],
)
def test_shape_keeps_the_strings_that_determine_a_hold(path, body):
    def build_shape(fields):
        shape = dict(fields)
        for key, value in fields.items():
            if isinstance(value, dict):
                shape[key] = build_shape(value)
            elif isinstance(value, str) and key not in STRUCTURAL_KEYS:
                shape[key] = f"<<0:{len(value)}:{len(value)}>>"
        return shape

    def get_estimate(fields):
        return parse_request_shape({"url": f"http://127.0.0.1{path}", "body": fields, "is_signed": False}).estimate

    assert get_estimate(build_shape(body)) == get_estimate(body)


def test_unknown_outcome_is_charged_its_capped_hold(api):
    create_blocking_budget(api, "0.05")
    grant = request_hold(api, account_tier="default")
    assert grant["output_limit"]["path"] == ["max_completion_tokens"]
    assert grant["output_limit"]["tokens"] == grant["held_call"]["usage"]["output_tokens"] < 5000
    api.post("/steps/exchanges", {"steps": [build_step({"request": CHAT_SHAPE, "held_call": grant["held_call"]})]})
    assert api.get_totals()["cost_usd"] == grant["hold"]["cost_usd"]


def test_shape_of_over_one_mebibyte_is_held(api):
    create_blocking_budget(api, 1)
    shape = {
        "url": "https://api.openai.com/v1/embeddings",
        "body": {"model": "text-embedding-3-small", "input": [[0] * 8000] * 70},
    }
    grant = request_hold(api, shape)
    assert grant["hold"]["status"] == "granted"
    assert grant["hold"]["tokens"] >= 8000 * 70


def test_call_that_fits_only_at_the_default_tier_must_set_that_tier(api):
    create_blocking_budget(api, "0.012")
    grant = request_hold(api, CHAT_SHAPE | {"body": CHAT_SHAPE["body"] | {"max_tokens": 1000}})
    assert (grant["hold"]["status"], grant["service_tier"]) == ("granted", "default")


def test_cap_that_a_server_may_ignore_is_repeated_with_no_truncation_error(api):
    create_blocking_budget(api, "0.01")
    body = CHAT_SHAPE["body"] | {"model": "deepseek-v4-flash", "max_completion_tokens": 100}
    grant = request_hold(api, {"url": "https://api.deepseek.com/chat/completions", "body": body})
    assert grant["output_limit"] == {"path": ["max_tokens"], "tokens": 100, "truncation_message": ""}


def test_unpriced_call_is_refused_under_a_dollar_limit_in_code(api):
    limit = {"id": "c" * 16, "agent": "bot", "unit": "usd", "amount": 10**9, "spent": 0}
    hold = request_hold(api, {"url": "https://api.openai.com/v1/batches", "body": {}}, [limit])["hold"]
    assert (hold["status"], hold["reason"]) == ("refused", "unpriced")


def test_invalid_exchange_rejects_only_its_step(api):
    response_shape = {"headers": {}, "is_stream": True, "events": [{"choices": 5}]}
    steps = [
        build_step({"request": {"url": "http://[", "body": {}}}, id="1" * 16),
        build_step({"request": CHAT_SHAPE, "response": response_shape}),
        build_step({"request": CHAT_SHAPE}, id="invalid"),
        build_step(None, id="2" * 16),
    ]
    response = api.post("/steps/exchanges", {"steps": steps})
    assert response["accepted"] == 1
    assert [rejection["index"] for rejection in response["rejected"]] == [0, 2, 3]
