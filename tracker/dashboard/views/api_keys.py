"""The settings page for API keys."""

from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from tracker.accounts.actors import Actor
from tracker.accounts.api_keys import create_key, get_project_keys, revoke_key
from tracker.accounts.forms import catch_validation_error
from tracker.dashboard.decorators import PageRequest, project_view
from tracker.dashboard.forms.project import ApiKeyForm


@project_view
@never_cache
def key_list(request: PageRequest) -> HttpResponse:
    """List the keys, or create one. A new key is in the POST response, since a redirect would have to store it."""
    form = ApiKeyForm(request.POST or None)
    new_key = None
    if form.is_valid():
        with catch_validation_error(form, "name"):
            new_key = create_key(request.project, **form.cleaned_data, actor=Actor.from_user(request.user))
            form = ApiKeyForm()
    context = {
        "keys": get_project_keys(request.project.id),
        "form": form,
        "new_key": new_key,
        "public_url": settings.PUBLIC_URL,
    }
    return render(request, "settings/keys.html", context)


@project_view
@require_POST
def key_revoke(request: PageRequest, key_id: int) -> HttpResponse:
    key = get_object_or_404(get_project_keys(request.project.id), id=key_id)
    revoke_key(key, Actor.from_user(request.user))
    messages.success(request, f"The key {key.name or key.prefix} is revoked.")
    return redirect("keys", request.project.id)
