"""Custom resource attributes become run tags."""

import pytest

from tests.support.otlp import JSON, PROTOBUF, encode_request, make_chat_span, make_export_request, post_traces
from tracker.ingest.otlp.resource_tags import MAX_RESOURCE_TAGS, build_resource_tags
from tracker.runs.models import Run


@pytest.mark.parametrize("content_type", [JSON, PROTOBUF])
def test_resource_tags_are_added_to_each_run_beside_its_span_tags(api, content_type):
    resource = {"team": "platform", "deployment.environment.name": "prod", "host.name": "a", "process.pid": 7}
    request = make_export_request(make_chat_span(None, {"tag.tags": ["beta"]}), make_chat_span(), resource=resource)
    post_traces(api, encode_request(request, content_type), content_type)
    assert sorted(run.get_labels("tag") for run in Run.objects.all()) == [
        ["beta", "env:prod", "team:platform"],
        ["env:prod", "team:platform"],
    ]


@pytest.mark.parametrize(
    ("attributes", "expected_tags"),
    [
        ({"env": "dev", "deployment.environment": "staging"}, ["env:staging"]),
        ({"team.id": 7, "canary": False, "service": "web"}, ["canary:false", "service:web", "team.id:7"]),
        ({"telemetry.sdk.name": "x", "k8s.pod.name": "x", "session.id": "x", "user.email": "x"}, []),
        ({"empty": "", "list": ["a"], "long": "x" * 300, "api_key": "hunter22hunter22"}, []),
        ({"a:b": "c:d"}, ["a_b:c:d"]),
    ],
)
def test_only_custom_scalar_attributes_become_tags(attributes, expected_tags):
    assert build_resource_tags(attributes) == expected_tags


def test_environment_is_kept_when_there_are_too_many_attributes():
    tags = build_resource_tags({f"a{index}": index for index in range(100)} | {"deployment.environment.name": "prod"})
    assert len(tags) == MAX_RESOURCE_TAGS
    assert "env:prod" in tags
