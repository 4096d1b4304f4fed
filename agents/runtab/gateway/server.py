"""Runs the gateway's application on uvicorn."""

import socket

import uvicorn

from runtab.gateway.app import Gateway
from runtab.gateway.upstream_sender import create_session
from runtab.gateway.upstreams import Upstream

KEEP_ALIVE_TIMEOUT_S = 120  # longer than clients keep an idle connection, so that none is closed as it is reused
SHUTDOWN_TIMEOUT_S = 20  # for the calls in flight


class GatewayServer(uvicorn.Server):
    """Serves until SIGINT or SIGTERM, or until `should_exit` is set."""

    def __init__(self, upstreams: dict[str, Upstream]) -> None:
        self._upstreams = upstreams
        config = uvicorn.Config(
            lambda: self._gateway,
            factory=True,
            interface="asgi3",
            http="h11",  # httptools drops the body of a request with `Upgrade: h2c`, which Java's client sends
            loop="asyncio",  # the same with and without the tracker, which installs uvloop
            ws="none",
            lifespan="off",
            access_log=False,  # a query can contain a key
            log_config=None,
            log_level="error",
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=KEEP_ALIVE_TIMEOUT_S,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_S,
        )
        super().__init__(config)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        async with create_session() as session:
            self._gateway = Gateway(self._upstreams, session)
            await super().serve(sockets)
