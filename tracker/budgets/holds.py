"""Renews, releases and settles holds. The ledger settles a hold when its step arrives or when it expires."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from django.db.models import F, QuerySet

from runtab.core.protocol import HoldKey
from tracker.accounts.project_lock import LockedProject
from tracker.budgets.hold_lock import lock_hold_updates, lock_holds
from tracker.budgets.models import Hold
from tracker.common.timestamps import SECOND_US, now_us
from tracker.db import bulk
from tracker.db.transactions import write_transaction

_KEY_COLUMNS = ("project_id", "trace_id", "span_id")

# A trace id and a span id.
type StepKey = tuple[str, str]


class StoredHold(NamedTuple):
    """The columns of a hold that its step is settled with."""

    id: int
    trace_id: str
    span_id: str
    billed_us: int
    enclosing_agents: str
    user: str
    tags: str
    limit_ids: str


def renew_holds(project_id: int, keys: Sequence[HoldKey], ttl_s: int | None = None) -> list[HoldKey]:
    """Extend each hold by its TTL, which `ttl_s` replaces if set, and return the `keys` that have no hold."""
    ttl_us = ttl_s * SECOND_US if ttl_s else F("ttl_us")
    with lock_hold_updates(project_id):
        ids_by_key = _find_hold_ids(project_id, keys)
        _filter_unlocked_holds(ids_by_key.values()).update(ttl_us=ttl_us, expires_us=ttl_us + now_us())
    return [key for key in keys if (key["trace_id"], key["id"]) not in ids_by_key]


def release_holds(project_id: int, keys: Sequence[HoldKey]) -> None:
    """Delete the holds of calls that were never made, including any that is being granted. Nothing is charged."""
    with write_transaction(is_urgent=True), lock_holds(project_id), lock_hold_updates(project_id):
        _filter_unlocked_holds(_find_hold_ids(project_id, keys).values()).delete()


def find_holds(project_id: int, step_keys: Iterable[StepKey]) -> list[StoredHold]:
    """Return the holds that exist for `step_keys`."""
    hold_keys = {(project_id, trace_id, span_id) for trace_id, span_id in step_keys}
    return list(map(StoredHold._make, bulk.select_by_keys(Hold, StoredHold._fields, _KEY_COLUMNS, hold_keys)))


def delete_holds(project: LockedProject, holds: Iterable[StoredHold]) -> None:
    bulk.delete_rows(Hold, [hold.id for hold in holds])


def _find_hold_ids(project_id: int, keys: Sequence[HoldKey]) -> dict[StepKey, int]:
    hold_keys = {(project_id, key["trace_id"], key["id"]) for key in keys}
    rows = bulk.select_by_keys(Hold, ("id", "trace_id", "span_id"), _KEY_COLUMNS, hold_keys)
    return {(trace_id, span_id): hold_id for hold_id, trace_id, span_id in rows}


def _filter_unlocked_holds(hold_ids: Iterable[int]) -> QuerySet[Hold]:
    """Skip the holds that the ledger is deleting, because waiting for it could deadlock."""
    unlocked_holds = Hold.objects.filter(id__in=list(hold_ids)).select_for_update(skip_locked=True)
    return Hold.objects.filter(id__in=unlocked_holds.values("id"))
