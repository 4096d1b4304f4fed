"""Runs LiteLLM's proxy for comparison: on loopback, with no downloads, and in its fastest mode (no budgets)."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import orjson

from benchmarks.harness import create_temporary_directory
from benchmarks.http_client import HttpClient
from tests.support.services import find_free_port, wait_until

_MASTER_KEY = "sk-benchmark-3f9c2a7d5e1b4c68"
_LOCAL_DATA = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
_ENVIRONMENT = {f"LITELLM_LOCAL_{name}": "True" for name in _LOCAL_DATA} | {
    "LITELLM_RUST": "1",
    "LITELLM_LOG": "ERROR",
    "LITELLM_MASTER_KEY": _MASTER_KEY,
    "DO_NOT_TRACK": "1",
}


@contextmanager
def start_litellm(environment_path: Path, upstream_url: str) -> Iterator[HttpClient]:
    """Run the proxy in the virtual environment `environment_path`, with gpt-4o served by `upstream_url`."""
    port = find_free_port()
    parameters = {"model": "openai/gpt-4o", "api_base": f"{upstream_url}/v1", "api_key": "stand-in"}
    config = {"model_list": [{"model_name": "gpt-4o", "litellm_params": parameters}]}
    with create_temporary_directory() as directory, open(directory / "log", "w") as log_file:
        (directory / "config.yaml").write_bytes(orjson.dumps(config))
        server = subprocess.Popen(
            [environment_path.absolute() / "bin/litellm", "--config=config.yaml", "--host=127.0.0.1", f"--port={port}"],
            cwd=directory,
            env=os.environ | _ENVIRONMENT,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )

        def is_ready() -> bytes:
            if server.poll() is not None:
                raise RuntimeError(f"LiteLLM has exited:\n{(directory / 'log').read_text()[-2000:]}")
            return HttpClient(port, {}).send_request("/health/liveliness")

        try:
            wait_until(is_ready, timeout_s=180, every_s=0.5)
            yield HttpClient(port, {"Authorization": f"Bearer {_MASTER_KEY}"})
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()
