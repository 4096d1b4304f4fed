import pytest

from tests.support.alerts import deliver_alerts, evaluate_alerts
from tests.support.holds import request_hold
from tests.support.pages import get_page_url, sign_in_as
from tests.support.steps import as_running, make_agent_step, make_model_step, make_tool_step


@pytest.fixture
def admin(project):
    return sign_in_as(project)


@pytest.fixture
def populate_pages(api, project, receiver):
    """A function that creates one of each object that pages list, named `name`, and returns the URLs that show them."""
    receiver.status = 503

    def populate(name):
        channel = api.post("/channels", {"kind": "webhook", "url": receiver.url, "name": name})
        root = as_running(make_agent_step(name, user=name, conversation=name, tags=[name]))
        conversation = [{"role": name, "content": name, "tool_calls": [{"name": name, "arguments": name}]}]
        model_step = make_model_step(root, input=conversation, output=name, attributes={name: name})
        failed_step = make_tool_step(
            root, name, status="error", error_type=name, error_message=name, input={name: name}
        )
        api.send(root, model_step, failed_step, make_model_step(root, model=name, call={"cost_usd": "0.001"}))
        api.send(make_model_step(root, model=f"{name} unpriced"))
        api.post("/prices", {"model": f"{name} priced", "input_usd_per_million": 1, "output_usd_per_million": 1})
        budget = api.post("/budgets", {"agent": name, "user": "*", "period": "total", "limit_usd": "0.005"})
        api.post("/budgets", {"agent": name, "period": "run", "limit_usd": "0.005", "action": "pause"})
        approval_id = request_hold(api, make_model_step(root, agent=name))["approval_id"]
        evaluate_alerts()
        deliver_alerts()
        url_names = ("overview", "runs", "tools", "budgets", "alerts", "alert_log", "channels", "prices")
        return [
            *(get_page_url(url_name, project) for url_name in url_names),
            get_page_url("spend", project, group_by="agent,model", tag=name, period="7d"),
            get_page_url("spend_users", project, period="7d"),
            get_page_url("agent", project, name=name),
            get_page_url("tools", project, name=name),
            get_page_url("run", project, root["trace_id"], step=model_step["id"]),
            get_page_url("run", project, root["trace_id"], step=failed_step["id"]),
            get_page_url("run_prompt", project, root["trace_id"], model_step["id"]),
            get_page_url("run_comparison", project, root["trace_id"], **{"with": root["trace_id"]}),
            get_page_url("conversations", project),
            get_page_url("conversation", project, name=name),
            get_page_url("budget", project, budget["id"]),
            get_page_url("approval", project, approval_id),
            get_page_url("alert", project, project.alerts.filter(agent=name).earliest("id").id),
            get_page_url("channel", project, channel["id"]),
        ]

    return populate
