import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from runtab.testing import Provider, Reply, ToolCall
from tests.support.typescript import PACKAGE_DIRECTORY


@pytest.fixture
def node():
    if not (shutil.which("node") and (PACKAGE_DIRECTORY / "node_modules").exists()):
        pytest.skip("Node.js or the package's dependencies are not installed: make test-typescript")


def read_prompt(request):
    """Return the JSON object in the request's first user message: its `label`, and the fields of its `reply`."""
    text = next((message.text for message in request.messages if message.role == "user"), "")
    return json.JSONDecoder().raw_decode(text)[0] if text.startswith("{") else {}


def build_requested_reply(request):
    fields = {"text": "Hello.", **read_prompt(request).get("reply", {})}
    tool_calls = [] if request.tool_results else [ToolCall(**call) for call in fields.get("tool_calls", ())]
    return Reply(**fields | {"tool_calls": tool_calls})


@pytest.fixture
def scripted_provider():
    """A provider whose prompts say how to reply. Its `bill_url` serves the calls that have the label in the path."""
    with Provider(build_requested_reply) as provider:
        provider.stored_tokens["resp_stored"] = 3000

        class BillHandler(BaseHTTPRequestHandler):
            def do_GET(self):
                calls = [call for call in provider.calls if read_prompt(call.request).get("label") == self.path[1:]]
                bill = {
                    "usd": float(sum(call.cost_usd for call in calls)),
                    "bodies": [call.request.raw_body.decode(errors="replace") for call in calls],
                    "countRequests": [body.decode() for body in provider.count_requests],
                }
                self.send_response_only(200)
                self.end_headers()
                self.wfile.write(json.dumps(bill).encode())

        with ThreadingHTTPServer(("127.0.0.1", 0), BillHandler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            provider.bill_url = f"http://127.0.0.1:{server.server_port}"
            yield provider
            server.shutdown()
