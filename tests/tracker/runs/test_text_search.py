import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.api import Api
from tests.support.pages import get_page_url, parse_csv_rows, sign_in_as
from tests.support.segments import build_segments
from tests.support.steps import as_running, make_agent_step, make_model_step, make_tool_step
from tracker.accounts.projects import get_or_create_project
from tracker.common.timestamps import DAY_US, SECOND_US, now_us
from tracker.runs import search
from tracker.runs.search_index import signatures
from tracker.runs.text_matching import TextQuery, fold_case, fold_non_ascii


def find_matches(api, text, **filters):
    page = api.get("/runs", text=text, **filters)
    assert page["next"] is None
    return [(match["step_id"], match["field"], match["match"]) for run in page["results"] for match in run["matches"]]


@pytest.mark.parametrize("is_indexed", [False, True])
def test_search_finds_literal_text_in_every_field_and_letter_case(api, update_index, is_indexed):
    root = make_agent_step(input="Die Straße nach İzmir, ΟΔΟΣ, 東京 and cafe\N{COMBINING ACUTE ACCENT}")
    arguments = json.dumps({"city": "Zürich 🙂", "path": "C:\\temp"})
    reply = [{"role": "assistant", "content": "", "tool_calls": [{"id": "c1", "name": "go", "arguments": arguments}]}]
    model = make_model_step(root, input=[{"role": "user", "content": 'say "hi"\nthen 100% (a_b*) OR'}], output=reply)
    tool = make_tool_step(
        root, input={"order": 8841, "to": "Paris"}, output=["null\0byte"], attributes={"k": "eu-west"}
    )
    failure = make_tool_step(root, status="error", error_type="QuotaError", error_message="Übervoll")
    api.send(root, model, tool, failure)
    Api(get_or_create_project("other")).send(make_agent_step(input="only elsewhere"))
    if is_indexed:
        update_index()

    for text, step, field, expected_match in (
        ("STRASSE", root, "input", "Straße"),
        ("izmir", root, "input", "İzmir"),
        ("οδος", root, "input", "ΟΔΟΣ"),
        ("京", root, "input", "京"),
        ("CAFÉ", root, "input", "café"),
        ('"HI"\nthen', model, "input", '"hi"\nthen'),
        ("100% (a_b*) or", model, "input", "100% (a_b*) OR"),
        ("ZÜRICH 🙂", model, "output", "Zürich 🙂"),
        ("c:\\temp", model, "output", "C:\\temp"),
        (" 8841 ", tool, "input", "8841"),
        ('"to": "paris"', tool, "input", '"to": "Paris"'),
        ('8841,"to"', tool, "input", '8841,"to"'),
        ("null\0b", tool, "output", "null\0b"),
        ("EU-WEST", tool, "attributes", "eu-west"),
        ("quotaerror: überVOLL", failure, "error", "QuotaError: Übervoll"),
    ):
        assert find_matches(api, text) == [(step["id"], field, expected_match)], text
    for text in ("s_y", "s%y", ".*", "say AND then", "role", "assistant", "output", tool["id"], "only elsewhere"):
        assert find_matches(api, text) == [], text
    assert api.client.get("/api/v1/runs", {"text": "x" * 1001}).status_code == 422


@given(st.text(st.sampled_from('aAßẞİ\u0131\u017f"\\/\n ,:{u0é🙂'), min_size=1, max_size=12), st.data())
def test_every_substring_of_a_stored_text_matches_in_upper_case(stored_text, data):
    start = data.draw(st.integers(0, len(stored_text) - 1))
    text = stored_text[start : data.draw(st.integers(start + 1, len(stored_text)))]
    query = TextQuery(text.upper())
    for value in (stored_text, {"key": [stored_text]}, json.dumps({"key": stored_text})):
        assert query.may_match_json(json.dumps(value, ensure_ascii=False).encode())
        document = fold_non_ascii(json.dumps(value, ensure_ascii=False).encode())
        rows_by_number = dict(enumerate(signatures.build_signatures([(1, document)]).rows))
        slice_groups = signatures.choose_slice_numbers(query.fragments)
        assert not slice_groups or signatures.find_matching_windows(rows_by_number, slice_groups) == [0]
        assert fold_case(text) in fold_case(query.find_excerpt(value).match)


def test_search_omits_erased_expired_and_replaced_content(api):
    old_root = make_agent_step(start_us=now_us() - 3 * DAY_US, input="secret", status="error", error_message="secret")
    shared_root = make_agent_step(user="ann", input="secret")
    erased = make_tool_step(shared_root, user="bob", input="secret", status="error", error_message="secret")
    replaced = make_tool_step(shared_root, input="public")
    api.send(old_root, shared_root, erased, {**as_running(replaced), "input": "secret"})
    api.send(replaced)
    assert {step_id for step_id, *_ in find_matches(api, "secret")} == {old_root["id"], shared_root["id"], erased["id"]}

    api.delete("/content?user=bob")
    api.patch("/project", {"retention_days": 2})  # the retention job does not run
    assert find_matches(api, "secret") == [(shared_root["id"], "input", "secret")]


def test_result_has_three_excerpts_with_errors_first(api):
    root = make_agent_step()
    steps = [make_tool_step(root, output=f"{'a ' * 99}needle{' b' * 99}") for _ in range(4)]
    api.send(root, *steps, make_tool_step(root, status="error", error_message="needle"))
    [run] = api.get("/runs", text="needle")["results"]
    assert [match["field"] for match in run["matches"]] == ["error", "output", "output"]
    assert run["has_more_matches"]
    assert (run["matches"][1]["before"], run["matches"][1]["after"]) == (f"…{'a ' * 30}", f"{' b' * 70}…")


@pytest.mark.parametrize("timeout_s", [-1, 60])
@pytest.mark.parametrize("sort", ["started", "cost"])
def test_following_next_finds_each_filtered_match_once(api, project, monkeypatch, timeout_s, sort):
    monkeypatch.setattr(search, "TEXT_SCAN_TIMEOUT_S", timeout_s)
    monkeypatch.setattr(search, "ITERATION_BATCH_SIZE", 4)
    start_us = now_us() - 100 * SECOND_US
    steps = [
        make_model_step(
            input_tokens=1000 + index,
            start_us=start_us + index,
            agent="other" if index == 3 else "bot",
            input="hay" if index % 3 else "needle",
        )
        for index in range(14)
    ]
    api.send(*steps)
    expected_ids = [steps[index]["trace_id"] for index in (12, 9, 6, 0)]
    filters = {"text": "needle", "agent": "bot", "sort": sort}

    pages = [api.get("/runs", limit=2, **filters)]
    while pages[-1]["next"]:
        pages.append(api.get("/runs", limit=2, cursor=pages[-1]["next"], **filters))
    assert [run["id"] for page in pages for run in page["results"]] == expected_ids
    assert [page["timed_out"] for page in pages] == ([True] * 12 + [False] if timeout_s < 0 else [False, False])

    export = sign_in_as(project).get(get_page_url("runs", project, csv="runs", **filters))
    assert [row["id"] for row in parse_csv_rows(export)] == expected_ids


@pytest.mark.parametrize("filters", [{}, {"min_cost_usd": 0}, {"sort": "cost"}])
def test_text_that_the_index_cannot_filter_is_found_in_runs_of_the_column_store(api, project, filters):
    day_us = (now_us() // DAY_US - 3) * DAY_US
    root = make_agent_step(start_us=day_us + SECOND_US, input="xy")
    api.send(root)
    build_segments(project, day_us, day_us + DAY_US)
    assert find_matches(api, "xy", **filters) == [(root["id"], "input", "xy")]
