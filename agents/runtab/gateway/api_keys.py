"""Asks the tracker whether a caller's runtab key is valid, and caches the answer briefly."""

import asyncio
import re
from collections import OrderedDict
from time import monotonic
from typing import NamedTuple

import aiohttp

from runtab.config import Config
from runtab.gateway.errors import GatewayError

CACHE_TTL_S = 1  # a revoked key is refused after this long
OUTAGE_TTL_S = 3600  # how long after its last confirmation a key is accepted, while the tracker does not respond
REQUEST_TIMEOUT_S = 3
MAX_CACHED_KEYS = 10_000

_KEY_PATTERN = re.compile(r"rt_[\w-]{1,200}", re.ASCII)


class KeyIdentity(NamedTuple):
    """A key's project, and the attribution that it is bound to. An empty field is not bound."""

    project_id: int
    agent: str
    user: str
    tags: list[str]


class _CacheEntry(NamedTuple):
    identity: KeyIdentity
    confirmed_at: float
    expires_at: float


class KeyVerifier:
    def __init__(self, config: Config, session: aiohttp.ClientSession) -> None:
        self._url = f"{config.url}/api/v1/key"
        self._own_key = config.api_key
        self._session = session
        self._project_id: int | None = None  # of the gateway's own key
        self._cache: OrderedDict[str, _CacheEntry] = OrderedDict()  # only valid keys, so that others evict none
        self._lookups: dict[str, asyncio.Task[KeyIdentity | None]] = {}

    async def verify_key(self, key: str) -> KeyIdentity:
        """Return the identity of `key`. Raise GatewayError unless it may send steps to the gateway's project."""
        identity = await self._get_identity(key) if _KEY_PATTERN.fullmatch(key) else None
        if identity is None or identity.project_id != await self._get_project_id():
            message = "The runtab key is not an active ingest or admin key of this gateway's project."
            raise GatewayError(401, "invalid_runtab_key", message)
        return identity

    async def _get_project_id(self) -> int:
        if self._project_id is None:
            identity = await self._get_identity(self._own_key)
            if identity is None or identity.agent or identity.user:
                message = "The gateway's own RUNTAB_API_KEY must be an active ingest key, bound to no agent or user."
                raise GatewayError(503, "gateway_misconfigured", message)
            self._project_id = identity.project_id
        return self._project_id

    async def _get_identity(self, key: str) -> KeyIdentity | None:
        """Return None if the tracker rejects `key`. Concurrent requests with one key share one lookup."""
        entry = self._cache.get(key)
        if entry and monotonic() < entry.expires_at:
            return entry.identity
        if key not in self._lookups:
            self._lookups[key] = asyncio.create_task(self._refresh_identity(key))
            self._lookups[key].add_done_callback(lambda _: self._lookups.pop(key))
        return await asyncio.shield(self._lookups[key])

    async def _refresh_identity(self, key: str) -> KeyIdentity | None:
        try:
            identity = await self._fetch_identity(key)
            confirmed_at = monotonic()
        except (aiohttp.ClientError, TimeoutError, ValueError, KeyError) as error:
            entry = self._cache.get(key)
            if entry is None or monotonic() > entry.confirmed_at + OUTAGE_TTL_S:
                message = f"The gateway cannot check the runtab key with its tracker ({type(error).__name__})."
                raise GatewayError(503, "tracker_unavailable", message) from None
            identity = entry.identity
            confirmed_at = entry.confirmed_at
        self._cache.pop(key, None)
        if identity:
            self._cache[key] = _CacheEntry(identity, confirmed_at, monotonic() + CACHE_TTL_S)
            if len(self._cache) > MAX_CACHED_KEYS:
                self._cache.popitem(last=False)
        return identity

    async def _fetch_identity(self, key: str) -> KeyIdentity | None:
        async with self._session.get(
            self._url,
            headers={"authorization": f"Bearer {key}", "user-agent": "runtab"},
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_S),
        ) as response:
            if response.status in (401, 403):
                return None
            response.raise_for_status()
            body = await response.json()
        return KeyIdentity(project_id=body["project_id"], agent=body["agent"], user=body["user"], tags=body["tags"])
