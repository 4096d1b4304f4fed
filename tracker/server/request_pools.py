"""Separate threads and memory for holds, for ingest and for all other requests, so that none can starve another."""

from concurrent.futures import ThreadPoolExecutor

from tracker.ingest.native.exchanges.api import MAX_SMALL_HOLD_BYTES
from tracker.ingest.request_body import MAX_BODY_BYTES
from tracker.server.uploads import MemoryBudget

# Budgets fail closed, so every paid call depends on these paths.
_HOLD_PATH_PREFIXES = ("/api/v1/holds", "/api/v1/policy", "/api/v1/contexts", "/healthz")
_INGEST_PATH_PREFIXES = ("/v1/", "/api/v1/steps")


class RequestPool:
    """The capacity of one class of requests. Each thread starts on demand, and keeps one database connection."""

    def __init__(self, name: str, thread_count: int, memory: MemoryBudget) -> None:
        self.executor = ThreadPoolExecutor(thread_count, thread_name_prefix=name)
        self.memory = memory


class RequestPools:
    """The pools of one web process."""

    def __init__(self) -> None:
        hold_memory = MemoryBudget(capacity_bytes=32 * 2**20, max_body_bytes=MAX_SMALL_HOLD_BYTES)
        self._holds = RequestPool("holds", 4, hold_memory)
        self.ingest = RequestPool("ingest", 4, MemoryBudget(capacity_bytes=192 * 2**20, max_body_bytes=MAX_BODY_BYTES))
        self._pages = RequestPool("pages", 6, MemoryBudget(capacity_bytes=96 * 2**20, max_body_bytes=32 * 2**20))

    def select_pool(self, path: str, body_bytes: int | None = None) -> RequestPool:
        """Return the pool of a request. `body_bytes` is the decoded size of its body, if that is known."""
        if path == "/api/v1/holds/exchange" and (body_bytes is None or body_bytes > MAX_SMALL_HOLD_BYTES):
            return self.ingest
        if path.startswith(_HOLD_PATH_PREFIXES) or path == "/api/v1/key":  # the gateway checks keys with it
            return self._holds
        return self.ingest if path.startswith(_INGEST_PATH_PREFIXES) else self._pages
