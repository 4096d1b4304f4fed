"""Builds the web application, for `runtab serve` or for any WSGI server."""

import threading
from collections.abc import Iterable
from io import BytesIO
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from django.core.handlers.wsgi import WSGIHandler
from django.urls import get_resolver

from tracker.budgets.server_heartbeat import run_heartbeat_loop
from tracker.ingest.process_pool import ingest_pool
from tracker.ingest.request_body import MAX_BODY_BYTES
from tracker.server.cache_warmer import run_warmer_loop
from tracker.server.rsgi import RsgiAdapter

_start_lock = threading.Lock()  # acquired once, and never released


def create_rsgi_application() -> RsgiAdapter:
    """Return the application of `runtab serve`, which may start a child process for large batches."""
    ingest_pool.enable()
    application = create_application()
    _start_threads()  # a request on a fast path does not reach the WSGI application
    return RsgiAdapter(application)


def create_application() -> WSGIApplication:
    """Return the WSGI application."""
    handler = WSGIHandler()
    _ = get_resolver().url_patterns  # imports the views, which would otherwise delay the first request

    def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        # Started by the first request, because a thread started at import would not survive a pre-fork server's fork.
        _start_threads()
        if not environ.get("CONTENT_LENGTH") and environ["REQUEST_METHOD"] in ("POST", "PUT", "PATCH"):
            _buffer_chunked_body(environ)
        return handler(environ, start_response)

    return application


def _start_threads() -> None:
    """Start the web process's background threads, unless they are running."""
    if _start_lock.acquire(blocking=False):
        threading.Thread(target=run_heartbeat_loop, name="server-heartbeat", daemon=True).start()
        threading.Thread(target=run_warmer_loop, name="cache-warmer", daemon=True).start()


def _buffer_chunked_body(environ: WSGIEnvironment) -> None:
    """Read the body and set its length. Node sends no Content-Length, and Django would read such a body as empty."""
    body = environ["wsgi.input"].read(MAX_BODY_BYTES + 1)
    environ["wsgi.input"] = BytesIO(body)
    environ["CONTENT_LENGTH"] = str(len(body))
