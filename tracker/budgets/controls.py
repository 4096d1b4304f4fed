"""Stops runs and suspends agents. `actor` is the name recorded in the audit log."""

from collections.abc import Mapping

from django.db.models import Exists, OuterRef, Q

from runtab.core.names import normalize_name
from tracker.accounts.project_lock import LockedProject, lock_project_for_policy_change
from tracker.audit.actions import Action
from tracker.audit.log import record_action
from tracker.budgets.models import Approval, StoppedRun
from tracker.budgets.policy import get_stops
from tracker.budgets.status import filter_running_runs
from tracker.common.timestamps import now_us
from tracker.runs.models import Agent, Run, Status, Step
from tracker.runs.services import set_agent_flag

LOOP_GUARD_ACTOR = "the loop guard"


def stop_run(project_id: int, trace_id: str, actor: str) -> StoppedRun:
    """Make the run's next model or tool call raise. Stopping it again has no effect."""
    with lock_project_for_policy_change(project_id) as project:
        return _create_stop(project, trace_id, actor, StoppedRun.Reason.STOPPED)


def lift_stop(project: LockedProject, trace_id: str, resumed_us: int) -> None:
    """Let a run that was resumed from its checkpoint at `resumed_us` make calls, unless it was stopped after that."""
    stops = StoppedRun.objects.filter(project_id=project.id, trace_id=trace_id, stopped_us__lt=resumed_us)
    if stops.exists():
        with lock_project_for_policy_change(project.id):
            stops.delete()


def stop_looping_runs(project: LockedProject, agents_by_trace_id: Mapping[str, str]) -> None:
    """Stop each of the given looping runs whose agent has `stop_loops` set.

    The ledger calls this for runs in progress, in the transaction that records their steps.
    """
    if not agents_by_trace_id:
        return
    stops = get_stops(project)
    trace_ids = [
        trace_id
        for trace_id, agent in agents_by_trace_id.items()
        if agent in stops.stop_loops_agents and trace_id not in stops.stopped_runs
    ]
    if trace_ids:
        with lock_project_for_policy_change(project.id):
            for trace_id in trace_ids:
                _create_stop(project, trace_id, LOOP_GUARD_ACTOR, StoppedRun.Reason.LOOP)


def suspend_agent(project_id: int, name: str, actor: str, suspended: bool = True) -> Agent:
    """Suspend or resume an agent. While it is suspended, its calls and those of its sub-agents raise."""
    with lock_project_for_policy_change(project_id) as project:
        agent, has_changed = set_agent_flag(project, normalize_name(name), "suspended", suspended)
        if has_changed:
            action = Action.AGENT_SUSPENDED if suspended else Action.AGENT_RESUMED
            summary = f"{'suspended' if suspended else 'resumed'} {agent.name}"
            record_action(project.id, actor, action, summary, agent=agent.name)
        if suspended:
            _withdraw_agent_approvals(project, agent.name)
    return agent


def set_stop_loops(project_id: int, name: str, actor: str, stop_loops: bool = True) -> Agent:
    """Set whether the agent's looping runs are stopped, including those in progress. They are flagged regardless."""
    with lock_project_for_policy_change(project_id) as project:
        agent, has_changed = set_agent_flag(project, normalize_name(name), "stop_loops", stop_loops)
        if has_changed:
            summary = f"turned {'on' if stop_loops else 'off'} stopping loops for {agent.name}"
            record_action(project.id, actor, Action.LOOP_GUARD_CHANGED, summary, agent=agent.name)
        if stop_loops:
            looping_runs = filter_running_runs(Q(project_id=project.id, agent=agent.name, looping=True))
            for trace_id in looping_runs.values_list("trace_id", flat=True):
                _create_stop(project, trace_id, LOOP_GUARD_ACTOR, StoppedRun.Reason.LOOP)
    return agent


def _create_stop(project: LockedProject, trace_id: str, actor: str, reason: StoppedRun.Reason) -> StoppedRun:
    """Stop a run unless it is already stopped, and withdraw the pending approvals that it requested."""
    stop, is_new = StoppedRun.objects.get_or_create(
        project_id=project.id,
        trace_id=trace_id,
        defaults={"reason": reason, "stopped_by": normalize_name(actor), "stopped_us": now_us()},
    )
    if is_new:
        pending = Approval.objects.filter(project_id=project.id, call_trace_id=trace_id, status=Approval.Status.PENDING)
        pending.update(status=Approval.Status.WITHDRAWN)
        record_action(project.id, actor, Action.RUN_STOPPED, "stopped the run", trace_id=trace_id)
    return stop


def _withdraw_agent_approvals(project: LockedProject, agent: str) -> None:
    """Withdraw the pending approvals that were requested by `agent`, or in a run that it started or is running in."""
    pending = Approval.objects.filter(project_id=project.id, status=Approval.Status.PENDING)
    runs = Run.objects.filter_by_trace_ids(project.id, *pending.values_list("call_trace_id", flat=True))
    running_steps = Step.objects.filter(run_id=OuterRef("id"), agent=agent, status=Status.RUNNING)
    rows = runs.values_list("trace_id", "agent", Exists(running_steps))
    trace_ids = [trace_id for trace_id, run_agent, is_running in rows if run_agent == agent or is_running]
    pending.filter(Q(call_agent=agent) | Q(call_trace_id__in=trace_ids)).update(status=Approval.Status.WITHDRAWN)
