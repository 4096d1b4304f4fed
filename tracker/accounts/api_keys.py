"""Creates, revokes and authenticates API keys."""

import hashlib
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple
from zoneinfo import ZoneInfo

from django.core.exceptions import ValidationError
from django.db import OperationalError
from django.db.models import F, QuerySet
from django.http import HttpRequest
from django.utils import timezone
from ninja.errors import HttpError
from ninja.security import HttpBearer

from tracker.accounts.actors import OPERATOR, Actor
from tracker.accounts.key_binding import NO_BINDING, KeyBinding, clean_bound_name, clean_bound_tags
from tracker.accounts.models import ApiKey, Project
from tracker.accounts.project_lock import ProjectState
from tracker.accounts.validators import clean_label
from tracker.audit.actions import Action
from tracker.audit.log import record_action
from tracker.common.timestamps import MINUTE_US, now_us
from tracker.db import sql
from tracker.db.transactions import write_transaction

PREFIX_LENGTH = 10
LAST_USED_RESOLUTION_US = MINUTE_US
ACTIVE_KEY_SQL = "SELECT 1 FROM accounts_apikey WHERE id = %s AND revoked_at IS NULL"


class Caller(NamedTuple):
    """The project and scope of an authenticated key."""

    project: ProjectState
    key_id: int
    scope: str
    name: str  # the actor in the audit log
    binding: KeyBinding = NO_BINDING
    creator_id: int | None = None
    creator_name: str = ""

    @property
    def actor(self) -> Actor:
        return Actor(self.name, self.creator_id, is_operator=self.creator_name in ("", OPERATOR.name))


class ApiRequest(HttpRequest):
    """The type of a request that `ApiKeyAuth` has authenticated."""

    auth: Caller


class ApiKeyAuth(HttpBearer):
    """Accepts a bearer key that has `scope` or the admin scope."""

    def __init__(self, scope: str) -> None:
        super().__init__()
        self.scope = scope

    def authenticate(self, request: HttpRequest, token: str) -> Caller | None:
        return self.authenticate_token(token)

    def authenticate_token(self, token: str) -> Caller | None:
        """Return the caller, or None if the key is not valid. Raise a 403 HttpError if it has another scope."""
        caller = authenticate_key(token)
        if caller and caller.scope not in (self.scope, ApiKey.Scope.ADMIN):
            raise HttpError(403, f"This needs a key with the {self.scope} scope, not {caller.scope}.")
        return caller


ingest_key = ApiKeyAuth(ApiKey.Scope.INGEST)
read_key = ApiKeyAuth(ApiKey.Scope.READ)
admin_key = ApiKeyAuth(ApiKey.Scope.ADMIN)


def create_key(
    project: Project,
    scope: str,
    name: str = "",
    user: str = "",
    tags: Iterable[str] = (),
    agent: str = "",
    *,
    actor: Actor = OPERATOR,
) -> str:
    """Create a key that is bound to any `user`, `tags` and `agent`, and return its secret. Only its hash is stored."""
    name = clean_label(name)
    binding = KeyBinding(clean_bound_name("user", user), clean_bound_tags(tags), clean_bound_name("agent", agent))
    if any(binding) and scope != ApiKey.Scope.INGEST:
        raise ValidationError(
            f"Only an ingest key can be bound to an agent, an end user or tags, got the scope {scope}."
        )
    key = f"rt_{secrets.token_urlsafe(32)}"
    with write_transaction():
        stored_key = ApiKey.objects.create(
            project=project,
            scope=scope,
            name=name,
            prefix=key[:PREFIX_LENGTH],
            digest=hash_secret(key),
            bound_user=binding.user,
            bound_tags=binding.tags,
            bound_agent=binding.agent,
            creator_name=actor.name,
            created_by_id=actor.user_id,
        )
        record_action(project.id, actor.name, Action.KEY_CREATED, f"created {_describe_key(stored_key)}")
    return key


def get_project_keys(project_id: int) -> QuerySet[ApiKey]:
    """Return a project's keys: the active ones first, and the newest first."""
    return ApiKey.objects.filter(project_id=project_id).order_by(F("revoked_at").desc(nulls_first=True), "-id")


def revoke_key(key: ApiKey, actor: Actor = OPERATOR) -> None:
    with write_transaction():
        if ApiKey.objects.filter(id=key.id, revoked_at=None).update(revoked_at=timezone.now()):
            record_action(key.project_id, actor.name, Action.KEY_REVOKED, f"revoked {_describe_key(key)}")


def authenticate_key(key: str) -> Caller | None:
    """Return the caller that `key` identifies and record its use, or return None if it is unknown or revoked."""
    rows = sql.run_prepared_query(
        "SELECT k.id, k.scope, k.name, k.prefix, k.last_used_us, p.id, p.policy_version, p.time_zone, "
        "k.created_by_id, k.creator_name, k.bound_user, k.bound_tags, k.bound_agent "
        "FROM accounts_apikey k JOIN accounts_project p ON p.id = k.project_id "
        "WHERE k.digest = %s AND k.revoked_at IS NULL",
        [hash_secret(key.strip())],
    )
    if not rows:
        return None
    key_id, scope, name, prefix, last_used_us, project_id, policy_version, time_zone, *details = rows[0]
    creator_id, creator_name, *binding = details
    if now_us() - last_used_us > LAST_USED_RESOLUTION_US:
        # A full disk or a write lock timeout must not fail a read-only request.
        with suppress(OperationalError), write_transaction(is_urgent=True):
            ApiKey.objects.filter(id=key_id).update(last_used_us=now_us())
    return Caller(
        ProjectState(project_id, policy_version, ZoneInfo(time_zone)),
        key_id,
        scope,
        f"key {name or prefix}",
        KeyBinding(*binding),
        creator_id,
        creator_name,
    )


def queue_key_check(key_ids: Iterable[int]) -> Callable[[], bool]:
    """Queue a lookup of each key, and return a function that returns whether none has been revoked or deleted."""
    lookups = [sql.queue_query(ACTIVE_KEY_SQL, [key_id]) for key_id in key_ids]
    return lambda: all(get_rows() for get_rows in lookups)


def hash_secret(secret: str) -> str:
    """Hash an API key or a login token. Both have 256 random bits, so a slow password hash would add nothing."""
    return hashlib.sha256(secret.encode()).hexdigest()


def _describe_key(key: ApiKey) -> str:
    """Identify `key` as its page does. Two keys can have the same name, but not the same prefix."""
    return f"the {key.scope} key {key.name} ({key.prefix}…)" if key.name else f"the {key.scope} key {key.prefix}…"
