"""Views that decide on a paused call, stop a run and suspend an agent."""

from django.contrib import messages
from django.core.exceptions import BadRequest
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from tracker.budgets import approvals, controls
from tracker.budgets.models import Approval
from tracker.common.page_urls import build_agent_url
from tracker.dashboard.decorators import PageRequest, admin_view, project_view
from tracker.dashboard.forms.budgets import AgentControlForm, GrantForm
from tracker.runs.models import Run


@project_view
def approval_detail(request: PageRequest, approval_id: int) -> HttpResponse:
    """Show a paused call. A POST grants `amount` or, if it has a `deny` field, denies the call."""
    approval = get_object_or_404(request.project.approvals.select_related("budget", "version"), id=approval_id)
    budget = approval.requested_budget
    zone = request.project.zone
    minimum_grant = 0
    if approval.status == Approval.Status.PENDING:
        [minimum_grant] = approvals.compute_minimum_grants([approval], zone)
    form = GrantForm(request.POST or None, unit=budget.unit, initial_amount=max(budget.limit, minimum_grant))
    is_denied = "deny" in request.POST
    if is_denied or form.is_valid():
        granted_amount = None if is_denied else form.cleaned_data["amount"]
        try:
            approvals.decide_approval(approval, request.user.get_username(), granted_amount)
        except approvals.AlreadyDecidedError as error:
            messages.error(request, str(error))
        return redirect("approval", request.project.id, approval.id)
    context = {
        "approval": approval,
        "budget": budget,
        "form": form,
        "minimum_grant": minimum_grant,
        "is_undoable": approvals.is_undoable(approval, zone),
    }
    return render(request, "budgets/approval.html", context)


@admin_view
@require_POST
def approval_undo(request: PageRequest, approval_id: int) -> HttpResponse:
    approval = get_object_or_404(request.project.approvals, id=approval_id)
    try:
        approvals.undo_decision(approval, request.user.get_username())
    except approvals.AlreadyDecidedError as error:
        messages.error(request, str(error))
    return redirect("approval", request.project.id, approval.id)


@admin_view
@require_POST
def run_stop(request: PageRequest, trace_id: str) -> HttpResponse:
    run = get_object_or_404(Run.objects.filter_by_trace_ids(request.project.id, trace_id))
    controls.stop_run(run.project_id, run.trace_id, request.user.get_username())
    messages.success(request, "The run's next model or tool call will be refused.")
    return redirect("run", run.project_id, run.trace_id)


@admin_view
@require_POST
def agent_control(request: PageRequest) -> HttpResponse:
    """Set each of the agent's flags that the request includes."""
    form = AgentControlForm(request.POST)
    if not form.is_valid():
        raise BadRequest(f"Invalid parameters:\n{form.errors.as_text()}")
    project_id = request.project.id
    agent_name = form.cleaned_data["name"]
    actor = request.user.get_username()
    if "suspended" in request.POST:
        controls.suspend_agent(project_id, agent_name, actor, form.cleaned_data["suspended"])
    if "stop_loops" in request.POST:
        controls.set_stop_loops(project_id, agent_name, actor, form.cleaned_data["stop_loops"])
    return redirect(build_agent_url(project_id, agent_name))
