from uuid import uuid4

import pytest

from tests.support.holds import request_hold
from tests.support.otlp import export_spans, make_agent_span, make_tool_span
from tests.support.steps import as_running, make_agent_step, make_model_step, make_tool_step
from tracker.runs.models import Run


def make_failure(root, arguments, message="Rate limited"):
    message = f"{message} at 12:00:{uuid4().int % 60}, request req_{uuid4().hex}"
    return make_tool_step(root, status="error", error_type="ApiError", error_message=message, input=arguments)


def make_slow_failure(root):
    step = make_failure(root, {"id": 7})
    return [as_running(step), step]


CASES = {
    "same arguments, fresh request id": (5, lambda root, _: [make_failure(root, {"id": 7})]),
    "error in the output": (5, lambda root, index: [make_failure(root, {"id": 7}) | {"output": {"trace": index}}]),
    "reported while running": (5, lambda root, _: make_slow_failure(root)),
    "two alternating failures": (10, lambda root, index: [make_failure(root, {"id": index % 2})]),
    "arguments not reported": (20, lambda root, _: [make_failure(root, None)]),
    "same result": (5, lambda root, _: [make_tool_step(root, input={"id": 7}, output="none")]),
    "different arguments": (None, lambda root, index: [make_failure(root, {"id": index})]),
    "different errors, no arguments": (None, lambda root, index: [make_failure(root, None, f"No {'a' * index}")]),
    "paging": (None, lambda root, index: [make_tool_step(root, input={"page": index}, output=[])]),
    "polling": (None, lambda root, index: [make_tool_step(root, input={"job": 7}, output=f"{index // 4}%")]),
    "successes without content": (None, lambda root, _: [make_tool_step(root)]),
}


@pytest.mark.parametrize("case", CASES)
def test_run_is_flagged_at_expected_call_count(api, case):
    expected_call_count, make_versions = CASES[case]
    root = make_agent_step()
    api.send(as_running(root))
    flagged_call_count = None
    for index in range(22):
        for step in make_versions(root, index):
            api.send(step)
        if Run.objects.get().looping:
            flagged_call_count = index + 1
            break
    assert flagged_call_count == expected_call_count


def test_repeated_failure_stops_run_with_stop_loops(api):
    api.post("/controls", {"agent": "bot", "stop_loops": True})
    root = make_agent_step()
    api.send(as_running(root), *(make_failure(root, {"id": 7}) for _ in range(5)))
    assert request_hold(api, make_model_step(root))["reason"] == "loop"


@pytest.mark.parametrize(("attributes", "call_count"), [({"gen_ai.tool.call.arguments": '{"id": 7}'}, 5), ({}, 20)])
def test_repeated_failure_is_flagged_in_otlp_spans(api, attributes, call_count):
    root = make_agent_span()
    spans = [
        make_tool_span(root, attributes=attributes, status={"code": 2, "message": f"Request {uuid4().hex} failed"})
        for _ in range(call_count)
    ]
    export_spans(api, *spans[:-1])
    assert not Run.objects.get().looping
    export_spans(api, spans[-1])
    assert Run.objects.get().looping
