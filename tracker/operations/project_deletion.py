"""Deletes a project. Its keys and members go at once, and a job then deletes its data in short transactions."""

import logging
import secrets
from datetime import timedelta
from functools import cache
from graphlib import TopologicalSorter
from itertools import batched
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import ForeignKey, QuerySet
from django.utils import timezone

from tracker.accounts import members
from tracker.accounts.actors import Actor
from tracker.accounts.models import Project
from tracker.accounts.project_lock import lock_ledger, lock_project_for_policy_change
from tracker.accounts.validators import clean_label
from tracker.db.transactions import write_transaction
from tracker.operations.deleted_bytes import request_log_truncation
from tracker.operations.transfer.format import ModelClass, get_exported_models, has_binary_column
from tracker.prices.models import Repricing

logger = logging.getLogger(__name__)

READ_BATCH_SIZE = 5000
DELETE_BATCH_SIZE = 250
BINARY_DELETE_BATCH_SIZE = 25  # for tables with a binary column, whose rows can be large
# The project's row outlives every request that was in flight, since such a request can still add rows.
GRACE_PERIOD = timedelta(minutes=10)
# Purged last, so that the alerts, reports and holds of a large project end at once.
LARGE_APP_LABELS = ("runs", "usage")


def delete_project(project_id: int, confirmed_name: str, actor: Actor) -> None:
    """End all access to a project, and schedule the deletion of its data. `confirmed_name` must be its name."""
    with lock_project_for_policy_change(project_id):
        projects = {project.id: project for project in Project.objects.order_by("id").select_for_update(no_key=True)}
        project = projects.pop(project_id, None)
        if project is None:
            return
        if clean_label(confirmed_name) != project.name:
            raise ValidationError(f"To delete this project, give its exact name: {project.name}")
        if not projects:
            raise ValidationError("This is the tracker's only project. Create another one first.")
        for member in members.get_project_members(project_id):
            members.delete_member(member, actor, revoked_scopes=())
        project.keys.all().delete()
        Repricing.objects.filter(project=project).delete()
        # The random name frees the real one for a new project.
        Project.objects.filter(id=project_id).update(deleted_at=timezone.now(), name=f"deleted {secrets.token_hex(16)}")
    logger.warning("%s deleted the project %r, whose id was %d.", actor.name, project.name, project_id)


def purge_deleted_projects() -> bool:
    """Delete one batch of the rows of a deleted project, or else its own row. Return whether more may remain."""
    for project in Project.all_objects.exclude(deleted_at=None):
        if _purge_batch(project.id):
            return True
        if project.deleted_at and project.deleted_at < timezone.now() - GRACE_PERIOD:
            with write_transaction():
                project.delete()
            request_log_truncation()
    return False


def _purge_batch(project_id: int) -> int:
    """Delete up to `READ_BATCH_SIZE` of the project's rows, and return their number."""
    deleted_count = 0
    for rows in _list_project_rows(project_id):
        row_ids = list(rows.values_list("pk", flat=True)[: READ_BATCH_SIZE - deleted_count])
        batch_size = BINARY_DELETE_BATCH_SIZE if has_binary_column(rows.model) else DELETE_BATCH_SIZE
        for batch_ids in batched(row_ids, batch_size, strict=False):
            with lock_ledger(project_id):
                rows.model._base_manager.filter(pk__in=batch_ids).delete()
        deleted_count += len(row_ids)
    return deleted_count


def _list_project_rows(project_id: int) -> list[QuerySet[Any]]:
    return [model._base_manager.filter(**{lookup: project_id}).order_by() for model, lookup in _get_lookups().items()]


@cache
def _get_lookups() -> dict[ModelClass, str]:
    """Return the lookup from each model that belongs to a project, to that project.

    A model precedes those that it refers to, so no deletion cascades to an unbounded number of rows.
    """
    foreign_keys_by_model = {
        model: [
            field
            for field in model._meta.concrete_fields
            if isinstance(field, ForeignKey) and field.related_model is not model
        ]
        for model in get_exported_models().values()
    }
    parents_by_model = {
        model: [field.related_model for field in fields] for model, fields in foreign_keys_by_model.items()
    }
    lookups: dict[Any, str] = {Project: "id"}
    for model in TopologicalSorter[Any](parents_by_model).static_order():
        candidates = [
            f"{field.name}__{lookups[field.related_model]}"
            for field in foreign_keys_by_model[model]
            if field.related_model in lookups and not field.null
        ]
        if candidates:
            lookups[model] = min(candidates, key=lambda lookup: lookup.count("__"))
    del lookups[Project]
    models = list(reversed(lookups))
    models.sort(key=lambda model: model._meta.app_label in LARGE_APP_LABELS)
    return {model: lookups[model] for model in models}
