"""The ingest worker process."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.services import wait_until
from tests.support.steps import make_model_step
from tracker.ingest import process_pool

BATCH_SIZE = 200
CONCURRENT_REQUESTS = 4


def find_active_workers(tracker):
    """Return the child processes of the web process that have opened the database."""
    supervisor = psutil.Process(tracker.processes["web"].pid)
    workers = [worker for child in supervisor.children() for worker in child.children()]
    return [worker for worker in workers if any(file.path.endswith("-wal") for file in worker.open_files())]


def test_large_chunked_batches_are_offloaded_and_survive_the_workers_death(tracker):
    accepted_counts = []

    def post_batch(_):
        body = json.dumps({"steps": [make_model_step(input="x" * 500) for _ in range(BATCH_SIZE)]}).encode()
        response = tracker.api.post("/steps", content=iter([body[:20], body[20:]]))
        accepted_counts.append(response.json()["accepted"])

    def post_batches_and_find_workers():
        list(executor.map(post_batch, range(CONCURRENT_REQUESTS)))
        return find_active_workers(tracker)

    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as executor:
        [worker] = wait_until(post_batches_and_find_workers, timeout_s=90, every_s=0.3)

        # An HttpError that is raised in the worker becomes the response.
        response = tracker.api.post("/steps", json={"steps": [{}] * 30_000})
        assert response.status_code == 413
        assert "10,000 steps" in response.text

        pending_results = executor.map(post_batch, range(CONCURRENT_REQUESTS))
        worker.kill()
        list(pending_results)

    # A body that is too large for the web process starts a new worker, once the old one's death has been noticed.
    steps = [make_model_step(input="x" * 25_000) for _ in range(BATCH_SIZE)]
    wait_until(lambda: tracker.api.post("/steps", json={"steps": steps}).status_code == 200, timeout_s=90)
    accepted_counts.append(BATCH_SIZE)
    assert find_active_workers(tracker) not in ([], [worker])

    assert set(accepted_counts) == {BATCH_SIZE}
    assert tracker.get("/usage")["totals"]["model_calls"] == sum(accepted_counts)
    tracker.verify()


@pytest.mark.parametrize("path", ["/api/v1/steps", "/v1/traces"])
def test_large_body_gets_503_while_too_many_wait_for_the_worker_and_is_not_counted_as_dropped(api, monkeypatch, path):
    monkeypatch.setattr(process_pool.ingest_pool, "_is_enabled", True)
    monkeypatch.setattr(process_pool.ingest_pool, "_worker_only_slots", threading.Semaphore(0))
    body = b'{"steps": []}'
    response = api.client.post(path, body.ljust(process_pool.MAX_IN_PROCESS_BYTES + 1), "application/json")
    assert (response.status_code, response["Retry-After"]) == (503, "1")
    assert api.client.post(path, body.ljust(process_pool.MAX_IN_PROCESS_BYTES), "application/json").status_code == 200
    assert api.client.get("/api/v1/drops").json() == {"results": []}
