import json
from random import Random

import pytest

from tests.support.steps import as_running, make_agent_step, make_tool_step
from tracker.common.timestamps import DAY_US, now_us
from tracker.operations.retention import delete_expired_content
from tracker.runs import search
from tracker.runs.models import Content, Run, SearchSegment, SearchSlices
from tracker.runs.search_index import builder, signatures
from tracker.runs.search_index.candidates import find_candidate_run_ids
from tracker.runs.text_matching import TextQuery


def find_trace_ids(api, text, **filters):
    return [run["id"] for run in api.get("/runs", text=text, **filters)["results"]]


def find_candidate_trace_ids(project, text):
    run_ids = find_candidate_run_ids(project.id, TextQuery(text))
    return set(Run.objects.filter(id__in=run_ids).values_list("trace_id", flat=True))


def test_signatures_match_fragments_across_window_boundaries():
    rng = Random(1)
    texts = [(run_id, rng.randbytes(rng.choice([3, 300, 15_000])).hex().upper().encode()) for run_id in range(20)]
    run_ids_by_window, rows = signatures.build_signatures(texts)
    rows_by_number = dict(enumerate(rows))

    def find_run_ids(*fragments):
        windows = signatures.find_matching_windows(rows_by_number, signatures.choose_slice_numbers(fragments))
        return {run_id for window in windows for run_id in run_ids_by_window[window]}

    for run_id, text in texts:
        for start in range(0, len(text) - 3, 197):
            match = text[start : start + rng.choice([4, 100, 1000])].lower()
            assert run_id in find_run_ids(match) & find_run_ids(match[:6], match[-6:]) & find_run_ids(match[-6:], match)
    assert find_run_ids(b"an absent text") == set()


@pytest.mark.parametrize("max_sorted_candidates", [0, 100])
def test_index_rules_out_runs_and_keeps_filters_and_order(
    api, project, update_index, monkeypatch, max_sorted_candidates
):
    monkeypatch.setattr(search, "MAX_SORTED_CANDIDATES", max_sorted_candidates)
    monkeypatch.setattr(builder, "MAX_SEGMENT_BYTES", 1)
    inputs = ["needle", "haystack", "needle", "needle"]
    steps = [make_agent_step(input=text, start_us=now_us() - DAY_US + index) for index, text in enumerate(inputs)]
    api.send(*steps[:3], steps[3] | {"user": "ann"})
    update_index()
    expected_ids = [steps[index]["trace_id"] for index in (3, 2, 0)]
    assert find_candidate_trace_ids(project, "needle") == set(expected_ids)
    assert find_trace_ids(api, "needle") == expected_ids
    assert find_trace_ids(api, "needle", user="ann") == expected_ids[:1]
    assert find_trace_ids(api, "needle", cursor=api.get("/runs", text="needle", limit=1)["next"]) == expected_ids[1:]
    assert find_trace_ids(api, "absent") == []


def test_search_equals_a_naive_scan_with_indexed_queued_and_erased_runs(api, update_index, monkeypatch):
    monkeypatch.setattr(signatures, "WINDOW_BYTES", 300)
    rng = Random(18)
    words = [
        "Straße",
        "ΟΔΟΣ",
        "東京",
        "🙂",
        'say "hi"',
        "C:\\temp",
        "a/b",
        "x,\ny",
        "key: value",
        *map(str, range(990, 999)),
    ]
    roots = [make_agent_step(user=f"user-{index % 4}", start_us=now_us() - DAY_US + index) for index in range(24)]
    texts_by_trace_id = {root["trace_id"]: [] for root in roots}
    api.send(*roots)
    for batch_number in range(4):
        steps = []
        for root in rng.choices(roots, k=15):
            text = " ".join(rng.choices(words, k=rng.choice([3, 40])))
            texts_by_trace_id[root["trace_id"]].append(text)
            fields = [{"input": text}, {"output": json.dumps([text])}, {"status": "error", "error_message": text}]
            steps.append(make_tool_step(root, **rng.choice(fields)))
        api.send(*steps)
        if batch_number == 1:
            api.delete("/content?user=user-0")
            texts_by_trace_id |= {root["trace_id"]: [] for root in roots[::4]}
        if batch_number < 3:
            update_index()

    for _ in range(40):
        query = " ".join(rng.choices(words, k=rng.randint(1, 3)))[rng.randrange(2) :].strip() or "🙂"
        expected_ids = [
            trace_id
            for trace_id, texts in reversed(texts_by_trace_id.items())
            if any(query.casefold() in text.casefold() for text in texts)
        ]
        assert find_trace_ids(api, query.upper()) == expected_ids, query


def test_text_that_an_indexed_run_gains_is_found_before_and_after_indexing(api, update_index):
    root = make_agent_step(input="first")
    tool = make_tool_step(root)
    api.send(root, as_running(tool))
    update_index()
    api.send(tool | {"status": "error", "error_type": "QuotaError"})
    api.send(make_tool_step(root, start_us=root["start_us"] - DAY_US, output="late arrival"))
    for _ in range(2):
        assert [find_trace_ids(api, text) for text in ("first", "quotaerror", "late arr")] == [[root["trace_id"]]] * 3
        update_index()


@pytest.mark.parametrize("removal", ["run", "shared run", "retention"])
@pytest.mark.parametrize("fields", [{"input": "secret plan"}, {"status": "error", "error_message": "secret plan"}])
def test_removed_text_leaves_the_index_and_other_text_stays(api, project, update_index, removal, fields):
    kept = make_agent_step(user="ann", input="public note")
    parent = kept if removal == "shared run" else make_agent_step(start_us=now_us() - 3 * DAY_US)
    api.send(kept, make_tool_step(parent, user="bob", start_us=parent["start_us"], **fields))
    update_index()
    assert find_candidate_trace_ids(project, "secret plan")
    [old_segment] = SearchSegment.objects.all()

    if removal == "retention":
        api.patch("/project", {"retention_days": 2})
        delete_expired_content()
    else:
        api.delete("/content?user=bob")
    assert find_trace_ids(api, "public note") == [kept["trace_id"]]
    update_index()
    assert find_trace_ids(api, "public note") == [kept["trace_id"]]
    assert find_candidate_trace_ids(project, "secret plan") == set()
    assert not SearchSlices.objects.filter(segment=old_segment.id).exists()


def test_run_in_several_invalidated_segments_is_indexed_again_only_once(api, update_index):
    root = make_agent_step(user="ann")
    for index, user in enumerate(["bob", "ann", "ann"]):
        api.send(root, make_tool_step(root, user=user, start_us=now_us() - DAY_US + index, input=f"note {index}"))
        update_index()
    api.delete("/content?user=bob")
    update_index()
    assert sum(segment.content_size for segment in SearchSegment.objects.all()) == sum(
        chunk.size for chunk in Content.objects.all()
    )
    assert [find_trace_ids(api, text) for text in ("note 0", "note 2")] == [[], [root["trace_id"]]]


@pytest.mark.parametrize("fields", [{"input": "secret plan"}, {"status": "error", "error_message": "secret plan"}])
def test_text_that_is_erased_while_its_segment_is_built_is_not_indexed(api, project, update_index, monkeypatch, fields):
    def erase_and_build(texts):
        api.delete("/content?user=bob")
        return signatures.build_signatures(texts)

    monkeypatch.setattr(builder, "build_signatures", erase_and_build)
    kept = make_agent_step(input="public note")
    api.send(kept, make_agent_step(user="bob", **fields))
    update_index()
    assert find_candidate_trace_ids(project, "secret plan") == set()
    assert find_trace_ids(api, "public note") == [kept["trace_id"]]
