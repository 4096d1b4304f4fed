"""The settings page for a project's name, time zone, content retention and content erasure."""

from django import forms
from django.contrib import messages
from django.http import HttpResponse, QueryDict
from django.shortcuts import redirect, render
from django.template.defaultfilters import pluralize
from django.views.decorators.http import require_POST

from tracker.accounts import projects
from tracker.accounts.forms import catch_validation_error
from tracker.accounts.models import Project
from tracker.accounts.projects import rename_project
from tracker.dashboard.decorators import PageRequest, project_view
from tracker.dashboard.forms.common import disable_fields
from tracker.dashboard.forms.editing import EditForm
from tracker.dashboard.forms.project import ContentDeletionForm, ErasureForm, ProjectForm, RetentionForm
from tracker.operations import project_settings, retention
from tracker.operations.deleted_bytes import is_vacuum_due
from tracker.operations.erasure.services import erase_end_user


@project_view
def project_edit(request: PageRequest) -> HttpResponse:
    if not request.POST:
        return _render_settings(request)
    form = _build_edit_form(ProjectForm, request.project.id, request.POST)
    if form.is_valid():
        with catch_validation_error(form), form.lock_for_save(request.project.id), catch_validation_error(form, "name"):
            rename_project(request.project.id, form.cleaned_data["name"], request.user.username)
            project_settings.set_time_zone(request.project.id, form.cleaned_data["time_zone"], request.user.username)
            return _redirect_with_message(request, "The project is saved.")
    return _render_settings(request, project_form=form)


@project_view
@require_POST
def retention_edit(request: PageRequest) -> HttpResponse:
    form = _build_edit_form(RetentionForm, request.project.id, request.POST)
    if form.is_valid():
        days = form.cleaned_data["retention_days"]
        with catch_validation_error(form), form.lock_for_save(request.project.id):
            projects.set_retention(request.project.id, days, request.user.username)
            duration = f"for {days:,} day{pluralize(days)}" if days else "permanently"
            return _redirect_with_message(request, f"Content is kept {duration}.")
    return _render_settings(request, retention_form=form)


@project_view
@require_POST
def content_erase(request: PageRequest) -> HttpResponse:
    form = ContentDeletionForm(request.POST)
    if form.is_valid():
        with catch_validation_error(form):
            if run_count := retention.delete_content(
                request.project.id, request.user.get_username(), **form.cleaned_data
            ):
                message = f"Deleted the content from {run_count:,} run{pluralize(run_count)}."
                return _redirect_with_message(request, message)
            form.add_error(None, "No run matches, so nothing was deleted. Names are case-sensitive.")
    return _render_settings(request, content_deletion_form=form)


@project_view
@require_POST
def end_user_erase(request: PageRequest) -> HttpResponse:
    form = ErasureForm(request.POST)
    if form.is_valid():
        result = erase_end_user(request.project.id, form.cleaned_data["end_user"], request.user.get_username())
        if result.pseudonym:
            state = "is erased" if result.is_finished else "is being erased"
            return _redirect_with_message(request, f"The end user {state}. Their spend is shown as {result.pseudonym}.")
        form.add_error("end_user", "No end user has this id, so nothing was erased. Ids are case-sensitive.")
    return _render_settings(request, erasure_form=form)


def _build_edit_form(form_class: type[EditForm], project_id: int, data: QueryDict | None = None) -> EditForm:
    """Return a form that edits the project's columns with the names of its fields."""
    return form_class(data, lambda: dict(Project.objects.values(*form_class.base_fields).get(id=project_id)))


def _render_settings(request: PageRequest, **bound_forms: forms.Form) -> HttpResponse:
    """Render the page's forms. Each of `bound_forms` replaces the unbound form of the same name."""
    project = request.project
    forms_by_name = {
        "project_form": _build_edit_form(ProjectForm, project.id),
        "retention_form": _build_edit_form(RetentionForm, project.id),
        "content_deletion_form": ContentDeletionForm(),
        "erasure_form": ErasureForm(),
        **bound_forms,
    }
    if not request.is_admin:
        for form in forms_by_name.values():
            disable_fields(form)
    storage = {"content_size": retention.get_content_size(project.id), "is_vacuum_due": is_vacuum_due()}
    return render(request, "settings/project.html", {**forms_by_name, **storage})


def _redirect_with_message(request: PageRequest, message: str) -> HttpResponse:
    messages.success(request, message)
    return redirect("settings", request.project.id)
