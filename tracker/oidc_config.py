"""The settings of single sign-on, which `config` reads from the environment."""

import re
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

CALLBACK_PATH = "/sso/callback"
DISCOVERY_PATH = "/.well-known/openid-configuration"

# A group's name can contain commas, spaces and equals signs, as an LDAP name does.
_RULE_SEPARATOR = re.compile(r"[,;\s]+(?=(?:group|domain):|$)", re.IGNORECASE)
_RULE = re.compile(r"(group|domain):\s*(\S.*?)\s*=\s*(admin|viewer)(?:\s*:\s*(.+))?", re.IGNORECASE)
_DOMAIN = re.compile(r"[a-z0-9-]+(\.[a-z0-9-]+)*")
_ASSIGNMENT = re.compile(r"=\s*(admin|viewer)\s*([,;]|$)", re.IGNORECASE)


class RoleRule(NamedTuple):
    """Gives `role` to the members of a group, or to the verified email addresses of a domain."""

    kind: str  # "group" or "domain"
    value: str
    role: str
    project_name: str  # empty for every project


@dataclass(frozen=True)
class OidcSettings:
    issuer: str  # without a trailing slash
    client_id: str
    client_secret: str = field(repr=False)
    role_rules: tuple[RoleRule, ...] = ()
    groups_claim: str = "groups"
    trust_emails: bool = False  # whether an email address with no `email_verified` claim counts as verified

    @property
    def uses_groups(self) -> bool:
        return any(rule.kind == "group" for rule in self.role_rules)


def parse_role_rules(text: str) -> tuple[RoleRule, ...]:
    """Parse the value of RUNTAB_OIDC_ROLES, or exit with a message that quotes the invalid rule."""
    return tuple(_parse_role_rule(rule_text) for rule_text in _RULE_SEPARATOR.split(text) if rule_text)


def _parse_role_rule(text: str) -> RoleRule:
    match = _RULE.fullmatch(text)
    # An assignment inside a name is a second rule that lacks its `group:` or `domain:`.
    if not match or _ASSIGNMENT.search(f"{match[2]},{match[4]}"):
        sys.exit(
            "Each rule in RUNTAB_OIDC_ROLES must be group:NAME=ROLE or domain:NAME=ROLE, where ROLE is admin or viewer "
            f"and may be followed by :PROJECT. Got {text!r}."
        )
    kind, value, role, project_name = match.groups(default="")
    if kind.lower() == "domain":
        value = value.lower().removeprefix("@")
        if not _DOMAIN.fullmatch(value):
            sys.exit(f"A domain in RUNTAB_OIDC_ROLES must be a whole name, like example.com. Got {value!r}.")
    return RoleRule(kind.lower(), value, role.lower(), project_name)
