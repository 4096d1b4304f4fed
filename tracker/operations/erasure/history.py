"""The stages of an erasure that change runs and steps. The ledger moves their spend to the pseudonym."""

from collections.abc import Collection
from itertools import batched

from tracker.accounts.project_lock import lock_ledger
from tracker.ledger import renaming
from tracker.operations import retention
from tracker.operations.erasure.mentions import MentionReplacer
from tracker.operations.erasure.tags import TagReplacer
from tracker.operations.models import Erasure
from tracker.runs.labels import LabelSetField
from tracker.runs.models import Run, Step
from tracker.usage.models import UsageDelta
from tracker.usage.rollups import merge_pending_deltas

RUN_BATCH_SIZE = 100
STEP_BATCH_SIZE = 250
MAX_TAGGED_RUNS = 1000  # for each search, which scans the labels of the project's runs


def rename_conversations(erasure: Erasure) -> bool:
    """Rename each conversation of the end user whose name contains their id, such as `chat-ada`."""
    project_id = erasure.project_id
    replacer = MentionReplacer(erasure)
    user_runs = Run.objects.filter(project_id=project_id, user=erasure.user)
    for name in set(user_runs.values_list("conversation", flat=True)):
        if (new_name := replacer.replace_in_name(name)) != name:
            runs = Run.objects.filter(project_id=project_id, conversation=name).exclude(conversation="")
            for run_ids in batched(list(runs.values_list("id", flat=True)), RUN_BATCH_SIZE, strict=False):
                renaming.set_conversation(project_id, run_ids, new_name)
    return False


def rename_tag_batch(erasure: Erasure) -> bool:
    """Rename the end user's tags in some of the runs that have one, whoever those belong to."""
    project_id = erasure.project_id
    replacer = TagReplacer(erasure)
    if not replacer.may_match:
        return False
    tagged_run_ids = _find_tagged_run_ids(erasure, replacer)
    for run_ids in batched(tagged_run_ids, RUN_BATCH_SIZE, strict=False):
        erasure.record_match()
        _delete_messages_that_mention_user(erasure, run_ids)
        step_ids = _find_tagged_steps(erasure, replacer, run_ids)
        for step_id_batch in batched(step_ids, STEP_BATCH_SIZE, strict=False):
            renaming.rename_tags_in_steps(project_id, step_id_batch, replacer.replace_in_encoded_tags)
        with lock_ledger(project_id):  # a run that has received another step keeps its label, for the next search
            unfinished_run_ids = _find_tagged_steps(erasure, replacer, run_ids).values()
            renaming.rename_labels(project_id, set(run_ids) - set(unfinished_run_ids), replacer.replace_in_labels)
    return bool(tagged_run_ids)


def rename_run_batch(erasure: Erasure) -> bool:
    """Delete the end user's content in one batch of runs, and then rename them there."""
    project_id = erasure.project_id
    user = erasure.user
    run_ids = retention.find_user_run_ids(project_id, user, RUN_BATCH_SIZE)
    if not run_ids:
        return False
    erasure.record_match()
    # Selected first, so that a step that arrives after the content is deleted is left for the next batch.
    step_ids = list(Step.objects.filter(run_id__in=run_ids, user=user).values_list("id", flat=True))
    retention.delete_user_content(project_id, user, run_ids)
    _delete_messages_that_mention_user(erasure, run_ids)
    for step_id_batch in batched(step_ids, STEP_BATCH_SIZE, strict=False):
        renaming.rename_user_in_steps(project_id, step_id_batch, user, erasure.pseudonym)
    renamed_count = renaming.rename_user_in_runs(project_id, run_ids, user, erasure.pseudonym)
    return len(run_ids) == RUN_BATCH_SIZE or renamed_count < len(run_ids)


def merge_deltas(erasure: Erasure) -> bool:
    """Merge the deltas that subtract the end user's spend, which deletes their rollups."""
    merge_pending_deltas()
    deltas = UsageDelta.objects.filter(project_id=erasure.project_id)
    replacer = TagReplacer(erasure)
    tag_sets = deltas.filter(tags__contains=erasure.user).values_list("tags", flat=True).distinct()
    return deltas.filter(user=erasure.user).exists() or any(
        replacer.replace_in_encoded_tags(tags) != tags for tags in tag_sets
    )


def _find_tagged_run_ids(erasure: Erasure, replacer: TagReplacer) -> list[int]:
    runs = Run.objects.filter(project_id=erasure.project_id)
    labeled_runs = runs.filter(labels__contains=erasure.user).values_list("id", "labels")
    if run_ids := [
        run_id for run_id, labels in labeled_runs.iterator() if replacer.replace_in_labels(labels) != labels
    ]:
        return run_ids[:MAX_TAGGED_RUNS]
    full_run_ids = list(runs.filter(LabelSetField.build_full_filter("labels")).values_list("id", flat=True))
    return [run_id for run_id in full_run_ids if _find_tagged_steps(erasure, replacer, [run_id])]


def _find_tagged_steps(erasure: Erasure, replacer: TagReplacer, run_ids: Collection[int]) -> dict[int, int]:
    """Return the run id of each step that has a tag of the end user, by step id."""
    steps = Step.objects.filter(run_id__in=run_ids, tags__contains=erasure.user)
    return {
        step_id: run_id
        for step_id, run_id, tags in steps.values_list("id", "run_id", "tags")
        if replacer.replace_in_encoded_tags(tags) != tags
    }


def _delete_messages_that_mention_user(erasure: Erasure, run_ids: Collection[int]) -> None:
    """In a shared run, the ancestors of a rejected call have its message, which can name the end user's budget."""
    replacer = MentionReplacer(erasure)
    steps = Step.objects.filter(run_id__in=run_ids, error_message__contains=erasure.user)
    step_ids = [
        step_id for step_id, message in steps.values_list("id", "error_message") if replacer.is_mentioned_in(message)
    ]
    for step_id_batch in batched(step_ids, STEP_BATCH_SIZE, strict=False):
        retention.delete_error_messages(erasure.project_id, Step.objects.filter(id__in=step_id_batch))
