"""The command line of `runtab gateway`."""

import argparse
import logging
import os
import signal
import socket
import sys
from contextlib import suppress
from importlib.util import find_spec

from runtab.client import get_client, init
from runtab.config import INTEGRATION_PATHS
from runtab.gateway.upstreams import build_upstreams

DEFAULT_PORT = 8741
DEFAULT_AGENT = "gateway"
# The gateway calls the interceptor itself, and keeps no tool calls between requests.
DISABLED_INTEGRATIONS = INTEGRATION_PATHS.keys() - {"atexit"}


def main(arguments: list[str]) -> None:
    parser = _build_parser()
    options = parser.parse_args(arguments)
    try:
        upstreams = build_upstreams(options.upstream, os.environ)
    except ValueError as error:
        parser.error(str(error))
    if not all(map(find_spec, ("aiohttp", "uvicorn"))):
        sys.exit("The gateway is not installed. Install runtab again with its extra: runtab[gateway]")
    if not os.environ.get("RUNTAB_API_KEY", "").strip():
        sys.exit("Set RUNTAB_API_KEY to an ingest key of the project, and RUNTAB_URL to its tracker.")

    from runtab.gateway.server import GatewayServer

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    os.environ.setdefault("RUNTAB_AGENT", DEFAULT_AGENT)
    try:
        init(capture_content=not options.no_content, disabled_integrations=DISABLED_INTEGRATIONS)
    except ValueError as error:
        sys.exit(str(error))
    if get_client().config.is_url_invalid:
        sys.exit("RUNTAB_URL must have the form http://host:port.")
    listener = _open_listener(options.host, options.port)
    _raise_open_file_limit()
    host = f"[{options.host}]" if ":" in options.host else options.host
    print(f"runtab gateway at http://{host}:{listener.getsockname()[1]}")
    for upstream in upstreams.values():
        key_note = ", with the provider key in the environment" if upstream.api_key else ""
        print(f"  /{upstream.name} -> {upstream.origin}{upstream.base_path}{key_note}", flush=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # uvicorn raises it again once it has shut down
    GatewayServer(upstreams).run([listener])


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "runtab gateway",
        description="Forward model calls to their providers, under the budgets of RUNTAB_API_KEY's project.",
    )
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help="default: %(default)s")
    parser.add_argument(
        "--upstream",
        action="append",
        default=[],
        metavar="NAME=URL",
        help="forward /NAME/... to URL; may be repeated, and adds to or replaces openai, anthropic and gemini",
    )
    parser.add_argument("--no-content", action="store_true", help="record no prompts or replies")
    return parser


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on {host}:{port}: {error}")
    # asyncio disables Nagle's algorithm only for a socket that states its protocol.
    return socket.socket(listener.family, listener.type, socket.IPPROTO_TCP, listener.detach())


def _raise_open_file_limit() -> None:
    """Each open stream has two sockets, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError, OSError):  # macOS reports an unlimited hard limit, and rejects it
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
