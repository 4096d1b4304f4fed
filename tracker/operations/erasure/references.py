"""The stage of an erasure that replaces the end user's id in every table other than runs and steps."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from itertools import batched
from typing import Any

import orjson
from django.db.models import Model, Q, QuerySet, TextField
from django.db.models.functions import Cast

from runtab.core.budget import EACH
from runtab.core.tags import decode_tags
from tracker.accounts.models import ApiKey
from tracker.accounts.project_lock import LockedProject, lock_project, lock_project_for_policy_change
from tracker.alerts import redaction
from tracker.alerts.models import Alert, Message, Occurrence
from tracker.alerts.outbox import replace_unprintable
from tracker.audit.models import AuditEntry
from tracker.budgets import counter_staging, counters
from tracker.budgets.models import Approval, Budget, BudgetVersion, Counter, Hold, OldestWaiter, PublishedContext
from tracker.operations.erasure.mentions import MentionReplacer
from tracker.operations.erasure.tags import TagReplacer
from tracker.operations.models import Erasure
from tracker.runs.models import Conversation
from tracker.runs.totals import TOTALS_COLUMNS
from tracker.statements import lines
from tracker.statements.models import Statement
from tracker.usage.cuboids import CUBOIDS
from tracker.usage.models import Rollup, TagValue
from tracker.usage.row_source import TAG_PREFIX
from tracker.usage.tags import find_wide_keys, get_registered_key

ROW_BATCH_SIZE = 50

type Changes = Mapping[str, Any]  # new values, by field name
type Lock = Callable[[int], AbstractContextManager[LockedProject]]


def rename_references(erasure: Erasure) -> bool:
    renamer = _ReferenceRenamer(erasure)
    renamer.rename_in_policy()
    renamer.rename_in_records()
    renamer.rename_in_usage()
    renamer.delete_empty_rows()
    return False


class _ReferenceRenamer:
    def __init__(self, erasure: Erasure) -> None:
        self.erasure = erasure
        self.project_id = erasure.project_id
        self.user = erasure.user
        self.pseudonym = erasure.pseudonym
        self.mentions = MentionReplacer(erasure)
        self.tags = TagReplacer(erasure)
        self.renamed_phrases: dict[str, str] = {}

    def rename_in_policy(self) -> None:
        """Rename the end user in everything that admits calls."""
        own = Q(project_id=self.project_id)
        lock = lock_project_for_policy_change
        if self.user != EACH:  # as a budget's scope, that is a pattern
            self._rename_budgets()
            versions = BudgetVersion.objects.filter(budget__project_id=self.project_id)
            self._rewrite_rows(versions, "values", lambda row: {"values": self._rename_in_dict(row.values)}, lock)
        self._rewrite_rows(ApiKey.objects.filter(own), "bound_user bound_tags", self._rewrite_key, lock)
        self._rewrite_rows(Approval.objects.filter(own), "user call_user tag", self._rewrite_approval, lock)
        self._rewrite_rows(Hold.objects.filter(own), "user tags step_json", self._rewrite_hold, lock)
        self._rewrite_rows(
            PublishedContext.objects.filter(own),
            "context_json",
            lambda row: {"context_json": self._rename_in_json(row.context_json)},
        )

    def rename_in_records(self) -> None:
        """Rename the end user in alerts, the delivery log, the audit log, statements and conversations."""
        own = Q(project_id=self.project_id)
        with lock_project(self.project_id) as project:
            redaction.discard_running_evaluations(project)
        self._rewrite_rows(Alert.objects.filter(own), "title group_title detail dedup_key facts", self._rewrite_alert)
        self._rewrite_rows(Occurrence.objects.filter(own), "title dedup_key facts", self._rewrite_alert)
        messages = Message.objects.filter(channel__project_id=self.project_id)
        self._rewrite_rows(messages, "title", lambda row: {"title": self._rename_in_text(row.title)})
        entries = AuditEntry.objects.filter(own)
        self._rewrite_rows(entries, "summary", lambda row: {"summary": self._rename_in_text(row.summary)})
        statements = Statement.objects.filter(own, Q(group_by__contains="user") | Q(group_by__contains="tag:"))
        # A statement's lines are cached for one policy version.
        self._rewrite_rows(statements, "lines_json", self._rewrite_statement, lock_project_for_policy_change, 1)
        conversations = Conversation.objects.filter(own, user=self.user)
        self._rewrite_rows(conversations, "user", lambda _: {"user": self.pseudonym})

    def rename_in_usage(self) -> None:
        """Rename the end user's tags in the register of tags, and in the rollups that no delta reaches."""
        if not self.tags.may_match:
            return
        own = Q(project_id=self.project_id)
        tag_values = TagValue.objects.filter(own)
        for row_id, key, value in list(tag_values.filter(value__contains=self.user).values_list("id", "key", "value")):
            if (new_value := self.tags.replace_in_value(key, value)) != value:
                with lock_project_for_policy_change(self.project_id):  # the register is cached for one policy version
                    tag_values.filter(key=key, value=new_value).exclude(id=row_id).delete()
                    tag_values.filter(id=row_id).update(value=new_value)
        narrow_cuboid_ids = [cuboid.id for cuboid in CUBOIDS if "wide_tags" not in cuboid.fields]
        rewrite = partial(self._rewrite_rollup, find_wide_keys(self.project_id))
        for text in self.erasure.ambiguous_tags or [self.user]:
            rollups = Rollup.objects.filter(own, cuboid__in=narrow_cuboid_ids, tags__contains=text)
            self._rewrite_rows(rollups, "tags", rewrite)

    def delete_empty_rows(self) -> None:
        """Delete the counters that are empty or that no budget uses, and the waiters, which polling adds again."""
        own = Q(budget__project_id=self.project_id)
        tags = self._find_tags(Counter.objects.filter(own))
        user_counters = Counter.objects.filter(own, Q(user=self.user) | Q(tag__in=tags))
        for rows in (
            user_counters.filter(**dict.fromkeys(TOTALS_COLUMNS, 0)),
            user_counters.filter(budget__in=counter_staging.find_unused_owners()),
            OldestWaiter.objects.filter(own, partition_key__contains=orjson.dumps(self.user).decode().strip('"')),
        ):
            for row_ids in batched(list(rows.values_list("id", flat=True)), ROW_BATCH_SIZE, strict=False):
                with lock_project(self.project_id):
                    rows.filter(id__in=row_ids).delete()

    def _rewrite_rows[Row: Model](
        self,
        rows: QuerySet[Row],
        searched_fields: str,
        rewrite: Callable[[Row], Changes],
        lock: Lock = lock_project,
        batch_size: int = ROW_BATCH_SIZE,
    ) -> None:
        """Scan `rows` without a lock, and apply `rewrite` to those that have the id in one of `searched_fields`."""
        json_spellings = (json.dumps(self.user, ensure_ascii=is_ascii)[1:-1] for is_ascii in (False, True))
        spellings = {self.user, replace_unprintable(self.user), *json_spellings}
        texts = {f"{name}_text": Cast(name, TextField()) for name in searched_fields.split()}
        lookups = [(f"{alias}__contains", spelling) for alias in texts for spelling in spellings]
        row_ids = list(rows.alias(**texts).filter(Q(*lookups, _connector=Q.OR)).values_list("pk", flat=True))
        for id_batch in batched(row_ids, batch_size, strict=False):
            with lock(self.project_id):
                for row in rows.filter(pk__in=id_batch):
                    changes = {name: value for name, value in rewrite(row).items() if value != getattr(row, name)}
                    if changes:
                        rows.filter(pk=row.pk).update(**changes)
                        self.erasure.record_match()

    def _find_tags(self, rows: QuerySet[Budget] | QuerySet[Counter]) -> list[str]:
        """Return the end user's tags among the `tag` columns of `rows`."""
        tags = rows.filter(tag__contains=self.user).values_list("tag", flat=True).distinct()
        return [tag for tag in tags if self.tags.replace_in_tag(tag) != tag]

    def _rename_budgets(self) -> None:
        budgets = Budget.with_deleted.filter(project_id=self.project_id)
        budgets = budgets.filter(Q(user=self.user) | Q(tag__in=self._find_tags(budgets)))
        for budget_id in list(budgets.values_list("id", flat=True)):
            with lock_project_for_policy_change(self.project_id) as project:
                for budget in budgets.filter(id=budget_id):
                    budget.user = self._rename_user(budget.user)
                    budget.tag = self.tags.replace_in_tag(budget.tag)
                    budget.name = self._rename_object(budget.name, Budget)
                    budget.save(update_fields=["user", "tag", "name"])
                    if not budget.deleted_at:
                        counters.rebuild_counters(project, budget)
                    self.erasure.record_match()

    def _rewrite_key(self, key: ApiKey) -> Changes:
        user = self._rename_user(key.bound_user)
        tags = self.tags.replace_in_encoded_tags(key.bound_tags)
        if (user, tags) == (key.bound_user, key.bound_tags):
            return {}
        return {"bound_user": user, "bound_tags": tags, "name": self._rename_object(key.name, ApiKey)}

    def _rewrite_approval(self, approval: Approval) -> Changes:
        return {
            "user": self._rename_user(approval.user),
            "call_user": self._rename_user(approval.call_user),
            "tag": self.tags.replace_in_tag(approval.tag),
        }

    def _rewrite_hold(self, hold: Hold) -> Changes:
        return {
            "user": self._rename_user(hold.user),
            "tags": self.tags.replace_in_encoded_tags(hold.tags),
            "step_json": self._rename_in_json(hold.step_json),
        }

    def _rewrite_rollup(self, wide_keys: frozenset[str], rollup: Rollup) -> Changes:
        """A row that has a wide key is from before that key became wide. No delta is merged into it, or looks it up."""
        tags = self.tags.replace_in_encoded_tags(rollup.tags)
        is_frozen = not wide_keys.isdisjoint(map(get_registered_key, decode_tags(rollup.tags)))
        return {"tags": tags, "key_hash": 0} if is_frozen and tags != rollup.tags else {}

    def _rewrite_statement(self, statement: Statement) -> Changes:
        """The pseudonym already has a line if the statement was issued during the erasure."""
        addends_by_keys: defaultdict[lines.Keys, list[lines.Amounts]] = defaultdict(list)
        for keys, amounts in lines.decode_lines(statement.lines_json).items():
            addends_by_keys[self._rename_in_keys(keys, statement.group_by)].append(amounts)
        amounts_by_keys = {keys: lines.sum_amounts(addends) for keys, addends in addends_by_keys.items()}
        return {"lines_json": lines.encode_lines(amounts_by_keys)}

    def _rewrite_alert(self, alert: Alert | Occurrence) -> Changes:
        facts = self._rename_in_dict(alert.facts)
        detail = alert.detail if isinstance(alert, Alert) else ""
        if "lines" in facts:  # of a statement or a digest
            old_keys = [tuple(line["keys"]) for line in facts["lines"]]
            new_keys = [self._rename_in_keys(keys, facts["group_by"]) for keys in old_keys]
            facts["lines"] = [{**line, "keys": list(keys)} for line, keys in zip(facts["lines"], new_keys, strict=True)]
            for old, new in zip(old_keys, new_keys, strict=True):
                old_label, new_label = (replace_unprintable(lines.format_keys(keys)) for keys in (old, new))
                detail = f"\n{detail}".replace(f"\n{old_label}: ", f"\n{new_label}: ")[1:]
        changes = {
            "title": self._rename_in_text(alert.title),
            "facts": facts,
            "dedup_key": redaction.rename_in_dedup_key(alert, self.user, self.pseudonym, facts.get("tag", "")),
        }
        if isinstance(alert, Alert):
            changes |= {"detail": self._rename_in_text(detail), "group_title": self._rename_in_text(alert.group_title)}
        return changes

    def _rename_user(self, user: str) -> str:
        return self.pseudonym if user == self.user else user

    def _rename_object(self, name: str, model: type[Budget | ApiKey]) -> str:
        new_name = self.mentions.replace_in_name(name)[: model._meta.get_field("name").max_length]
        if new_name != name:
            # Sentences quote a budget's name in parentheses, and a key's before its prefix.
            template = "({})" if model is Budget else "key {} ("
            self.renamed_phrases[template.format(name)] = template.format(new_name)
        return new_name

    def _rename_in_text(self, text: str) -> str:
        for phrase, new_phrase in self.renamed_phrases.items():
            text = text.replace(phrase, new_phrase)
        return self.mentions.replace_in_sentence(text)

    def _rename_in_dict(self, values: dict[str, Any]) -> dict[str, Any]:
        renamed = {**values, "user": self.pseudonym} if values.get("user") == self.user else {**values}
        if tag := values.get("tag"):
            renamed["tag"] = self.tags.replace_in_tag(tag)
        if tags := values.get("tags"):
            renamed["tags"] = list(map(self.tags.replace_in_tag, tags))
        return renamed

    def _rename_in_json(self, text: str) -> str:
        values = orjson.loads(text)
        renamed = self._rename_in_dict(values)
        return text if renamed == values else orjson.dumps(renamed).decode()

    def _rename_in_keys(self, keys: lines.Keys, group_by: str) -> lines.Keys:
        return tuple(map(self._rename_group_key, group_by.split(","), keys, strict=True))

    def _rename_group_key(self, dimension: str, key: str) -> str:
        if dimension.startswith(TAG_PREFIX):
            return self.tags.replace_in_value(dimension.removeprefix(TAG_PREFIX), key)
        return self._rename_user(key) if dimension == "user" else key
