"""The pages for login, passwords, single-use links and new projects."""

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import login, update_session_auth_hash
from django.contrib.auth import views as auth_views
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods

from tracker.accounts import forms, invitations, login_tokens, passwords
from tracker.accounts.api_keys import hash_secret
from tracker.accounts.backends import PASSWORD_BACKEND, PASSWORDLESS_BACKEND
from tracker.accounts.members import get_admin_project_ids
from tracker.accounts.models import LoginToken
from tracker.accounts.projects import create_project
from tracker.db.transactions import write_transaction

login_view = auth_views.LoginView.as_view(
    template_name="accounts/login.html", form_class=forms.LoginForm, extra_context={"has_accounts": User.objects.exists}
)
logout_view = login_not_required(auth_views.LogoutView.as_view())


class SignedInRequest(HttpRequest):
    """The type of a request that `LoginRequiredMiddleware` has let through."""

    user: User


def password_change(request: SignedInRequest) -> HttpResponse:
    if not passwords.can_use_password(request.user):
        return render(request, "accounts/no_password.html", status=403 if request.method == "POST" else 200)
    form = forms.ChangePasswordForm(request.user, request.POST or None)
    if not form.is_valid():
        return render(request, "accounts/password.html", {"form": form})
    user = form.save(commit=False)
    with write_transaction():
        passwords.save_password(user)
        update_session_auth_hash(request, user)
    messages.success(request, "Your password is changed, and your other sessions have ended.")
    return redirect("/")


def project_create(request: SignedInRequest) -> HttpResponse:
    if not get_admin_project_ids(request.user):
        raise PermissionDenied("Only an admin of some project can make another.")
    form = forms.NewProjectForm(request.POST or None)
    if form.is_valid():
        with forms.catch_validation_error(form, "name"):
            project = create_project(form.cleaned_data["name"], request.user)
            return redirect("overview", project.id)
    return render(request, "accounts/project_new.html", {"form": form})


@login_not_required
@never_cache
@require_http_methods(["GET", "POST"])
def token_login(request: HttpRequest, token: str) -> HttpResponse:
    """Log in with a single-use link, after a form if the link creates the owner or sets a password.

    Such a link is consumed by the POST, so that a chat client's link preview does not invalidate it. Its page
    also offers single sign-on, which is the only choice when passwords are off.
    """
    login_token = login_tokens.find_token(token)
    if login_token is None:
        return redirect("/") if login_tokens.was_used_in(request.session, token) else _render_link_expired(request)
    account = login_token.user
    if account and login_token.purpose == LoginToken.Purpose.SIGN_IN:
        if not login_tokens.consume_token(login_token):
            return _render_link_expired(request)
        return _log_in_and_redirect(request, account, login_token, PASSWORDLESS_BACKEND)

    data = request.POST if request.POST and settings.PASSWORD_LOGIN else None
    form = forms.ChoosePasswordForm(account, data) if account else forms.OwnerForm(data)
    if not form.is_valid():
        return render(request, "accounts/welcome.html", {"form": form, "account": account, "token": token})
    user = form.save(commit=False)  # password hashing is slow, so it runs before the write lock is taken
    with write_transaction():
        if not login_tokens.consume_token(login_token):
            return _render_link_expired(request)
        if account:
            passwords.save_password(user)
        else:
            user.save()
    return _log_in_and_redirect(request, user, login_token, PASSWORD_BACKEND)


@login_not_required
@never_cache
@require_http_methods(["GET", "POST"])
def join_project(request: HttpRequest, token: str) -> HttpResponse:
    """Accept a pending membership. That takes both its link and a session of its account."""
    member = invitations.find_pending_member(token)
    if member is None:
        return redirect("/") if login_tokens.was_used_in(request.session, token) else _render_link_expired(request)
    if request.method != "POST" or request.user != member.user:
        return render(request, "accounts/join.html", {"member": member})
    invitations.accept_invitation(member)
    login_tokens.mark_used_in(request.session, hash_secret(token))
    return redirect("overview", member.project_id)


def _log_in_and_redirect(request: HttpRequest, user: User, login_token: LoginToken, backend: str) -> HttpResponse:
    login(request, user, backend=backend)
    login_tokens.mark_used_in(request.session, login_token.digest)
    return redirect("/")


def _render_link_expired(request: HttpRequest) -> HttpResponse:
    return render(request, "accounts/link_expired.html", status=410)
