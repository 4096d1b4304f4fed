from importlib import import_module

from tests.support.steps import as_running, make_agent_step, make_step_with_cost
from tracker.common.timestamps import MINUTE_US, now_us
from tracker.db import sql
from tracker.runs.models import Conversation, Run, RunUser

migration = import_module("tracker.runs.migrations.0007_run_state_and_conversations")


def get_derived_values(api):
    return (
        api.get("/conversations"),
        list(RunUser.objects.values_list("project", "user", "run")),
        list(Run.objects.order_by("id").values_list("outcome", "open_step_count")),
    )


def test_backfill_equals_what_the_ledger_derives(api):
    first = make_agent_step("triage", conversation="chat", start_us=now_us() - MINUTE_US, status="error")
    second = make_agent_step("billing", conversation="chat", user="operator")
    helper = make_agent_step("helper", second, user="tenant")
    api.send(first, make_step_with_cost(1, first), as_running(second), helper, make_step_with_cost(2, helper))
    expected = get_derived_values(api)
    assert all(expected)
    Conversation.objects.all().delete()
    RunUser.objects.all().delete()
    Run.objects.update(outcome="running", open_step_count=0)
    for statement in migration.Migration.operations[-1].sql:
        sql.run_query(statement)
    assert get_derived_values(api) == expected
