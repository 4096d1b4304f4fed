"""Groups of small batches: each gets the response that its view would send, or is left to that view."""

from unittest.mock import Mock

import orjson
from django.db import OperationalError

from tests.support.api import Api
from tests.support.otlp import JSON, PROTOBUF, encode_request, make_chat_span, make_export_request
from tests.support.steps import make_model_step
from tracker.accounts.api_keys import create_key
from tracker.ledger import writer
from tracker.server import ingest_fast_path
from tracker.server.ingest_fast_path import RawBatch, ingest_group


def build_native_batch(*steps):
    return RawBatch("/api/v1/steps", JSON, orjson.dumps({"steps": steps}))


def build_otlp_batch(*spans, content_type=PROTOBUF):
    request = make_export_request(*spans, resource={"team": "core"})
    return RawBatch("/v1/traces", content_type, encode_request(request, content_type))


def test_group_shares_a_transaction_and_gets_the_responses_of_the_views(api, monkeypatch):
    monkeypatch.setattr(writer, "prepare_batch", Mock(wraps=writer.prepare_batch))
    batches = [
        build_native_batch(make_model_step(), make_model_step()),
        build_native_batch(),
        build_otlp_batch(make_chat_span(attributes={"gen_ai.usage.output_tokens": 1})),
        build_otlp_batch(make_chat_span(attributes={"gen_ai.usage.output_tokens": 2}), content_type=JSON),
    ]

    responses = ingest_group(api.key, batches)

    assert writer.prepare_batch.call_count == 1
    assert api.get_totals()["model_calls"] == 4
    assert api.get_totals(tag="team:core")["model_calls"] == 2
    for batch, response in zip(batches, responses, strict=True):
        expected = api.client.post(batch.path, batch.body, batch.content_type)
        assert response.status == expected.status_code
        assert response.content == expected.content.replace(b" ", b"")
        assert all(expected[name] == value for name, value in response.headers)
    assert api.get_totals()["model_calls"] == 4


def test_batch_with_an_error_is_left_to_its_view_and_fails_no_other(api):
    partly_valid_batch = build_native_batch(make_model_step(), make_model_step(input_tokens=-1))
    invalid_batches = [
        RawBatch("/api/v1/steps", JSON, b"{"),
        RawBatch("/v1/traces", PROTOBUF, b"\xff"),
        build_otlp_batch(make_chat_span(spanId="00")),
        build_otlp_batch(make_chat_span(attributes={"gen_ai.usage.input_tokens": -1})),
        partly_valid_batch,
    ]

    *responses, last_response = ingest_group(api.key, [*invalid_batches, build_native_batch(make_model_step())])

    assert responses == [None] * len(invalid_batches)
    assert orjson.loads(last_response.content) == {"accepted": 1, "rejected": []}
    assert api.get("/drops") == {"results": []}  # the view counts them
    assert api.request("post", "/steps", partly_valid_batch.body).json()["accepted"] == 1
    assert api.get_totals()["model_calls"] == 2


def test_key_is_checked_and_its_binding_is_applied(api):
    batch = build_native_batch(make_model_step(user="ann"))

    assert ingest_group("rt_unknown", [batch]) == [None]
    assert ingest_group(Api(api.project, "read").key, [batch]) == [None]
    assert api.get_totals()["model_calls"] == 0

    ingest_group(create_key(api.project, "ingest", user="bob"), [batch])
    assert api.get_groups("user", "model_calls") == {"bob": 1}


def test_database_outage_gets_503_without_a_second_attempt(api, monkeypatch):
    monkeypatch.setattr(ingest_fast_path, "ingest_steps", Mock(side_effect=OperationalError))
    monkeypatch.setattr(ingest_fast_path, "sql", Mock())  # keeps the test's connection open

    responses = ingest_group(api.key, [build_native_batch(make_model_step())] * 2)

    assert [(response.status, dict(response.headers)["Retry-After"]) for response in responses] == [(503, "1")] * 2
