"""Carries a run's limits in code, enclosing agents, end user and tags to a process that is given its `traceparent`."""

import os
from functools import partial
from typing import TYPE_CHECKING, cast

import orjson

from runtab.budgets.enforcer import BudgetEnforcer
from runtab.core.names import normalize_name
from runtab.core.protocol_limits import MAX_ENCLOSING_AGENTS
from runtab.core.tags import override_tags, parse_tags
from runtab.local_limits import LocalLimits
from runtab.pending_context import PendingContext
from runtab.step_data import Scope, StepData
from runtab.transport import Transport, TransportError

if TYPE_CHECKING:
    from runtab.core.protocol import LimitUnit, RunContext

REQUEST_TIMEOUT_S = 2
_MAX_AMOUNT = 2**62
_EMPTY_CONTEXT: RunContext = {"agents": [], "limits": []}


def publish_context(enforcer: BudgetEnforcer, step: StepData) -> bool:
    """Store the context of `step` on the tracker, if a process that is given its `traceparent` needs it.

    Return False if the tracker is unavailable. The request is then retried in the background, also after `step` ends.
    """
    transport = enforcer.transport
    if not transport or step in enforcer.published_steps:
        return True
    send_context = partial(_send_context, enforcer, transport, step.scope, step.id)
    if not send_context():
        enforcer.retry_queue.add_operation(f"the context of run {step.scope.trace_id}, step {step.id}", send_context)
        return False
    if step.scope.limits or enforcer.policy_poller.policy.needs_run_context:
        enforcer.published_steps.add(step)
    return True


def continue_context(enforcer: BudgetEnforcer, scope: Scope, pending: PendingContext) -> None:
    """Import `pending` into the new `scope`. If the tracker cannot return it now, each paid call tries again."""
    if enforcer.transport:
        pending.is_required &= enforcer.config.on_outage == "stop"
        scope.pending_context = pending
        is_imported = not enforcer.policy_poller.is_failing and try_import_context(enforcer, scope)
        if pending.is_required and not is_imported:
            scope.limits = LocalLimits(scope.agent, {}, scope.limits)  # so that no paid call skips admission


def try_import_context(enforcer: BudgetEnforcer, scope: Scope) -> bool:
    """Import the pending context of `scope`, after fetching it if necessary. Return False if it is still pending."""
    pending = scope.pending_context
    if pending is None:
        return True
    document = pending.document or _fetch_context(enforcer, scope.trace_id, pending)
    if document is None:
        return False
    with enforcer.local_lock:
        if pending.document is None:
            pending.limits = _build_limits(document)
            pending.document = document
        if scope.pending_context:  # another thread may have imported it meanwhile
            _import_context(scope, document, pending.limits)
            scope.pending_context = None
    return True


def _fetch_context(enforcer: BudgetEnforcer, trace_id: str, pending: PendingContext) -> RunContext | None:
    """Return the published context, which may be empty, or None if the request must be repeated."""
    if enforcer.transport is None:  # `init` has detached the tracker
        return _EMPTY_CONTEXT
    if enforcer.policy_poller.is_failing and not pending.is_required:
        return None
    try:
        path = f"/contexts?trace_id={trace_id}&span_id={pending.span_id}"
        status, body = enforcer.transport.request("GET", path, timeout_s=REQUEST_TIMEOUT_S)
    except TransportError:
        return None
    if not (status == 200 and isinstance(body, dict) and "limits" in body):
        return None if pending.is_required else _EMPTY_CONTEXT
    context = cast("RunContext", body)
    return None if pending.is_required and pending.is_unpublished and not context["agents"] else context


def _send_context(enforcer: BudgetEnforcer, transport: Transport, scope: Scope, step_id: str) -> bool:
    """Publish the context of `scope` if it is needed. Return False if that must be retried."""
    if transport is not enforcer.transport:  # `init` has replaced the tracker
        return True
    poller = enforcer.policy_poller
    policy = poller.get_cached_policy() if scope.limits else poller.get_fresh_policy()
    if not (scope.limits or policy.needs_run_context):
        return bool(policy.version)
    if poller.is_failing:
        return False
    if (pending := scope.pending_context) and not try_import_context(enforcer, scope) and pending.is_required:
        return False
    body = orjson.dumps(_export_context(enforcer, scope))
    try:
        transport.request("POST", f"/contexts?trace_id={scope.trace_id}&span_id={step_id}", body, REQUEST_TIMEOUT_S)
    except TransportError:
        return False
    return True


def _export_context(enforcer: BudgetEnforcer, scope: Scope) -> RunContext:
    """Return the context of `scope`. From now on, the tracker counts the calls under its limits."""
    if limits := scope.limits:
        with enforcer.local_lock, limits.synchronize():
            for limit in limits.spend_limits + limits.step_limits:
                balance = limit.get_balance()
                limit.published = limit.published or {
                    "id": os.urandom(8).hex(),
                    "agent": normalize_name(limit.agent),
                    "unit": cast("LimitUnit", limit.unit),
                    "amount": min(limit.amount, _MAX_AMOUNT),
                    "spent": min(balance.spent + balance.held, _MAX_AMOUNT),  # the tracker never sees these holds end
                }
    agents = [normalize_name(scope.agent), *scope.enclosing_agents]
    return {
        "agents": agents[:MAX_ENCLOSING_AGENTS],
        "user": normalize_name(scope.user),
        "tags": list(scope.tag_list),
        "limits": limits.list_published() if limits else [],
    }


def _build_limits(context: RunContext) -> LocalLimits | None:
    limits = None
    for published in context["limits"]:
        limits = LocalLimits(published["agent"], {published["unit"]: published["amount"]}, limits)
        limit = (limits.step_limits if published["unit"] == "steps" else limits.spend_limits)[0]
        limit.spent = published["spent"]
        limit.published = published
    return limits


def _import_context(scope: Scope, context: RunContext, limits: LocalLimits | None) -> None:
    scope.set_enclosing_agents([*scope.enclosing_agents, *context["agents"]])
    scope.user = scope.user or context.get("user") or None
    if inherited_tags := parse_tags(context.get("tags", ())):
        scope.add_tags(override_tags(inherited_tags, scope.tags))
    if limits:
        scope.limits = scope.limits.combine(limits) if scope.limits else limits
