"""Runs MLflow for comparison, on loopback and without telemetry. It is the fastest peer that needs no Docker."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.harness import create_temporary_directory
from benchmarks.http_client import HttpClient
from tests.support.services import find_free_port, wait_until

_OFFLINE_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


class MlflowClient(HttpClient):
    def __init__(self, port: int) -> None:
        super().__init__(port, {"x-mlflow-experiment-id": "0"})

    def count_calls(self) -> int:
        """Return the number of model and tool spans in MLflow's metrics."""
        points = self._query_metric("span_count", aggregation="COUNT", dimension="span_type")
        return sum(int(point["values"]["COUNT"]) for point in points if point["dimensions"]["span_type"] != "AGENT")

    def query_cost_by_model(self) -> None:
        assert self._query_metric("total_cost", aggregation="SUM", dimension="span_model_name")

    def list_traces(self, count: int) -> None:
        location = {"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": {"experiment_id": "0"}}
        result = self.request_json("/api/3.0/mlflow/traces/search", {"locations": [location], "max_results": count})
        assert len(result["traces"]) == count

    def _query_metric(self, name: str, aggregation: str, dimension: str) -> Any:
        query = {
            "experiment_ids": ["0"],
            "view_type": "SPANS",
            "metric_name": name,
            "aggregations": [{"aggregation_type": aggregation}],
            "dimensions": [dimension],
        }
        return self.request_json("/api/3.0/mlflow/traces/metrics", query).get("data_points", [])


@contextmanager
def start_mlflow(executable: Path) -> Iterator[MlflowClient]:
    """Run an empty MLflow server with two workers, on SQLite."""
    port = find_free_port()
    arguments = f"server --host 127.0.0.1 --port {port} --workers 2 --backend-store-uri sqlite:///mlflow.db"
    with create_temporary_directory() as directory, open(directory / "log", "w") as log_file:
        server = subprocess.Popen(
            [executable, *arguments.split()],
            cwd=directory,
            env=os.environ | _OFFLINE_ENVIRONMENT,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )
        try:
            wait_until(lambda: MlflowClient(port).send_request("/health"), timeout_s=180, every_s=0.5)
            time.sleep(5)  # lets the second worker finish starting
            yield MlflowClient(port)
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()
