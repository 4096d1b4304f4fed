"""The page that deletes a project."""

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render

from tracker.accounts.actors import Actor
from tracker.accounts.forms import catch_validation_error
from tracker.dashboard.decorators import PageRequest, admin_view
from tracker.dashboard.forms.project import ProjectDeletionForm
from tracker.operations.project_deletion import delete_project


@admin_view
def project_delete(request: PageRequest) -> HttpResponse:
    form = ProjectDeletionForm(request.POST or None)
    if form.is_valid():
        with catch_validation_error(form, "name"):
            delete_project(request.project.id, form.cleaned_data["name"], Actor.from_user(request.user))
            messages.success(request, f"The project {request.project.name} is deleted.")
            return redirect("home")
    return render(request, "settings/project_delete.html", {"form": form})
