"""`runtab demo`. It uses a temporary data directory, so it never changes a real install."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

from runtab.testing import Provider
from tracker import ASSETS_DIR, config
from tracker.demo import ACCESS_FILE_NAME
from tracker.demo.provider_script import build_reply
from tracker.server.supervisor import build_argument_parser, run_server

EXAMPLES_DIR = ASSETS_DIR / "agents" / "examples"
EXAMPLE_INTERVAL_S = 15
REPLY_DELAY_S = 0.8


def main(argv: list[str]) -> None:
    parser = build_argument_parser("demo", "Start a tracker with sample history and live example agents.")
    options = parser.parse_args(argv)
    for name in [name for name in os.environ if name.startswith("RUNTAB_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory(prefix="runtab-demo-", ignore_cleanup_errors=True) as data_directory:
        os.environ["RUNTAB_DATA_DIR"] = data_directory
        threading.Thread(
            target=_run_examples, args=(Path(data_directory), options.host, options.port), daemon=True
        ).start()
        print("Making sample history...", flush=True)
        run_server(options.host, options.port, prepare_path="tracker.demo.seed.prepare_demo")


def _run_examples(data_directory: Path, host: str, port: int) -> None:
    """Wait for the server, print the login link, and then run the example agents repeatedly."""
    access_file = data_directory / ACCESS_FILE_NAME
    while not (access_file.exists() and _is_listening(host, port)):
        time.sleep(0.1)
    access = json.loads(access_file.read_text())
    print(f"\nThe demo is ready. This link signs you in:\n\n  {access['link']}\n\nPress Ctrl-C to end it.", flush=True)

    with Provider(partial(build_reply, delay_s=REPLY_DELAY_S)) as provider:
        tracker_env = {
            "RUNTAB_URL": config.get_public_url(host, port),
            "RUNTAB_API_KEY": access["key"],
            "RUNTAB_SPOOL_DIR": str(data_directory / "spool"),
            "no_proxy": "*",
        }
        env = os.environ | provider.env | tracker_env
        while True:
            for example in sorted(EXAMPLES_DIR.glob("*.py")):
                result = subprocess.run([sys.executable, example], env=env, capture_output=True, text=True)
                if result.returncode > 0:  # a negative code is a signal, such as the SIGINT of Ctrl-C
                    print(result.stderr, file=sys.stderr)
            time.sleep(EXAMPLE_INTERVAL_S)


def _is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True
