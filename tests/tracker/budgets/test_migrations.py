import importlib
from types import SimpleNamespace

from django.apps import apps
from django.db import connection

from tests.support.holds import request_hold
from tests.support.steps import make_model_step, make_tool_step
from tracker.budgets.models import Hold, StoppedRun

migration = importlib.import_module("tracker.budgets.migrations.0003_hold_kind_and_stop_reason")


def test_migration_derives_hold_kind_and_stop_reason(api, project):
    tool_step = make_tool_step(call={"cost_usd": "1"})
    model_step = make_model_step()
    request_hold(api, tool_step)
    request_hold(api, model_step)
    Hold.objects.update(kind="model")  # the column's default
    for trace_id, actor in (("a" * 32, "the loop guard"), ("b" * 32, "owner")):
        StoppedRun.objects.create(project=project, trace_id=trace_id, stopped_by=actor, stopped_us=1)

    migration.populate_columns(apps, SimpleNamespace(connection=connection))

    assert dict(Hold.objects.values_list("span_id", "kind")) == {tool_step["id"]: "tool", model_step["id"]: "model"}
    reasons_by_actor = dict(StoppedRun.objects.values_list("stopped_by", "reason"))
    assert reasons_by_actor == {"the loop guard": "loop", "owner": "stopped"}
