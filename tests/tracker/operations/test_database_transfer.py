"""Copies whole installs with the real commands."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.support.install import populate_project
from tests.support.services import wait_until
from tests.support.steps import make_agent_step, make_model_step
from tests.support.tracker import Tracker
from tracker.operations.backup import write_export

pytestmark = pytest.mark.slow


@pytest.mark.django_db(transaction=True)
def test_export_imports_into_the_other_database(project, postgres, receiver, settings, tmp_path):
    api = populate_project(project, receiver.url)
    file = tmp_path / "all.jsonl.gz"
    write_export(file, lambda *_: None)
    target = Tracker(tmp_path / "target", database_url="" if settings.ON_POSTGRES else postgres.create_database())
    target.run_command("import", file)

    with target:
        source_headers = {"Authorization": f"Bearer {api.key}"}
        for path in ("/usage?group_by=day", "/usage?group_by=user", "/members"):
            assert target.api.get(path, headers=source_headers).json() == api.client.get(f"/api/v1{path}").json()
        # Sequences are restored, so a new budget does not reuse the id of the deleted one.
        budget_fields = {"period": "week", "limit_usd": "1"}
        assert target.post("/budgets", budget_fields)["id"] == api.post("/budgets", budget_fields)["id"]
        assert target.post("/steps", {"steps": [make_model_step()]})["accepted"] == 1
        target.verify()
        wait_until(lambda: receiver.alerts)  # the outbox was imported too


@pytest.mark.cluster
def test_backup_under_load_is_a_consistent_snapshot(tracker, tmp_path):
    acknowledged = []
    stopping = threading.Event()

    def send_steps():
        while not stopping.wait(0.02) and len(acknowledged) < 3000:
            run = make_agent_step(input="hello")
            acknowledged.append(tracker.post("/steps", {"steps": [run, make_model_step(run)]}))

    tracker.post("/budgets", {"period": "day", "limit_usd": "1000"})
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(send_steps)
        try:
            min_call_count = wait_until(lambda: len(acknowledged))
            backup_path = tracker.run_command("backup", tmp_path).stdout.strip()
        finally:
            stopping.set()
        sending.result()

    restored = Tracker(tmp_path / "restored")
    if backup_path.endswith(".sqlite3"):
        os.mkdir(restored.env["RUNTAB_DATA_DIR"])
        shutil.copy(backup_path, f"{restored.env['RUNTAB_DATA_DIR']}/runtab.sqlite3")
    else:
        restored.run_command("import", backup_path)
    with restored:
        restored.verify()
        usage = httpx2.get(f"{restored.url}/api/v1/usage", headers=tracker.api.headers, trust_env=False).json()
        assert min_call_count <= usage["totals"]["model_calls"] <= len(acknowledged)
