"""The page with setup instructions."""

import html
import json
import re
import tomllib

from tests.support.pages import get_page_url
from tests.support.steps import make_model_step


def test_coding_agent_settings_are_valid_and_available_after_the_first_run(api, project, admin, settings):
    settings.PUBLIC_URL = "https://runtab.example.com"
    api.send(make_model_step())
    page = admin.get(get_page_url("connect", project)).text
    blocks = {name: html.unescape(text) for name, text in re.findall(r'id="([\w-]+)-settings">([^<]*)</pre>', page)}

    claude_code = json.loads(blocks["claude-code"])["env"]
    assert claude_code["OTEL_EXPORTER_OTLP_ENDPOINT"] == "https://runtab.example.com"
    assert claude_code["OTEL_EXPORTER_OTLP_HEADERS"] == "Authorization=Bearer your-key"
    assert tomllib.loads(blocks["codex"])["otel"]["exporter"]["otlp-http"] == {
        "endpoint": "https://runtab.example.com/v1/logs",
        "protocol": "binary",
        "headers": {"Authorization": "Bearer your-key"},
    }
    assert json.loads(blocks["gemini-cli"])["telemetry"]["otlpEndpoint"] == "https://runtab.example.com"
    assert "Waiting for the first run" not in page
