"""`POST /v1/traces`: authentication, encodings, limits and malformed spans."""

import base64
import gzip
import json
import zlib
from unittest.mock import Mock

import pytest
from django.db import InterfaceError, OperationalError
from django.test import Client
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.api import Api
from tests.support.otlp import (
    JSON,
    PROTOBUF,
    encode_request,
    export_spans,
    load_step_content,
    make_agent_span,
    make_chat_span,
    make_export_request,
    make_span,
    make_tool_span,
    post_traces,
)
from tracker.common.timestamps import DAY_US, now_us
from tracker.db import bulk, sql
from tracker.ingest.otlp.records import MAX_NESTING_DEPTH, MAX_RECORDS, NESTING_LIMIT_MARKER
from tracker.ingest.request_body import MAX_BODY_BYTES
from tracker.runs.models import Run, Step

pytestmark = pytest.mark.slow

both_encodings = pytest.mark.parametrize("content_type", [JSON, PROTOBUF])


def parse_error_message(response):
    """Return the message of the `google.rpc.Status` in a response."""
    if response["Content-Type"] == PROTOBUF:
        return Status.FromString(response.content).message
    return response.json()["message"]


@pytest.mark.parametrize("path", ["/v1/traces", "/v1/traces/", "/api/public/otel/v1/traces"])
@both_encodings
def test_ingest_key_is_accepted_on_every_path_without_csrf_token(project, path, content_type):
    client = Client(enforce_csrf_checks=True, headers={"Authorization": f"bearer {Api(project, 'ingest').key}"})
    response = client.post(path, encode_request(make_export_request(make_chat_span()), content_type), content_type)
    assert (response.status_code) == (200)
    assert (response.content) == (b"{}" if content_type == JSON else b"")
    assert Api(project).get_groups("agent") == {"demo-app": "0.0035"}


def test_api_key_is_accepted_as_basic_auth_password(api, client):
    headers = {"Authorization": f"Basic {base64.b64encode(f'pk-anything:{api.key}'.encode()).decode()}"}
    client.post("/api/public/otel/v1/traces", make_export_request(make_chat_span()), JSON, headers=headers)
    assert api.get_totals()["model_calls"] == 1


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer rt_wrong", "Basic ???é", "Basic /w==", "Bearer é"])
@both_encodings
def test_missing_or_invalid_key_gets_401(db, client, authorization, content_type):
    response = client.post("/v1/traces", b"x", content_type, headers={"Authorization": authorization})
    assert (response.status_code) == (401)
    assert (parse_error_message(response)) == ("Send a valid API key as `Authorization: Bearer KEY`.")
    assert response["Content-Type"] == content_type


def test_read_key_gets_403(project):
    response = Api(project, "read").client.post("/v1/traces", make_export_request(make_chat_span()), JSON)
    assert response.status_code == 403
    assert parse_error_message(response)
    assert not Step.objects.exists()


def test_get_request_gets_405(api):
    response = api.client.get("/v1/traces")
    assert response.status_code == 405
    assert parse_error_message(response) == "Send traces with POST."


@pytest.mark.parametrize(
    ("content_type", "encoding", "expected_message"),
    [("text/plain", "identity", "got 'text/plain'"), (JSON, "br", "got 'br'")],
)
def test_unsupported_content_type_or_encoding_gets_415(api, content_type, encoding, expected_message):
    response = api.client.post("/v1/traces", b"x", content_type, headers={"Content-Encoding": encoding})
    assert response.status_code == 415
    assert expected_message in parse_error_message(response)


@pytest.mark.parametrize(("body", "content_type"), [(b"", PROTOBUF), (b"", JSON), (b"{}", JSON)])
def test_empty_request_gets_200(api, body, content_type):
    assert api.client.generic("POST", "/v1/traces", body, CONTENT_TYPE=content_type).status_code == 200


@pytest.mark.parametrize(
    ("body", "content_type"),
    [(b"\x0a\xff", PROTOBUF), (b'{"a": 1}', PROTOBUF), (b"{", JSON), (b"[]", JSON), (b'{"resourceSpans": 5}', JSON)],
)
def test_undecodable_body_gets_400(api, body, content_type):
    response = api.client.post("/v1/traces", body, content_type)
    assert (response.status_code) == (400)
    assert parse_error_message(response).startswith("The body is not")


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compressed_body_is_accepted_up_to_the_size_limit(api, encoding, compress):
    def post_compressed(body):
        return api.client.post("/v1/traces", compress(body, 1), PROTOBUF, headers={"Content-Encoding": encoding})

    assert post_compressed(encode_request(make_export_request(make_chat_span()), PROTOBUF)).status_code == 200
    response = post_compressed(bytes(MAX_BODY_BYTES + 1))
    assert (response.status_code) == (413)
    assert (parse_error_message(response)) == ("The body is over 64 MiB. Send smaller batches.")
    assert api.get_totals()["model_calls"] == 1


@both_encodings
def test_request_with_too_many_spans_gets_413(api, content_type):
    if content_type == JSON:
        body = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [{}] * (MAX_RECORDS + 1)}]}]})
    else:
        groups = [{"scope_spans": [{"spans": [{}] * (MAX_RECORDS // 2 + 1)}]}]
        body = ExportTraceServiceRequest(resource_spans=groups).SerializeToString() * 2
    response = api.client.post("/v1/traces", body, content_type)
    assert (response.status_code) == (413)
    assert (parse_error_message(response)) == ("A request may contain at most 50,000 records. Send smaller batches.")


@pytest.mark.parametrize("error", [OperationalError, InterfaceError])
# The first fails during the API key lookup, and the second in the middle of the write transaction.
@pytest.mark.parametrize(
    ("module", "failing_function"), [(sql, "run_prepared_query"), (bulk, "update_changed_columns")]
)
def test_retry_after_database_503_is_counted_once(api, monkeypatch, error, module, failing_function):
    root = make_agent_span()
    body = encode_request(make_export_request(root, make_chat_span(root)), PROTOBUF)
    with monkeypatch.context() as patch:
        patch.setattr(module, failing_function, Mock(side_effect=error("database is locked")))
        response = api.client.post("/v1/traces", body, PROTOBUF)
    assert not Step.objects.exists()
    assert (response.status_code) == (503)
    assert (parse_error_message(response)) == ("The database is busy or unavailable.")
    assert (response["Retry-After"]) == ("1")
    post_traces(api, body, PROTOBUF)
    assert api.get_groups("agent") == {"bot": "0.0035"}


@pytest.mark.parametrize(
    ("attributes", "fields", "reason"),
    [
        ({}, {"traceId": "ab" * 8}, "trace id"),
        ({}, {"traceId": "0" * 32}, "trace id"),
        ({}, {"spanId": ""}, "span id"),
        ({}, {"parentSpanId": "abcd"}, "parent_id"),
        ({"gen_ai.usage.input_tokens": -1}, {}, "input_tokens"),
        ({"gen_ai.usage.output_tokens": 10**15}, {}, "output_tokens"),
        ({"gen_ai.usage.output_tokens": "many"}, {}, "output_tokens"),
        ({"gen_ai.usage.cost": -5.0}, {}, "cost_usd"),
        ({"gen_ai.usage.cost": "NaN"}, {}, "cost_usd"),
    ],
)
@both_encodings
def test_invalid_span_is_rejected_individually(api, attributes, fields, reason, content_type):
    body = encode_request(
        make_export_request(make_chat_span(), make_chat_span(None, attributes, **fields), make_chat_span()),
        content_type,
    )
    partial_success = post_traces(api, body, content_type)
    assert (partial_success.rejected_spans) == (1)
    assert reason in partial_success.error_message
    assert api.get_totals()["cost_usd"] == "0.007"


def test_json_span_with_wrong_field_type_is_rejected_individually(api):
    message = make_export_request(
        make_chat_span(),
        make_chat_span(status=5),
        make_chat_span(startTimeUnixNano="soon"),
        make_chat_span(traceId="zz" * 16),
    )
    assert post_traces(api, encode_request(message, JSON)).rejected_spans == 3
    assert api.get_totals()["model_calls"] == 1


def test_span_with_malformed_protobuf_is_rejected_individually(api):
    body = encode_request(make_export_request(make_chat_span(), make_chat_span(None, {"mark": "abcd"})), PROTOBUF)
    assert post_traces(api, body.replace(b"\x0a\x04mark", b"\x0a\x7fmark"), PROTOBUF).rejected_spans == 1
    assert api.get_totals()["model_calls"] == 1


@pytest.mark.parametrize(
    ("content_type", "invalid_text"),
    [
        (PROTOBUF, b"\0\0\0"),
        (PROTOBUF, b"\xff\xfe\xfd"),
        (PROTOBUF, b"\xed\xa0\xbd"),
        (JSON, rb"\u0000"),
        (JSON, rb"\ud83d"),
        (JSON, rb"\\ud83d"),
        (JSON, b"\xff"),
    ],
)
def test_invalid_text_in_one_span_rejects_no_span(api, content_type, invalid_text):
    # "@@@" is a placeholder that is replaced in the encoded body.
    keys = ("gen_ai.agent.name", "gen_ai.response.id", "user.id", "session.id", "error.type", "tag.tags", "@@@")
    attributes = dict.fromkeys(keys, "a@@@") | {"input.value": '{"@@@": "@@@"}', "list": ["@@@"]}
    status = {"code": 2, "message": "@@@"}
    invalid_span = make_chat_span(None, attributes, scope="@@@", status=status, events=[("@@@", {"@@@": "@@@"})])
    invalid_span["name"] = "@@@"
    other_spans = [make_chat_span(scope="@@@") for _ in range(99)]
    body = encode_request(make_export_request(invalid_span, *other_spans, service="s@@@"), content_type)
    assert post_traces(api, body.replace(b"@@@", invalid_text), content_type).error_message == ""
    assert api.get_totals()["cost_usd"] == "0.35"


@both_encodings
def test_attribute_values_keep_their_types(api, content_type):
    attributes = {"s": "é", "empty": "", "n": -(2**63), "zero": 0, "f": 0.5, "no": False, "deep": {"a": [1, "b", {}]}}
    export_spans(api, make_span(attributes=attributes), content_type=content_type)
    assert load_step_content(Step.objects.get()) == {"attributes": attributes}


@both_encodings
def test_deeply_nested_value_is_truncated(api, content_type):
    value = "bottom"
    for _ in range(MAX_NESTING_DEPTH + 5):
        value = [value]
    export_spans(api, make_chat_span(None, {"deep": value}), content_type=content_type)
    expected = NESTING_LIMIT_MARKER
    for _ in range(MAX_NESTING_DEPTH):
        expected = [expected]
    assert load_step_content(Step.objects.get())["attributes"]["deep"] == expected


def test_span_with_deeply_nested_json_string_is_counted(api):
    depths = [100, 199, *range(248, 258), 1000, 1024, 5000]
    export_spans(
        api,
        *(
            make_chat_span(None, {"input.value": "[" * depth + '"password: hunter22"' + "]" * depth})
            for depth in depths
        ),
    )
    assert api.get_totals()["model_calls"] == len(depths)


def test_span_with_out_of_range_number_in_json_string_is_counted(api):
    export_spans(
        api,
        *(
            make_chat_span(None, {"input.value": f'{{"id": {number}}}'})
            for number in (10**30, "9" * 5000, "NaN", "1e999")
        ),
    )
    assert api.get_totals()["model_calls"] == 4


def test_non_canonical_otlp_json_is_accepted(api):
    root = make_agent_span(traceId="AB" * 16, spanId="CD" * 8, parentSpanId="0" * 16, status=None, futureField=[1])
    child = make_chat_span(
        root, status={"code": "STATUS_CODE_ERROR"}, traceId="ab" * 16, startTimeUnixNano=str(now_us() * 1000)
    )
    child["attributes"] += [
        {"key": "gen_ai.usage.input_tokens", "value": {"intValue": 2000}},
        {"key": "gen_ai.usage.output_tokens", "value": {"doubleValue": 200.0}},
        {"key": "nothing", "value": {}},
        {"key": "huge", "value": {"intValue": 10**30}},
    ]
    api.client.post("/v1/traces", json.dumps(make_export_request(root, child)), "Application/JSON; charset=utf-8")
    assert api.get_groups("agent") == {"bot": "0.007"}
    assert dict(Step.objects.values_list("parent_id", "status")) == {"": "ok", "cd" * 8: "error"}


@both_encodings
def test_out_of_range_timestamps_are_clamped(api, content_type):
    now = now_us()
    future_start = {"startTimeUnixNano": (now + 365 * DAY_US) * 1000}
    spans = [
        make_chat_span(endTimeUnixNano=0),
        make_chat_span(endTimeUnixNano=5),
        make_chat_span(**future_start),
        make_chat_span(startTimeUnixNano=2**64 - 1),
    ]
    export_spans(api, *spans, content_type=content_type)
    assert api.get_totals()["cost_usd"] == "0.014"
    for step in Step.objects.all():
        assert now - DAY_US < step.billed_us <= now_us()
        assert (step.ended_us - step.started_us) == (0)


def test_content_is_masked_and_truncated(api):
    attributes = {
        "gen_ai.tool.call.arguments": '{"api_key": "hunter22", "q": "cats"}',
        "gen_ai.tool.call.result": "x" * 20_000_000,
        "http.request.header.authorization": "Basic aHVudGVyMjI=",
    }
    export_spans(api, make_tool_span(None, "search", attributes), content_type=PROTOBUF)
    content = load_step_content(Step.objects.get())
    assert content["input"] == {"api_key": "[masked]", "q": "cats"}
    assert content["attributes"] == {"http.request.header.authorization": "[masked]"}
    assert len(content["output"]) < 100_000
    assert "[cut" in content["output"]


def test_trace_without_agent_activity_is_hidden(api):
    root = make_span("GET /health", {"http.request.method": "GET"})
    export_spans(api, root, make_span("SELECT", parent=root))
    assert (Run.objects.count()) == (1)
    assert (Run.objects.filter_visible().count()) == (0)


def test_scope_name_cannot_impersonate_the_sdk(api):
    export_spans(api, make_chat_span(scope=" runtab "), make_chat_span(scope=""))
    assert set(Step.objects.values_list("source", flat=True)) == {"otlp"}
