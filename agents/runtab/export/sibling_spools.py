"""Finds the spool directories of the project's other keys, so that replacing a key strands no steps."""

import math
import os
from contextlib import suppress
from time import monotonic

from runtab.export.drop_counter import DropCounter
from runtab.export.spool import Spool
from runtab.internal_errors import logger
from runtab.transport import Transport

SCAN_INTERVAL_S = 30


class SiblingSpools:
    def __init__(self, own_spool: Spool, transport: Transport, drop_counter: DropCounter) -> None:
        self._own_spool = own_spool
        self._transport = transport
        self._drop_counter = drop_counter
        self._pending_spools: list[Spool] = []
        self._scanned_at = -math.inf
        self._logged_directories: set[str] = set()

    def get_pending_spools(self) -> list[Spool]:
        """Return the list of spools to send, from which the caller removes each one that it has finished."""
        if not self._pending_spools and monotonic() > self._scanned_at + SCAN_INTERVAL_S:
            self._pending_spools = self._find_project_spools()
            self._scanned_at = monotonic()
        return self._pending_spools

    def _find_project_spools(self) -> list[Spool]:
        """Return the sibling spools that have steps for this tracker, under a key that it lists for this project."""
        own_owner = self._own_spool.owner
        spool_by_fingerprint = {}
        for spool in self._list_siblings():
            owner = spool.read_owner()
            if owner is None:
                self._log_unknown_owner(spool)
            elif own_owner and owner.url == own_owner.url and spool.recover_and_list_files():
                spool_by_fingerprint[owner.key_fingerprint] = spool
        if not spool_by_fingerprint:
            return []
        status, body = self._transport.request("GET", "/key-fingerprints")
        fingerprints = body.get("results", []) if status == 200 and isinstance(body, dict) else []
        return [spool for fingerprint, spool in spool_by_fingerprint.items() if fingerprint in fingerprints]

    def _list_siblings(self) -> list[Spool]:
        own_directory = self._own_spool.directory
        with suppress(OSError), os.scandir(os.path.dirname(own_directory)) as entries:
            paths = [entry.path for entry in entries if entry.is_dir() and entry.path != own_directory]
            return [Spool(path, self._drop_counter) for path in paths]
        return []

    def _log_unknown_owner(self, spool: Spool) -> None:
        step_count = sum(file.step_count for file in spool.list_files())
        if step_count and spool.directory not in self._logged_directories:
            self._logged_directories.add(spool.directory)
            logger.warning(
                "runtab found %s unsent step(s) of an unknown key in %s. "
                "If they belong to this project, move that directory's .jsonl files to %s.",
                f"{step_count:,}",
                spool.directory,
                self._own_spool.directory,
            )
