import gzip
import json

import pytest

from tests.support.api import Api
from tests.support.steps import make_model_step
from tracker.common.timestamps import DAY_US, now_us
from tracker.runs.models import Step


@pytest.mark.parametrize(
    ("call", "field"),
    [
        ({"cost_usd": -5}, "call.cost_usd"),
        ({"cost_usd": float("nan")}, "call.cost_usd"),
        ({"cost_usd": float("inf")}, "call.cost_usd"),
        ({"usage": {"input_tokens": -1}}, "call.usage.input_tokens"),
        ({"usage": {"output_tokens": 10**15}}, "call.usage.output_tokens"),
    ],
)
def test_invalid_step_is_rejected_without_affecting_its_batch(api, call, field):
    response = api.post("/steps", {"steps": [make_model_step(), make_model_step(call=call), make_model_step()]})
    [rejection] = response["rejected"]
    assert response["accepted"] == 2
    assert rejection["index"] == 1
    assert rejection["reason"].startswith(f"{field}:")
    assert api.get_totals()["cost_usd"] == "0.007"


@pytest.mark.parametrize("text", ["\0", "\ud83d", "\\ud83d", "x" * 10_000], ids=["nul", "surrogate", "escape", "long"])
def test_step_with_unstorable_text_is_still_billed(api, text):
    fields = dict.fromkeys(["agent", "user", "conversation", "error_type", "error_message"], f"a{text}")
    api.send({**make_model_step(**fields, input={text: text}, tags=[text]), "name": text})
    assert api.get_totals()["cost_usd"] == "0.0035"


def test_out_of_range_timestamps_are_clamped(api):
    sent_us = now_us()
    api.send(make_model_step(end_us=0), make_model_step(seconds=-5), make_model_step(start_us=sent_us + 365 * DAY_US))
    assert Step.objects.count() == 3
    for step in Step.objects.all():
        assert sent_us - DAY_US < step.billed_us <= now_us()
        assert 0 <= step.ended_us - step.started_us <= 10**6


def test_gzipped_batch_is_accepted(api):
    body = gzip.compress(json.dumps({"steps": [make_model_step()]}).encode())
    api.client.post("/api/v1/steps", body, "application/json", headers={"Content-Encoding": "gzip"})
    assert api.get_totals()["model_calls"] == 1


def test_key_scopes_separate_ingest_from_reading(project, client):
    assert Api(project, "read").request("post", "/steps", {"steps": []}).status_code == 403
    assert Api(project, "ingest").request("get", "/usage").status_code == 403
    assert client.get("/api/v1/usage").status_code == 401
