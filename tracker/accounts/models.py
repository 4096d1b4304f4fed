"""Projects, and the members, identities, API keys and login tokens that give access to them."""

import secrets
from zoneinfo import ZoneInfo

from django.conf import settings
from django.db import models

from tracker.accounts.key_binding import KeyBinding

DEFAULT_PROJECT = "default"


def new_version() -> str:
    """Return a random `Project.policy_version`. Migrations refer to this function by name."""
    return secrets.token_hex(8)


class ActiveProjectManager(models.Manager["Project"]):
    def get_queryset(self) -> models.QuerySet[Project]:
        return super().get_queryset().filter(deleted_at=None)


class Project(models.Model):
    """The unit of isolation: all data, keys and members belong to one project."""

    name = models.CharField(max_length=100, unique=True)
    time_zone = models.CharField(max_length=64, default="UTC")
    retention_days = models.PositiveIntegerField(null=True, blank=True, help_text="Empty keeps content permanently.")
    # Changes with any budget, price, stop or time zone. Caches and the SDK's policy are keyed on it.
    policy_version = models.CharField(max_length=16, default=new_version, editable=False)
    created_at = models.DateTimeField(auto_now_add=True)
    deleted_at = models.DateTimeField(null=True, blank=True)  # the row remains until its data is purged

    objects = ActiveProjectManager()
    all_objects = models.Manager()  # noqa: DJ012 (ruff takes it for a field)

    def __str__(self) -> str:
        return self.name

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.time_zone)


class AcceptedMemberManager(models.Manager["Member"]):
    def get_queryset(self) -> models.QuerySet[Member]:
        return super().get_queryset().filter(is_pending=False)


class Member(models.Model):
    """A user's role in one project."""

    class Role(models.TextChoices):
        ADMIN = "admin"
        VIEWER = "viewer"

    project = models.ForeignKey(Project, models.CASCADE, related_name="members")
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="memberships")
    role = models.CharField(max_length=10, choices=Role, default=Role.VIEWER)
    # Whether a rule of single sign-on gave `role`. When the rule stops matching, `fallback_role` applies: the one that
    # an admin chose. If that is empty, the membership ends.
    is_managed = models.BooleanField(default=False, db_default=False)
    fallback_role = models.CharField(max_length=10, choices=Role, blank=True, default="", db_default="")
    is_pending = models.BooleanField(default=False, db_default=False)  # it gives no access: see `invitations`

    objects = AcceptedMemberManager()
    with_pending = models.Manager["Member"]()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "user"], name="one_membership")]


class Identity(models.Model):
    """Links an account to a user of an OpenID Connect provider."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="identities", db_index=False)
    issuer = models.TextField()
    subject = models.TextField()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["issuer", "subject"], name="one_account_per_identity"),
            models.UniqueConstraint(fields=["user", "issuer"], name="one_identity_per_account"),
        ]


class ApiKey(models.Model):
    """An API key. Only its hash is stored, with a short prefix that identifies it in lists."""

    class Scope(models.TextChoices):
        INGEST = "ingest"
        READ = "read"
        ADMIN = "admin"

    project = models.ForeignKey(Project, models.CASCADE, related_name="keys")
    name = models.CharField(max_length=100, blank=True)
    scope = models.CharField(max_length=10, choices=Scope)
    prefix = models.CharField(max_length=12)
    digest = models.CharField(max_length=64, unique=True)
    bound_agent = models.TextField(blank=True, db_default="")
    bound_user = models.TextField(blank=True, db_default="")
    bound_tags = models.TextField(blank=True, db_default="")
    created_at = models.DateTimeField(auto_now_add=True)
    creator_name = models.TextField(blank=True, default="", db_default="")  # empty for a key from release 0.1.0
    # The account that created this key, directly or through other keys.
    created_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    last_used_us = models.BigIntegerField(default=0)
    revoked_at = models.DateTimeField(null=True, blank=True)

    @property
    def binding(self) -> KeyBinding:
        return KeyBinding(self.bound_user, self.bound_tags, self.bound_agent)


class LoginToken(models.Model):
    """The secret of a single-use link. Only its hash is stored."""

    class Purpose(models.TextChoices):
        CREATE_OWNER = "owner"
        SIGN_IN = "sign-in"
        CHOOSE_PASSWORD = "password"

    purpose = models.CharField(max_length=10, choices=Purpose)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, null=True, related_name="login_tokens")
    digest = models.CharField(max_length=64, unique=True)
    created_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, null=True, related_name="+")
    expires_at = models.DateTimeField()


class JoinToken(models.Model):
    """The secret of the link that accepts a pending membership. Only its hash is stored."""

    member = models.OneToOneField(Member, models.CASCADE, related_name="join_token")
    digest = models.CharField(max_length=64, unique=True)
    created_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, null=True, related_name="+")
    expires_at = models.DateTimeField()


class LinkIssuer(models.Model):
    """A member who was given a link to the account of `user`, and so may be able to sign in to it."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="link_issuers")
    # None if their account is deleted, or if they used a key that belongs to no member.
    issuer = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
