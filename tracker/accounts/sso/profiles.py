"""Reads a user's identity from the claims of the provider, and maps it to roles."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError

from tracker.accounts.models import Member
from tracker.accounts.sso.errors import AccessDeniedError, ProviderError
from tracker.accounts.validators import clean_username
from tracker.oidc_config import OidcSettings, RoleRule

MAX_SUBJECT_LENGTH = 255  # the limit in OpenID Connect
MAX_NICKNAME_LENGTH = 50
# Printable ASCII with one `@`. Another value, like `admin`, could equal or normalize to someone else's username.
_EMAIL_ADDRESS = re.compile(r"[!-?A-~]+@[!-?A-~]+")

type Claims = Mapping[str, Any]


class Profile(NamedTuple):
    issuer: str
    subject: str
    display_name: str  # for messages; the user may have chosen it
    verified_email: str  # in lowercase; empty unless the provider vouches for it
    groups: frozenset[str]

    def get_email_username(self) -> str | None:
        """Return the verified email address, if it is a valid username."""
        with suppress(ValidationError):
            return clean_username(self.verified_email)
        return None

    def build_username(self) -> str:
        """Return the username of a new account.

        Without a verified address it ends in a hash, so that no user can take the name that an invitation will use.
        """
        nickname = re.sub(r"[^a-z0-9._-]", "", self.display_name.lower().partition("@")[0])[:MAX_NICKNAME_LENGTH]
        digest = hashlib.sha256(f"{self.issuer} {self.subject}".encode()).hexdigest()[:10]
        return self.get_email_username() or f"{nickname or 'user'}-{digest}"

    def get_role(self, rules: tuple[RoleRule, ...], project_name: str) -> str | None:
        """Return the highest role that `rules` give this user in a project, or None."""
        roles = {
            rule.role
            for rule in rules
            if rule.project_name.casefold() in ("", project_name.casefold()) and self._matches_rule(rule)
        }
        return next((role for role in (Member.Role.ADMIN, Member.Role.VIEWER) if role in roles), None)

    def _matches_rule(self, rule: RoleRule) -> bool:
        return rule.value in self.groups if rule.kind == "group" else self.verified_email.endswith(f"@{rule.value}")


def has_required_claims(claims: Claims, oidc: OidcSettings) -> bool:
    has_groups = _get_nested_claim(claims, oidc.groups_claim) is not None
    return "email" in claims and "email_verified" in claims and (has_groups or not oidc.uses_groups)


def parse_profile(id_claims: Claims, userinfo_claims: Claims, oidc: OidcSettings) -> Profile:
    """Return the profile in the claims of a validated ID token, and in any from the userinfo endpoint."""
    subject = id_claims["sub"]
    if not (isinstance(subject, str) and subject.isprintable() and 0 < len(subject) <= MAX_SUBJECT_LENGTH):
        raise ProviderError(f"The identity provider's `sub` claim must have 1 to {MAX_SUBJECT_LENGTH} characters.")
    claims = {**userinfo_claims, **id_claims}
    names = (claims.get("email"), claims.get("preferred_username"), claims.get("name"), subject)
    # An address and its verification must come from the same response.
    email_claims = next((source for source in (id_claims, userinfo_claims) if "email_verified" in source), claims)
    return Profile(
        issuer=oidc.issuer,
        subject=subject,
        display_name=next(name for name in names if name and isinstance(name, str) and name.isprintable()),
        verified_email=_get_verified_email(email_claims, oidc),
        groups=_get_groups(claims, oidc) if oidc.uses_groups else frozenset(),
    )


def _get_verified_email(claims: Claims, oidc: OidcSettings) -> str:
    email = claims.get("email")
    is_verified = str(claims.get("email_verified", oidc.trust_emails)).lower() == "true"  # Cognito sends a string
    return email.lower() if is_verified and isinstance(email, str) and _EMAIL_ADDRESS.fullmatch(email) else ""


def _get_groups(claims: Claims, oidc: OidcSettings) -> frozenset[str]:
    groups = _get_nested_claim(claims, oidc.groups_claim)
    if groups is None and oidc.groups_claim in claims.get("_claim_names", ()):
        raise AccessDeniedError(
            "You are in more groups than the identity provider puts in a token, so your role is unknown. "
            "Ask its administrator to send only the groups that are assigned to runtab."
        )
    return frozenset(group for group in (groups if isinstance(groups, list) else [groups]) if isinstance(group, str))


def _get_nested_claim(claims: Claims, name: str) -> Any:
    """Return the claim `name`, or None. A name that is not itself a claim is a path, like `realm_access.roles`."""
    if name in claims:
        return claims[name]
    parent_name, _, child_name = name.partition(".")
    parent = claims.get(parent_name)
    return _get_nested_claim(parent, child_name) if isinstance(parent, dict) else None
