import re

import pytest

from tests.support.pages import get_page_url
from tests.support.steps import as_running, make_agent_step, make_model_step


@pytest.mark.parametrize(
    ("url_name", "element_id"), [("overview", "live"), ("runs", "live"), ("run", "live"), ("prices", "pricing-status")]
)
def test_poll_renders_only_the_polled_element(api, project, admin, url_name, element_id):
    root = as_running(make_agent_step("crawler"))
    api.send(root, make_model_step(root, model="crawler-model"))
    url = get_page_url("run", project, root["trace_id"]) if url_name == "run" else get_page_url(url_name, project)
    page_response = admin.get(url)
    poll_response = admin.get(url, headers={"HX-Request": "true", "HX-Trigger": element_id})

    assert "<main" in page_response.text
    assert "<main" not in poll_response.text
    assert re.search(r'<(?:div|section)[^>]* id="([^"]+)"', poll_response.text)[1] == element_id
    assert "crawler" in poll_response.text
    assert "HX-Trigger" in page_response["Vary"]
    assert "HX-Trigger" in poll_response["Vary"]
