"""Starts an erasure, and advances it through its stages.

A stage works in short transactions, and is safe to repeat or to run concurrently. So a request advances an erasure for
as long as it can wait, and a job finishes one that takes longer or whose process has died.
"""

import secrets
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from django.core.exceptions import ValidationError

from runtab.core.names import normalize_name
from tracker.accounts.models import Project
from tracker.audit.actions import Action
from tracker.audit.log import record_action
from tracker.common.timestamps import SECOND_US, now_us
from tracker.db.transactions import write_transaction
from tracker.operations import deleted_bytes, retention
from tracker.operations.erasure import history, references, tags
from tracker.operations.models import Erasure

REQUEST_TIMEOUT_S = 20
JOB_DELAY_US = 30 * SECOND_US  # until then, the request that started an erasure may be advancing it

# Each returns whether it has more work. Budgets are renamed before spend moves to the pseudonym, so that they count
# it. References are renamed again at the end, because workers may have added some in the meantime.
_STAGES: tuple[Callable[[Erasure], bool], ...] = (
    tags.select_ambiguous_tags,
    references.rename_references,
    history.rename_tag_batch,
    history.rename_conversations,
    history.rename_run_batch,
    history.merge_deltas,
    references.rename_references,
)


class ErasureResult(NamedTuple):
    pseudonym: str | None  # None if the project has no such end user
    run_count: int
    is_finished: bool


def erase_end_user(project_id: int, user: str, actor: str) -> ErasureResult:
    """Erase `user`, or continue their erasure. If it is not finished in `REQUEST_TIMEOUT_S`, a job finishes it."""
    user = normalize_name(user)
    if not user:
        raise ValidationError("`user` must name an end user.")
    run_count = len(retention.find_user_run_ids(project_id, user))
    defaults = {"pseudonym": f"erased-{secrets.token_hex(6)}", "actor": actor, "created_us": now_us()}
    with write_transaction():
        erasure, _ = Erasure.objects.get_or_create(project_id=project_id, user=user, defaults=defaults)
    deadline_s = monotonic() + REQUEST_TIMEOUT_S
    while _advance_erasure(erasure):
        if monotonic() > deadline_s:
            return ErasureResult(erasure.pseudonym, run_count, is_finished=False)
    return ErasureResult(erasure.pseudonym if erasure.has_matches else None, run_count, is_finished=True)


def advance_erasures() -> bool:
    """Advance each erasure that no request is waiting for. Return whether more work may remain."""
    erasures = Erasure.objects.filter(created_us__lte=now_us() - JOB_DELAY_US, project__in=Project.objects.all())
    return sum(map(_advance_erasure, erasures)) > 0


def _advance_erasure(erasure: Erasure) -> bool:
    """Run the current stage once, or finish the erasure. Return whether more work remains."""
    stored_erasure = Erasure.objects.filter(id=erasure.id)
    if erasure.stage < len(_STAGES):
        if not _STAGES[erasure.stage](erasure):
            erasure.stage += 1
            with write_transaction():
                stored_erasure.update(stage=erasure.stage)
        return True
    with write_transaction():
        erasure.has_matches |= stored_erasure.filter(has_matches=True).exists()
        deleted_count, _ = stored_erasure.delete()
        if deleted_count and erasure.has_matches:
            summary = f"erased an end user, whose spend is shown as {erasure.pseudonym}"
            record_action(erasure.project_id, erasure.actor, Action.END_USER_ERASED, summary)
    deleted_bytes.purge_deleted_bytes()
    return False
