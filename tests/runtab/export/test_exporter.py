import threading
from collections import Counter
from pathlib import Path

import pytest

import runtab
from runtab.client import get_client
from runtab.export import buffer, exporter, sender, spool
from runtab.tracing.step import Step, serialize_content
from tests.support.sdk import KEY
from tests.support.services import find_free_port, wait_until


def record_step(name="step", output=None, paid=False):
    step = Step("model" if paid else "tool", name)
    step.output = serialize_content(output) if output else b""
    if paid:
        step.call = {"cost_usd": "0.01"}
    step.end()
    return step


def get_drop_counts(fake_tracker):
    """Return the highest reported count for entry category and reason, as the tracker stores them."""
    reports = [beat["drops"] for beat in fake_tracker.heartbeats if beat["drops"]]
    totals = Counter()
    for report in reports:
        totals |= {(entry["what"], entry["reason"]): entry["count"] for entry in report["counts"]}
    return totals


def get_spool_size(fake_tracker):
    with get_client().exporter.buffer.lock:
        return sum(path.stat().st_size for path in fake_tracker.spool_directory.glob("*/*.jsonl"))


def reject_steps(fake_tracker, status=503, body=b""):
    fake_tracker.routes["/steps"] = lambda _: (status, body)


def accept_steps(fake_tracker):
    fake_tracker.routes["/steps"] = fake_tracker.accept


def test_burst_of_100_000_steps_is_delivered_completely(fake_tracker):
    ids = []

    def accept_without_validation(request):
        ids.extend((step["id"], step["output"]) for step in request.json()["steps"])
        return 200, {"rejected": []}

    fake_tracker.routes["/steps"] = accept_without_validation
    expected = [(record_step(output="found it").id, "found it") for _ in range(100_000)]
    assert runtab.flush(120) == 0
    assert sorted(ids) == sorted(expected)
    assert max(len(request.body) for request in fake_tracker.requests) < 1_000_000


def test_running_run_is_reported_and_gets_heartbeats(fake_tracker, monkeypatch):
    monkeypatch.setattr(sender, "HEARTBEAT_INTERVAL_S", 0.01)
    with runtab.run("bot") as run:
        assert wait_until(lambda: fake_tracker.received)[0]["status"] == "running"
        assert wait_until(lambda: fake_tracker.heartbeats)[0]["trace_ids"] == [run.id]
    assert fake_tracker.get_step()["status"] == "ok"
    assert get_client().exporter.get_running_trace_ids() == []


def test_high_priority_step_is_sent_at_once_and_acknowledged_on_acceptance(unattached_fake_tracker, monkeypatch):
    monkeypatch.setattr(exporter, "ENCODE_INTERVAL_S", 3600)
    unattached_fake_tracker.init()
    reject_steps(unattached_fake_tracker)
    acknowledged = threading.Event()
    step = Step("model", "held")
    step.export_priority = "urgent"
    step.on_ack = acknowledged.set
    step.end()
    wait_until(lambda: any(request.path.endswith("/steps") for request in unattached_fake_tracker.requests))
    assert runtab.flush(0) == 1
    assert acknowledged.is_set() is False
    accept_steps(unattached_fake_tracker)
    assert acknowledged.wait(30)
    assert unattached_fake_tracker.get_step()["id"] == step.id


def test_high_priority_steps_are_sent_in_order_in_batches_of_limited_size(fake_tracker, monkeypatch):
    monkeypatch.setattr(buffer, "MAX_BATCH_STEPS", 2)
    steps = [Step("model", "held") for _ in range(5)]
    with get_client().exporter.buffer.lock:
        for step in steps:
            step.export_priority = "high"
            step.end()
    assert runtab.flush() == 0
    batches = [request.json()["steps"] for request in fake_tracker.requests if request.path.endswith("/steps")]
    assert [len(batch) for batch in batches] == [2, 2, 1]
    assert [step["id"] for batch in batches for step in batch] == [step.id for step in steps]


def test_oversized_result_is_truncated_and_batch_is_split_on_413(fake_tracker):
    fake_tracker.routes["/steps"] = lambda request: (
        (413, b"") if len(request.body) > 200_000 else fake_tracker.accept(request)
    )
    for _ in range(12):
        record_step(output="x" * 20_000_000, paid=True)
    steps = fake_tracker.get_steps()
    assert [step["call"] for step in steps] == [{"cost_usd": "0.01"}] * 12
    assert all(step["output"].endswith("[cut: 20,000,000 characters in all]") for step in steps)
    assert not get_drop_counts(fake_tracker)


@pytest.mark.parametrize(("status", "reason"), [(413, "too_large"), (400, "rejected"), (403, "rejected")])
def test_rejected_content_is_dropped_from_that_step_only(fake_tracker, status, reason):
    fake_tracker.routes["/steps"] = lambda request: (
        (status, b"") if b"awkward" in request.body else fake_tracker.accept(request)
    )
    for number in range(9):
        record_step(output="awkward" if number == 5 else "fine", paid=True)
    assert [step.get("output") for step in fake_tracker.get_steps()] == ["fine"] * 5 + [None] + ["fine"] * 3
    assert get_drop_counts(fake_tracker) == {("content", reason): 1}


def test_rejected_steps_are_counted_and_not_resent(fake_tracker, caplog):
    fake_tracker.routes["/steps"] = lambda _: (
        200,
        {"accepted": 0, "rejected": [{"index": 0, "reason": "call: too expensive"}]},
    )
    for _ in range(3):
        record_step(paid=True)
        assert runtab.flush(60) == 0
    assert get_drop_counts(fake_tracker) == {("paid_steps", "rejected"): 3}
    assert caplog.messages == ["runtab has dropped 1 paid step(s): rejected by the tracker (call: too expensive)."]


@pytest.mark.parametrize(
    ("status", "advice"),
    [(401, "RUNTAB_API_KEY"), (403, "RUNTAB_API_KEY"), (200, "RUNTAB_URL"), (302, "RUNTAB_URL"), (400, "RUNTAB_URL")],
)
def test_wrong_key_or_url_logs_one_warning_and_keeps_the_steps(fake_tracker, caplog, status, advice):
    reject_steps(fake_tracker, status, b"<html>")
    for unsent_count in (1, 2, 3):
        record_step()
        assert runtab.flush(60) == unsent_count
    [line] = caplog.messages
    assert advice in line
    assert KEY not in line
    accept_steps(fake_tracker)
    assert len(fake_tracker.get_steps()) == 3


@pytest.mark.parametrize("wrong", ["key", "port"])
def test_process_with_wrong_setting_prints_one_line(unattached_fake_tracker, wrong):
    unattached_fake_tracker.routes = dict.fromkeys(unattached_fake_tracker.routes, lambda _: (401, {}))
    url = unattached_fake_tracker.url if wrong == "key" else f"http://127.0.0.1:{find_free_port()}"
    script = "import runtab; runtab.init()\nwith runtab.run('bot'): runtab.tool(lambda text: 1, name='one')('abc')"
    result = unattached_fake_tracker.run_script(script, RUNTAB_URL=url)
    [line] = result.stderr.splitlines()
    assert result.returncode == 0
    assert url in line


def test_steps_are_spooled_during_an_outage_and_delivered_once(fake_tracker):
    reject_steps(fake_tracker)
    ids = [record_step().id for _ in range(3)]
    wait_until(lambda: get_spool_size(fake_tracker))
    accept_steps(fake_tracker)
    wait_until(lambda: len(fake_tracker.get_ended_steps()) == 3)
    assert [step["id"] for step in fake_tracker.get_steps()] == ids
    assert get_spool_size(fake_tracker) == 0


def test_spooled_steps_are_not_sent_with_another_key(fake_tracker):
    reject_steps(fake_tracker)
    record_step("ours")
    runtab.init(fake_tracker.url, "rt_other")
    accept_steps(fake_tracker)
    assert fake_tracker.get_steps() == []
    fake_tracker.init()
    assert fake_tracker.get_step()["name"] == "ours"


def test_concurrent_processes_deliver_the_spool_once(fake_tracker):
    reject_steps(fake_tracker)
    ids = [record_step(output="x" * 500).id for _ in range(6000)]
    runtab.init()
    accept_steps(fake_tracker)
    fake_tracker.run_script(
        "import os, runtab; child = os.fork(); runtab.init(); runtab.flush(60); child and os.wait()"
    )
    assert sorted(step["id"] for step in fake_tracker.get_ended_steps()) == sorted(ids)


def test_full_spool_stays_bounded_and_keeps_paid_steps(fake_tracker, monkeypatch):
    monkeypatch.setattr(spool, "MAX_BYTES", 1_000_000)
    reject_steps(fake_tracker)
    for _ in range(20):
        for number in range(200):
            record_step(output="x" * 5000, paid=number % 10 == 0)
        runtab.flush(0)
        assert get_spool_size(fake_tracker) <= spool.MAX_BYTES
    runtab.init()  # the counts must outlive the process too
    accept_steps(fake_tracker)
    fake_tracker.init()
    assert len(fake_tracker.get_steps("model")) == 400
    assert 0 < get_drop_counts(fake_tracker)["steps", "no_room"] == 3600 - len(fake_tracker.get_ended_steps("tool"))
    assert get_drop_counts(fake_tracker)["content", "no_room"] == 4000 - sum(
        "output" in step for step in fake_tracker.get_ended_steps()
    )


def test_full_queue_stays_bounded_and_keeps_paid_steps(unattached_fake_tracker, monkeypatch, tmp_path, caplog):
    for name, size in {
        "MAX_CONTENT_BYTES": 50_000,
        "MAX_FREE_STEP_BYTES": 200_000,
        "WAKEUP_CONTENT_BYTES": 50_000 // 8,
        "WAKEUP_STEP_BYTES": 200_000 // 8,
        "MAX_PAID_STEP_BYTES": 500_000,
        "MAX_BATCH_STEPS": 20,
    }.items():
        monkeypatch.setattr(exporter, name, size)
    monkeypatch.setattr(buffer, "MAX_BUFFER_BYTES", 1000)
    monkeypatch.setattr(buffer, "MAX_BATCH_STEPS", 20)  # the buffer takes one more batch while another is in flight
    (tmp_path / "file").touch()
    unattached_fake_tracker.init(spool_dir=tmp_path / "file")
    reject_steps(unattached_fake_tracker)
    record_step(output="x" * 5000)
    assert runtab.flush(0) == 1
    for number in range(2000):
        record_step(output="x" * 5000, paid=number % 10 == 0)
    assert runtab.flush(0) < 1000
    accept_steps(unattached_fake_tracker)
    assert len(unattached_fake_tracker.get_steps("model")) == 200
    assert (
        0
        < get_drop_counts(unattached_fake_tracker)["steps", "no_room"]
        == 1801 - len(unattached_fake_tracker.get_ended_steps("tool"))
    )
    assert sum("cannot write its spool" in line for line in caplog.messages) == 1


def test_corrupt_spool_file_loses_only_its_corrupt_steps(fake_tracker):
    reject_steps(fake_tracker)
    for name in "abc":
        record_step(name)
    directory = Path(get_client().config.project_directory)
    runtab.init()
    spool_file = max(directory.glob("*.jsonl"), key=lambda path: path.read_bytes().count(b'"name":"c"'))
    assert directory.stat().st_mode & 0o777 == 0o700
    assert spool_file.stat().st_mode & 0o777 == 0o600
    spool_file.write_bytes(spool_file.read_bytes()[:-20])
    (newer := directory / spool_file.name.replace(".v1.", ".v2.")).write_text("a later release's")
    accept_steps(fake_tracker)
    fake_tracker.init()
    assert len(fake_tracker.get_steps()) == 2
    assert get_drop_counts(fake_tracker) == {("steps", "unreadable"): 1}
    assert newer.exists() is True
