"""Moves stored steps and runs to another end user, tag or conversation. Each function is one transaction."""

from collections.abc import Callable, Collection

from django.db.models import Q

from runtab.core.tags import decode_tags, format_tags
from tracker.accounts.project_lock import lock_ledger
from tracker.budgets.models import Counter
from tracker.db import bulk
from tracker.ledger.unit_of_work import UnitOfWork
from tracker.runs.models import RunUser, Step


def rename_user_in_steps(project_id: int, step_ids: Collection[int], user: str, new_user: str) -> None:
    """Move those of the steps that belong to `user`, with their spend in counters and rollups, to `new_user`."""
    with lock_ledger(project_id) as project:
        unit_of_work = UnitOfWork(project)
        for step in unit_of_work.select_steps(("id",), [(step_id,) for step_id in step_ids]):
            if step.user == user:
                unit_of_work.mark_dirty(step)
                step.user = new_user
        unit_of_work.save(project)
        _skip_alert_evaluation(project_id, Q(user__in=[user, new_user]))


def rename_tags_in_steps(project_id: int, step_ids: Collection[int], rename: Callable[[str], str]) -> None:
    """Apply `rename` to the encoded tags of the steps, and move their spend in counters and rollups."""
    with lock_ledger(project_id) as project:
        unit_of_work = UnitOfWork(project)
        changed_tags: set[str] = set()
        for step in unit_of_work.select_steps(("id",), [(step_id,) for step_id in step_ids]):
            unit_of_work.mark_dirty(step)
            old_tags = format_tags(decode_tags(step.tags))
            step.tags = rename(step.tags)
            step.own_tags = rename(step.own_tags)
            changed_tags |= set(old_tags) ^ set(format_tags(decode_tags(step.tags)))
        unit_of_work.save(project)
        _skip_alert_evaluation(project_id, Q(tag__in=changed_tags))


def rename_labels(project_id: int, run_ids: Collection[int], rename: Callable[[str], str]) -> None:
    """Apply `rename` to the encoded labels of the runs."""
    with lock_ledger(project_id) as project:
        unit_of_work = UnitOfWork(project)
        unit_of_work.load_runs(run_ids)
        for run in unit_of_work.runs.values():
            run.labels = rename(run.labels)
        unit_of_work.save(project)


def rename_user_in_runs(project_id: int, run_ids: Collection[int], user: str, new_user: str) -> int:
    """Rename `user` in those of the runs in which they have no step left, and return the number of those runs."""
    with lock_ledger(project_id) as project:
        remaining_steps = Step.objects.filter(run_id__in=run_ids, user=user)
        run_ids = set(run_ids) - set(remaining_steps.values_list("run_id", flat=True))
        unit_of_work = UnitOfWork(project)
        unit_of_work.load_runs(run_ids)
        for run in unit_of_work.runs.values():
            if run.user == user:
                run.user = new_user
        run_users = RunUser.objects.filter(project_id=project_id, user=user, run_id__in=run_ids)
        for run_id in run_users.values_list("run_id", flat=True):
            unit_of_work.runs[run_id].other_users = {new_user}
        run_users.delete()
        unit_of_work.save(project)
    return len(run_ids)


def set_conversation(project_id: int, run_ids: Collection[int], conversation: str) -> None:
    with lock_ledger(project_id) as project:
        unit_of_work = UnitOfWork(project)
        unit_of_work.load_runs(run_ids)
        for run in unit_of_work.runs.values():
            run.conversation = conversation
        unit_of_work.save(project)


def _skip_alert_evaluation(project_id: int, scope: Q) -> None:
    """Mark the changed counters that match `scope` as evaluated. Spend that has only moved must raise no alert."""
    changed_counters = Counter.objects.filter(scope, unevaluated_change_count__gt=0)
    counter_ids = [
        counter_id
        for counter_id, counter_project_id in changed_counters.values_list("id", "budget__project_id")
        if counter_project_id == project_id
    ]
    bulk.update_rows(Counter, ("unevaluated_change_count",), [(0, counter_id) for counter_id in counter_ids])
