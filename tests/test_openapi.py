"""Schemathesis against the tracker's OpenAPI document: no request may get a 500.

It runs in process with no worker, and the `offline` fixture blocks every name lookup and outbound message.
"""

import json
import socket

import apprise
import pytest
import schemathesis
from django.db import connection, transaction
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.support.install import build_url_parameters, populate_project
from tracker.alerts.channels import ssrf_guard
from tracker.alerts.channels.base import DeliveryError

pytestmark = pytest.mark.slow

EXAMPLE_COUNT = 8  # of each operation, valid and invalid


@pytest.fixture
def offline(monkeypatch):
    def reject_connection(*_, **__):
        raise DeliveryError("This test sends nothing.")

    for target, name in ((socket, "getaddrinfo"), (ssrf_guard, "open_connection"), (apprise.Apprise, "notify")):
        monkeypatch.setattr(target, name, reject_connection)


def test_no_request_gets_a_500(project, receiver, offline):
    api = populate_project(project, receiver.url)
    ids = build_url_parameters(api)
    document = api.get("/openapi.json")
    operations = [result.ok() for result in schemathesis.openapi.from_dict(document).get_all_operations()]
    assert len(operations) == sum(map(len, document["paths"].values()))
    api.client.raise_request_exception = False
    server_errors = {}

    for operation in operations:
        # Generated ids would only reach the 404 branch.
        existing_ids = {name: ids[name] for name in ids if f"{{{name}}}" in operation.path}
        strategies = [operation.as_strategy(generation_mode=mode) for mode in GenerationMode]

        @settings(max_examples=2 * EXAMPLE_COUNT, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(case=st.one_of(strategies), path_ids=st.sampled_from([existing_ids, existing_ids, {}]))
        def send_request(case, path_ids):
            case.path_parameters = {**case.path_parameters, **path_ids}
            request = case.as_transport_kwargs(base_url="http://testserver")
            with transaction.atomic():
                response = api.client.generic(
                    request["method"],
                    request["url"],
                    json.dumps(request["json"]) if "json" in request else request.get("data") or "",
                    content_type="application/json",
                    query_params=request["params"],
                )
                if response.status_code >= 500:
                    server_errors[case.operation.label] = (
                        request["url"],
                        request["params"],
                        case.body,
                        response.text[-600:],
                    )
                else:
                    connection.check_constraints()
                transaction.set_rollback(True)

        send_request()
    assert not server_errors
