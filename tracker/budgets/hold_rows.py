"""Writes the rows of granted holds."""

from collections.abc import Sequence

import orjson

from runtab.core.output_cap import limit_output
from runtab.core.protocol import Call, Step
from runtab.core.tags import encode_tags
from tracker.accounts.project_lock import ProjectState
from tracker.budgets.hold_decisions import Grant
from tracker.budgets.models import Hold
from tracker.common.timestamps import SECOND_US, now_us
from tracker.db import bulk, sql
from tracker.runs.enclosing_agents import encode_agents


def insert_holds(project: ProjectState, grants: Sequence[Grant]) -> None:
    """Store a hold for each of `grants`. The caller holds `lock_holds`."""
    if rows := [_build_row(project, grant) for grant in grants]:
        bulk.insert_rows(Hold, tuple(rows[0]), [tuple(row.values()) for row in rows])


def queue_conditional_insert(project: ProjectState, grant: Grant, conditions: Sequence[sql.Fragment]) -> sql.GetRows:
    """Like `insert_holds`, but only if all `conditions` are true. The result has a row if the hold is stored."""
    row = _build_row(project, grant)
    return sql.queue_query(
        f"INSERT INTO budgets_hold ({sql.quote_columns(tuple(row))}) SELECT {sql.repeat_placeholder(len(row))} "
        f"WHERE {' AND '.join([condition_sql for condition_sql, _ in conditions])} RETURNING 1",
        [*row.values(), *(param for _, params in conditions for param in params)],
    )


def _build_row(project: ProjectState, grant: Grant) -> dict[str, object]:
    request = grant.hold.request
    scope = grant.hold.scope
    ttl_us = request["ttl_s"] * SECOND_US
    return {
        "project_id": project.id,
        "trace_id": request["trace_id"],
        "span_id": request["id"],
        "kind": request["kind"],
        "agent": request["agent"],
        "enclosing_agents": encode_agents(scope.enclosing_agents, request["agent"]),
        "user": scope.user,
        "tags": encode_tags(scope.tags) if scope.tags else "",
        "limit_ids": " ".join({limit["id"] for limit in request["limits"]}),
        "cost_nanos": grant.amount.cost_nanos,
        "tokens": grant.amount.tokens,
        "billed_us": scope.billed_us,
        "expires_us": now_us() + ttl_us,
        "ttl_us": ttl_us,
        "step_json": orjson.dumps(_build_estimated_step(grant)).decode(),
    }


def _build_estimated_step(grant: Grant) -> Step:
    """Return the step to record if the hold expires. Its outcome is then unknown, so it has all of the held usage."""
    request = grant.hold.request
    scope = grant.hold.scope
    call: Call = {**request["call"], "estimated": True}
    if grant.output_tokens is not None:
        call = limit_output(call, grant.output_tokens)
    elif grant.amount != grant.hold.max_amount and (min_usage := request["least_usage"]):
        call["usage"] = min_usage
    return {
        "trace_id": request["trace_id"],
        "id": request["id"],
        "parent_id": request["parent_id"],
        "kind": request["kind"],
        "name": request["name"] or "",
        "start_us": scope.billed_us,
        "agent": request["agent"],
        "user": scope.user or None,
        "call": call,
    }
