from django.contrib.auth.models import User
from django.test import Client

from tests.support.accounts import choose_password, create_member, is_signed_in, log_in, make_signed_in_client
from tests.support.api import Api
from tests.support.pages import get_page_url
from tracker.accounts.login_tokens import create_owner_link
from tracker.accounts.models import Identity, Member, Project

ANN = {"email": "Ann@Example.com", "email_verified": True}


def get_roles(username="ann@example.com"):
    return dict(Member.objects.filter(user__username=username).values_list("project__name", "role"))


def get_token_data(link):
    return {"token": link.rpartition("/")[2]}


def test_without_rules_only_a_members_verified_address_is_admitted(identity_provider, api, client):
    link = api.post("/members", {"username": "ann@example.com"})["link"]
    for claims in (
        {"email": "eve@example.com", "email_verified": True, "groups": ["admin"]},
        {"email": "ann@example.com", "email_verified": False},
        {"email": "ann@example.com"},
        {"preferred_username": "ann@example.com"},
    ):
        response = identity_provider.sign_in("eve", client, **claims)
        assert response.status_code == 403
        assert "not a member of any project" in response.text
    assert not is_signed_in(client)
    assert User.objects.count() == 1

    assert identity_provider.sign_in("ann", client, **ANN).url == "/"
    assert is_signed_in(client)
    assert get_roles() == {"default": "viewer"}
    assert choose_password(link).status_code == 410


def test_account_follows_the_subject_and_not_the_address(identity_provider, project):
    create_member(project, "ann@example.com")
    create_member(project, "bob@example.com", "admin")
    identity_provider.sign_in("ann", **ANN)
    assert log_in("ann@example.com").status_code == 302

    client = Client()
    identity_provider.sign_in("ann", client, email="bob@example.com", email_verified=True)
    assert client.get("/password").context["user"].username == "ann@example.com"
    assert "belongs to another user" in identity_provider.sign_in("successor", **ANN).text

    Identity.objects.update(issuer="https://previous.example")
    assert identity_provider.sign_in("ann").status_code == 403
    assert identity_provider.sign_in("successor", **ANN).status_code == 302


def test_link_or_session_connects_an_account_without_an_address(identity_provider, api, project):
    link = api.post("/members", {"username": "ann", "role": "admin"})["link"]
    assert identity_provider.sign_in("ann", form_data=get_token_data(link)).url == "/"
    assert "no longer works" in Client().post("/sso/login", get_token_data(link)).text

    bob = make_signed_in_client(create_member(project, "bob"))
    assert "already has the account ann" in identity_provider.sign_in("ann", bob, form_data={}).text
    assert identity_provider.sign_in("stranger", bob).status_code == 403  # a GET connects nothing
    identity_provider.sign_in("bob", bob, form_data={})
    assert set(Identity.objects.values_list("user__username", "subject")) == {("ann", "ann"), ("bob", "bob")}
    assert identity_provider.sign_in("bob").status_code == 302


def test_admin_gets_no_link_to_an_account_that_uses_only_sso(identity_provider, api, project):
    identity_provider.configure(RUNTAB_OIDC_ROLES="domain:example.com=viewer")
    identity_provider.sign_in("ann", **ANN)
    response = api.request("post", f"/members/{project.members.get().id}/reset-password")
    assert "has no password to reset" in response.text

    other_project = Project.objects.create(name="other")
    create_member(other_project, "boss", "admin")
    boss = make_signed_in_client(create_member(project, "boss", "admin"))
    page = boss.post(get_page_url("members", other_project), {"username": "ann@example.com", "role": "viewer"})
    assert page.status_code == 302
    assert not User.objects.get(username="ann@example.com").login_tokens.exists()


def test_rules_give_and_withdraw_roles_at_each_sign_in(identity_provider, api, project, client):
    Project.objects.create(name="Search")
    identity_provider.configure(RUNTAB_OIDC_ROLES="group:staff=viewer, group:ops=admin, group:search=admin:search")
    identity_provider.sign_in("ann", client, **ANN, groups=["staff", "search"])
    assert get_roles() == {"default": "viewer", "Search": "admin"}

    identity_provider.sign_in("ann", **ANN, groups=["ops"])
    assert get_roles() == {"default": "admin", "Search": "admin"}
    for scope in ("admin", "read", "ingest"):
        client.post(get_page_url("keys", project), {"name": scope, "scope": scope})
    active_keys = project.keys.filter(created_by__isnull=False, revoked_at=None)

    identity_provider.sign_in("ann", **ANN, groups=["staff"])  # she is the last admin, and there is no owner
    assert get_roles() == {"default": "viewer", "Search": "viewer"}
    assert {key.name for key in active_keys.all()} == {"read", "ingest"}

    assert identity_provider.sign_in("ann", **ANN).status_code == 403
    assert not User.objects.exists()
    assert not is_signed_in(client)
    assert project.keys.filter(name__gt="", revoked_at=None).get().name == "ingest"
    assert [entry["summary"] for entry in api.get("/audit", category="members", actor="single sign-on")["results"]] == [
        "removed ann@example.com",
        "changed the role of ann@example.com from admin to viewer",
        "changed the role of ann@example.com from viewer to admin",
        "added ann@example.com with the viewer role",
    ]


def test_rule_raises_a_chosen_role_and_never_lowers_it(identity_provider, api, project):
    identity_provider.configure(RUNTAB_OIDC_ROLES="group:ops=admin, domain:example.com=viewer")
    create_member(project, "bob", "admin")
    member = create_member(project, "ann@example.com")
    inviters_session = make_signed_in_client(member)

    identity_provider.sign_in("ann", **ANN, groups=["ops"])
    assert get_roles() == {"default": "admin"}
    assert not is_signed_in(inviters_session)
    assert log_in("ann@example.com").status_code == 200
    assert "would restore that role" in api.request("patch", f"/members/{member.id}", {"role": "viewer"}).text

    identity_provider.sign_in("ann")
    assert get_roles() == {"default": "viewer"}
    api.patch(f"/members/{member.id}", {"role": "admin"})
    identity_provider.sign_in("ann", **ANN)
    assert get_roles() == {"default": "admin"}


def test_removal_warns_that_a_matching_rule_restores_the_membership(identity_provider, project):
    identity_provider.configure(RUNTAB_OIDC_ROLES="domain:example.com=viewer")
    identity_provider.sign_in("ann", **ANN)
    url = get_page_url("member_remove", project, project.members.get().id)
    page = make_signed_in_client(create_member(project, "bob", "admin")).post(url, follow=True)
    assert "makes them a member again" in page.text
    assert get_roles() == {}
    identity_provider.sign_in("ann", **ANN)
    assert get_roles() == {"default": "viewer"}


def test_unverified_address_does_not_become_a_username(identity_provider, project):
    identity_provider.configure(RUNTAB_OIDC_ROLES="group:staff=viewer")
    identity_provider.sign_in("eve", email="ceo@example.com", groups=["staff"])
    assert User.objects.get().username.startswith("ceo-")
    assert Api(project).post("/members", {"username": "ceo@example.com", "role": "admin"})["link"]


def test_owner_link_makes_an_owner_whom_rules_do_not_affect(identity_provider):
    identity_provider.configure(RUNTAB_OIDC_ROLES="group:staff=viewer")
    identity_provider.sign_in("ann", **ANN, groups=["staff"])
    identity_provider.sign_in("ann", form_data=get_token_data(create_owner_link()), **ANN)
    assert User.objects.get().is_superuser

    assert identity_provider.sign_in("ann", **ANN).status_code == 302
    assert get_roles() == {"default": "admin"}
