"""Large and multi-member bodies are accepted, and whatever is rejected is counted and shown."""

import gzip
from functools import partial

import pytest

from tests.support.otlp import (
    JSON,
    PROTOBUF,
    encode_request,
    export_spans,
    make_chat_span,
    make_export_request,
    make_span,
    post_traces,
)
from tests.support.pages import get_page_url, sign_in_as
from tracker.ingest import request_body
from tracker.ingest.otlp import views

GZIP_HEADERS = {"Content-Encoding": "gzip"}


def list_drops(api):
    return {(drop["service"], drop["what"], drop["reason"]): drop["count"] for drop in api.get("/drops")["results"]}


def test_batch_of_almost_64_mib_is_accepted(api):
    request = make_export_request(make_chat_span(), make_span(attributes={"padding": "x" * 2**20}))
    body = encode_request(request, PROTOBUF) * 62 + encode_request(make_export_request(make_chat_span()), PROTOBUF)
    assert post_traces(api, body, PROTOBUF).rejected_spans == 0
    assert api.get_totals()["model_calls"] == 2


@pytest.mark.parametrize("chunk_bytes", [7, 2**16])
def test_gzip_members_are_concatenated(api, monkeypatch, chunk_bytes):
    monkeypatch.setattr(request_body, "_INPUT_CHUNK_BYTES", chunk_bytes)
    body = encode_request(make_export_request(make_chat_span(), make_chat_span()), JSON)
    members = b"".join(map(gzip.compress, (body[:100], b"", body[100:])))
    assert api.client.post("/v1/traces", members, JSON, headers=GZIP_HEADERS).status_code == 200
    assert api.get_totals()["model_calls"] == 2


@pytest.mark.parametrize(
    ("body", "expected_status", "expected_reason"),
    [
        (gzip.compress(b" " * 600) * 2, 413, "too_large"),
        (gzip.compress(b"") * 11, 413, "too_large"),
        (gzip.compress(b"{") + gzip.compress(b"}")[:-3], 400, "unreadable"),
        (gzip.compress(b"{}") + b"trailer", 400, "unreadable"),
        (gzip.compress(b"["), 400, "unreadable"),
    ],
    ids=["size", "member count", "truncated", "trailing bytes", "invalid JSON"],
)
@pytest.mark.parametrize("path", ["/v1/traces", "/v1/logs"])
def test_rejected_request_is_counted(api, monkeypatch, path, body, expected_status, expected_reason):
    monkeypatch.setattr(views, "read_body", partial(request_body.read_body, max_bytes=1000))
    monkeypatch.setattr(request_body, "MAX_COMPRESSED_STREAMS", 10)
    for _ in range(2):
        assert api.client.post(path, body, JSON, headers=GZIP_HEADERS).status_code == expected_status
    assert list_drops(api) == {(path, "requests", expected_reason): 2}


def test_rejected_spans_and_requests_are_shown_on_the_overview(api, project):
    spans = [make_chat_span(None, {"gen_ai.usage.input_tokens": -1}), make_span(parentSpanId="ab"), make_chat_span()]
    post_traces(api, encode_request(make_export_request(*spans, make_chat_span(spanId="")), JSON))
    api.client.post("/v1/logs", b"x", "text/plain")

    assert list_drops(api) == {
        ("demo-app", "paid_steps", "rejected"): 2,
        ("demo-app", "steps", "rejected"): 1,
        ("/v1/logs", "requests", "unreadable"): 1,
    }
    page = sign_in_as(project).get(get_page_url("overview", project)).text
    assert "demo-app dropped 2 paid steps" in page
    assert "1 request to /v1/logs was rejected as unreadable" in page


def test_accepted_spans_and_rejected_metrics_are_not_drops(api):
    export_spans(api, make_chat_span())
    assert api.client.post("/v1/metrics", b"x", "text/plain").status_code == 415
    assert list_drops(api) == {}


def test_rejected_request_is_shown_before_the_first_run(api, project):
    api.client.post("/v1/traces", b"{", JSON)
    page = sign_in_as(project).get(get_page_url("overview", project)).text
    assert "Waiting for the first run" in page
    assert "1 request to /v1/traces was rejected as unreadable" in page
