from itertools import permutations
from urllib.parse import quote

import pytest

from tests.support.steps import as_running, make_agent_step, make_model_step, make_step_with_cost
from tracker.common.timestamps import DAY_US, MINUTE_US, now_us
from tracker.ledger.verify import find_mismatches
from tracker.runs import conversations
from tracker.runs.models import Conversation


def make_message(role, content):
    return {"role": role, "content": content}


def send_turn(api, conversation, usd, minutes_ago, agent="bot", **fields):
    root = make_agent_step(agent, conversation=conversation, start_us=now_us() - minutes_ago * MINUTE_US, **fields)
    api.send(root, make_step_with_cost(usd, root))


def list_pages(api, path, field, **params):
    results = []
    cursor = ""
    while cursor is not None:
        page = api.get(path, cursor=cursor, **params)
        results += page[field]
        cursor = page["next"]
    return results


def test_list_sums_filters_and_sorts_conversations(api):
    send_turn(api, "Old", 9, minutes_ago=10 * DAY_US // MINUTE_US, user="acme")
    send_turn(api, "handoff", 2, minutes_ago=1, agent="billing")
    send_turn(api, "handoff", 1, minutes_ago=9)
    send_turn(api, "short", 4, minutes_ago=5)
    send_turn(api, None, 50, minutes_ago=1)
    results = list_pages(api, "/conversations", "results", limit=1)
    assert {row["id"]: row["cost_usd"] for row in results} == {"handoff": "3", "short": "4", "Old": "9"}
    assert [row["turn_count"] for row in results] == [2, 1, 1]
    for params, expected_ids in (
        ({"sort": "cost"}, ["Old", "short", "handoff"]),
        ({"q": "ol"}, ["Old"]),
        ({"user": "acme"}, ["Old"]),
        ({"agent": "billing"}, ["handoff"]),
        ({"period": "7d"}, ["handoff", "short"]),
    ):
        assert [row["id"] for row in list_pages(api, "/conversations", "results", limit=2, **params)] == expected_ids
    assert api.request("get", "/conversations?cursor=cost_nanos.1.1").status_code == 422


@pytest.mark.parametrize("max_index_scan_rows", [3, 100])
def test_filtered_list_is_sorted_by_cost_across_pages(api, monkeypatch, max_index_scan_rows):
    monkeypatch.setattr(conversations, "MAX_INDEX_SCAN_ROWS", max_index_scan_rows)
    for usd in range(1, 8):
        send_turn(api, f"chat-{usd}", usd, minutes_ago=usd, user="acme" if usd % 2 else "other")
    results = list_pages(api, "/conversations", "results", limit=1, sort="cost", user="acme", period="7d")
    assert [row["cost_usd"] for row in results] == ["7", "5", "3", "1"]


def test_turns_are_numbered_across_pages_in_both_orders(api):
    name = "team/a b?#%"
    for number in (3, 1, 5, 2, 4):
        send_turn(api, name, number, minutes_ago=10 - number)
    path = f"/conversations/{quote(name)}"
    for order, expected_numbers in (("asc", [1, 2, 3, 4, 5]), ("desc", [5, 4, 3, 2, 1])):
        turns = list_pages(api, path, "turns", limit=2, order=order)
        assert [turn["number"] for turn in turns] == [int(turn["cost_usd"]) for turn in turns] == expected_numbers
    assert api.get(path, limit=1)["cost_usd"] == "15"
    assert api.request("get", "/conversations/unknown").status_code == 404


@pytest.mark.parametrize(
    ("root_fields", "expected_input", "expected_output"),
    [
        ({}, "Second question", "Final answer"),
        ({"input": {"text": "raw"}, "output": {"ok": True}}, "Second question", "Final answer"),
        ({"input": "Typed text", "output": "Returned text"}, "Typed text", "Returned text"),
    ],
)
def test_turn_has_new_input_and_final_reply(api, root_fields, expected_input, expected_output):
    root = make_agent_step(conversation="chat", seconds=9, **root_fields)
    history = [make_message("system", "Rules"), make_message("user", "First"), make_message("assistant", "Earlier")]
    calls = [
        {"agent": "guard", "input": [make_message("user", "Is it safe?")]},
        {"input": [*history, make_message("user", "Second question")], "output": [make_message("assistant", "Wait")]},
        {"input": [make_message("tool", "42")], "output": [make_message("assistant", "Final answer")]},
        {"agent": "guard", "output": [make_message("assistant", "Safe")]},
    ]
    api.send(root, *(make_model_step(root, start_us=root["start_us"] + 1 + i, **call) for i, call in enumerate(calls)))
    [turn] = api.get("/conversations/chat")["turns"]
    assert turn["input"] == [make_message("user", expected_input)]
    assert turn["output"] == [make_message("assistant", expected_output)]
    api.delete(f"/content?run={root['trace_id']}")
    [turn] = api.get("/conversations/chat")["turns"]
    assert turn["input"] == turn["output"] == []


def test_totals_do_not_depend_on_arrival_order(api):
    for order in permutations(range(3)):
        root = make_agent_step(conversation="outer")
        helper = make_agent_step("helper", root, conversation="inner")
        steps = [as_running(root), helper, make_step_with_cost(1, helper)]
        for index in order:
            api.send(steps[index])
    assert [(row["id"], row["cost_usd"]) for row in api.get("/conversations")["results"]] == [("outer", "6")]
    assert list(find_mismatches()) == []
    Conversation.objects.update(cost_nanos=1)
    assert list(find_mismatches()) == ["default: conversation outer: its totals differ from the sum of its runs"]
