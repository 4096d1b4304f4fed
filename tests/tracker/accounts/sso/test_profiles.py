import pytest

from tracker.accounts.sso.errors import SignInError
from tracker.accounts.sso.profiles import parse_profile
from tracker.oidc_config import OidcSettings, parse_role_rules

RULES = parse_role_rules("domain:@Example.com = Viewer; group:CN=Site Ops,DC=corp=admin,\ngroup:ml=admin:My project,")


def build_profile(id_claims, userinfo_claims=None, **options):
    oidc = OidcSettings("https://id.example.com", "runtab", "secret", RULES, **options)
    return parse_profile({"sub": "1", **id_claims}, userinfo_claims or {}, oidc)


@pytest.mark.parametrize(
    ("claims", "options", "expected_role"),
    [
        ({"email": "Ann@EXAMPLE.com", "email_verified": True}, {}, "viewer"),
        ({"email": "ann@example.com", "email_verified": "true"}, {}, "viewer"),
        ({"email": "ann@example.com", "email_verified": "false"}, {}, None),
        ({"email": "ann@example.com"}, {}, None),
        ({"email": "ann@example.com"}, {"trust_emails": True}, "viewer"),
        ({"email": "ann@example.com", "email_verified": False}, {"trust_emails": True}, None),
        ({"email": "ann@notexample.com", "email_verified": True}, {}, None),
        ({"email": "ann@example.com.example.org", "email_verified": True}, {}, None),
        ({"email": ["ann@example.com"], "email_verified": True}, {}, None),
        ({"email": "ann@example.com", "email_verified": True, "groups": ["CN=Site Ops,DC=corp"]}, {}, "admin"),
        ({"groups": "ml"}, {}, "admin"),
        ({"groups": "html"}, {}, None),
        ({"groups": [{"name": "ml"}, None]}, {}, None),
        ({"realm_access": {"roles": ["ml"]}}, {"groups_claim": "realm_access.roles"}, "admin"),
        ({"https://example.com/groups": ["ml"]}, {"groups_claim": "https://example.com/groups"}, "admin"),
    ],
)
def test_claims_map_to_the_highest_matching_role(claims, options, expected_role):
    assert build_profile(claims, **options).get_role(RULES, "My Project") == expected_role


def test_verification_applies_only_to_the_address_in_the_same_response():
    profile = build_profile({"email": "ceo@example.com"}, {"email": "eve@example.org", "email_verified": True})
    assert profile.verified_email == "eve@example.org"


@pytest.mark.parametrize("email", ["o'brien@example.com", "\N{KELVIN SIGN}im@example.com", "a" * 200 + "@example.com"])
def test_address_that_is_no_username_gets_a_generated_one(email):
    username = build_profile({"email": email, "email_verified": True}).build_username()
    assert "@" not in username
    assert len(username) < 100


@pytest.mark.parametrize(
    ("claims", "reason"), [({"_claim_names": {"groups": "src1"}}, "more groups"), ({"sub": ""}, "`sub` claim")]
)
def test_unusable_claims_are_rejected(claims, reason):
    with pytest.raises(SignInError, match=reason):
        build_profile(claims)


@pytest.mark.parametrize("email", ["admin", " ann@example.com", "eve@example.org@example.com", "@example.com"])
def test_verified_value_that_is_no_address_matches_no_account_or_rule(email):
    profile = build_profile({"email": email, "email_verified": True})
    assert profile.get_email_username() is None
    assert profile.get_role(RULES, "default") is None
