import pytest

from tests.support.alerts import evaluate_alerts
from tests.support.steps import make_model_step


def test_alert_list_supports_paging_filters_and_acknowledgment(api):
    api.send(*(make_model_step(model=f"made-up-{index}", agent=f"bot-{index % 2}") for index in range(5)))
    ids = [alert.id for alert in reversed(evaluate_alerts())]
    first_page = api.get("/alerts", limit=3)
    second_page = api.get("/alerts", limit=3, cursor=first_page["next"])
    assert [alert["id"] for alert in first_page["results"] + second_page["results"]] == ids
    assert second_page["next"] is None
    assert len(api.get("/alerts", agent="bot-1", kind="unpriced", severity="warning")["results"]) == 2
    assert api.get("/alerts", agent="a\0b")["results"] == []

    assert api.post(f"/alerts/{ids[0]}/acknowledge")["acknowledged_by"].startswith("key ")
    assert [alert["id"] for alert in api.get("/alerts", open=True)["results"]] == ids[1:]
    assert api.request("get", f"/alerts/{10**30}").status_code == 404


def test_rule_settings_patch_applies_only_given_fields(api):
    before = api.get("/alert-rules")
    change = {"kinds_off": ["unpriced"], "spike_factor": 5}
    assert api.patch("/alert-rules", change | {"spike_floor_usd": "$1.50"}) == api.get("/alert-rules")
    assert api.get("/alert-rules") == before | change | {"spike_floor_usd": "1.5"}
    api.send(make_model_step(model="made-up"))
    evaluate_alerts()
    assert api.get("/alerts")["results"] == []


@pytest.mark.parametrize("change", [{"spike_factor": 1}, {"failure_percent": None}, {"kinds_off": ["x"]}, {"spik": 3}])
def test_invalid_rule_setting_is_named_in_error(api, change):
    response = api.request("patch", "/alert-rules", change)
    assert response.status_code == 422
    assert next(iter(change)) in response.text


def test_mute_acknowledges_alert_and_can_be_deleted(api):
    api.send(make_model_step(model="made-up"))
    evaluate_alerts()
    [alert] = api.get("/alerts", open=True)["results"]
    mute = api.post(f"/alerts/{alert['id']}/mute", {"hours": 24})
    assert mute["kind"] == "unpriced"
    assert api.get("/mutes")["results"] == [mute]
    assert api.get("/alerts", open=True)["results"] == []
    api.delete(f"/mutes/{mute['id']}")
    assert api.get("/mutes")["results"] == []
