"""Applies a project's changed prices to its stored steps, in small transactions, so that ingest can continue."""

from itertools import batched

import orjson
from django.db.models import Max

from runtab.core.pricing.price_list import Price
from tracker.accounts.project_lock import ProjectState, get_project_state, lock_ledger, lock_project
from tracker.db import sql
from tracker.ledger.unit_of_work import UnitOfWork
from tracker.prices.models import Repricing
from tracker.prices.price_list_cache import get_price_list
from tracker.runs.models import Step

READ_BATCH_SIZE = 5000
WRITE_BATCH_SIZE = 250


def advance_repricings() -> bool:
    """Process one batch of step ids for each pending repricing. Return whether more work may remain."""
    repricings = list(Repricing.objects.select_related("project"))
    for repricing in repricings:
        _reprice_next_batch(repricing, get_project_state(repricing.project))
    return bool(repricings)


def _reprice_next_batch(repricing: Repricing, project: ProjectState) -> None:
    last_step_id = repricing.last_step_id or Step.objects.aggregate(max_id=Max("id", default=0))["max_id"]
    batch_end_id = min(repricing.done_step_id + READ_BATCH_SIZE, last_step_id)
    mispriced_ids = _find_mispriced_step_ids(project, repricing.done_step_id, batch_end_id)
    for step_ids in batched(mispriced_ids, WRITE_BATCH_SIZE, strict=False):
        with lock_ledger(project.id) as locked_project:
            unit_of_work = UnitOfWork(locked_project)
            for step in unit_of_work.select_steps(("id",), [(step_id,) for step_id in step_ids]):
                unit_of_work.mark_dirty(step)
            unit_of_work.save(locked_project, reprice=True)

    # If prices changed again meanwhile, a new row that starts from the first step has replaced this one, and is kept.
    with lock_project(project.id):
        same = Repricing.objects.filter(id=repricing.id, done_step_id__lte=batch_end_id)
        if batch_end_id < last_step_id:
            same.update(done_step_id=batch_end_id, last_step_id=last_step_id)
        else:
            same.delete()


def _find_mispriced_step_ids(project: ProjectState, after_id: int, last_id: int) -> list[int]:
    """Return the project's steps in the id range whose stored price differs from the current one."""
    prices = get_price_list(project)
    # The project is checked in Python, so that the query can use only the primary key.
    rows = sql.run_query(
        "SELECT id, project_id, COALESCE(NULLIF(preferred_call_json, ''), call_json), started_us, "
        "cost_nanos, price_source, priced_as, cache_saved_nanos, missing_json "
        "FROM runs_step WHERE id > %s AND id <= %s AND price_source NOT IN ('', 'stated')",
        [after_id, last_id],
    )
    step_ids = []
    for step_id, project_id, call_json, started_us, *price_columns, missing_json in rows:
        if project_id != project.id:
            continue
        stored_price = Price._make((*price_columns, tuple(orjson.loads(missing_json or "[]"))))
        if prices.calculate_price(orjson.loads(call_json or "{}"), started_us) != stored_price:
            step_ids.append(step_id)
    return step_ids
