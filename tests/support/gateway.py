"""A real `runtab gateway`, run as a subprocess."""

import re
import subprocess
from contextlib import contextmanager
from typing import NamedTuple

from tests.support.tracker import BIN


class RunningGateway(NamedTuple):
    url: str
    process: subprocess.Popen


@contextmanager
def start_gateway(tracker, upstream_url, **env):
    """Run a gateway for `tracker`, with /openai, /anthropic and /gemini all forwarded to `upstream_url`."""
    options = [f"--upstream={name}={upstream_url}" for name in ("openai", "anthropic", "gemini")]
    tracker_env = {name: value for name, value in tracker.agent_env.items() if not name.endswith("_API_KEY")}
    with subprocess.Popen(
        [BIN / "runtab", "gateway", "--port=0", *options],
        env=tracker_env | {"RUNTAB_API_KEY": tracker.key, "no_proxy": "127.0.0.1"} | env,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            # It prints its URL once it listens. A request then waits until it serves.
            yield RunningGateway(re.search(r"http://\S+", process.stdout.readline())[0], process)
        finally:
            process.terminate()  # it sends its remaining steps, and exits
