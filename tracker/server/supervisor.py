"""`runtab serve`. This process only supervises its children, and saves memory by never loading Django."""

import argparse
import multiprocessing
import os
import socket
import sys
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from granian import Granian
from granian.constants import Interfaces
from granian.log import LogLevels

from tracker import config
from tracker.server import process_entrypoints

SHUTDOWN_TIMEOUT_S = 15
RESTART_CHECK_INTERVAL_S = 1
# By default, glibc returns the memory of each batch to the kernel, and the next batch takes a page fault for each page.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(4 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(16 * 2**20)}


def build_argument_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"runtab {command}", description=description)
    parser.add_argument("--host", default=config.DEFAULT_HOST)
    parser.add_argument("--port", type=int, default=config.DEFAULT_PORT)
    return parser


def main(argv: list[str]) -> None:
    parser = build_argument_parser("serve", "Start the tracker.")
    parser.add_argument("--workers", type=int, default=1, help="web processes")
    options = parser.parse_args(argv)
    if options.workers < 1:
        parser.error(f"--workers must be at least 1, got {options.workers}")
    run_server(options.host, options.port, options.workers)


def run_server(
    host: str, port: int, workers: int = 1, prepare_path: str = "tracker.server.startup.prepare_server"
) -> None:
    """Run the function at `prepare_path` in a child process, then serve until a signal stops the server.

    Without Redis, that child then runs the jobs, as the embedded worker.
    """
    address = _resolve_unused_address(host, port)
    # Child processes take all their settings from the environment, and this default depends on the options.
    os.environ["RUNTAB_PUBLIC_URL"] = config.get_public_url(host, port)
    for name, value in MALLOC_ENVIRONMENT.items():
        os.environ.setdefault(name, value)

    has_embedded_worker = not config.get_redis_url()
    child = _run_preparation(prepare_path, has_embedded_worker)

    server = Granian(
        "tracker.wsgi:application",
        address=address,
        port=port,
        interface=Interfaces.RSGI,
        workers=workers,
        backpressure=16_384,  # the limit on open connections, of which every agent process keeps a few
        websockets=False,
        log_level=LogLevels.error,
        respawn_failed_workers=True,
        workers_kill_timeout=SHUTDOWN_TIMEOUT_S,
    )
    if has_embedded_worker:
        server.on_shutdown(_SupervisedProcess(child, process_entrypoints.run_embedded_worker).stop)
    server.serve(target_loader=process_entrypoints.load_web_worker, wrap_loader=False)


def _run_preparation(prepare_path: str, has_embedded_worker: bool) -> BaseProcess:
    """Return a child process once it has run the function at `prepare_path`. If that fails, exit as the child did."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with sender:
        child = _start_process(process_entrypoints.run_preparation, prepare_path, sender, has_embedded_worker)
    try:
        with receiver:
            receiver.recv()
    except EOFError:
        child.join()
        sys.exit(child.exitcode or 1)
    if not has_embedded_worker:
        child.join()
    return child


class _SupervisedProcess:
    """Replaces `process` with one that runs `target` whenever it exits, until `stop` is called."""

    def __init__(self, process: BaseProcess, target: Callable[[], None]) -> None:
        self._target = target
        self._process = process
        self._stopping = threading.Event()
        self._monitor = threading.Thread(target=self._restart_on_exit, daemon=True)
        self._monitor.start()

    def stop(self) -> None:
        self._stopping.set()
        self._monitor.join()
        self._process.terminate()
        self._process.join(SHUTDOWN_TIMEOUT_S)
        self._process.kill()

    def _restart_on_exit(self) -> None:
        while not self._stopping.wait(RESTART_CHECK_INTERVAL_S):
            if not self._process.is_alive():
                self._process = _start_process(self._target)


def _start_process(target: Callable[..., None], *args: object) -> BaseProcess:
    process = multiprocessing.get_context("spawn").Process(target=target, args=args, daemon=True)
    process.start()
    return process


def _resolve_unused_address(host: str, port: int) -> str:
    """Return the IP address of `host`, or exit if `port` cannot be bound.

    Granian would share a port that is in use, and silently split the traffic with the other listener.
    """
    if not 0 < port < 65536:
        sys.exit(f"runtab cannot listen on port {port}: it must be from 1 to 65535")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server((host, port), family=family).close()
    except (OSError, UnicodeError) as error:
        sys.exit(f"runtab cannot listen on {host}:{port}: {error}")
    return str(address[0])
