from importlib import import_module

from django.apps import apps
from django.db import connection

from tests.support.steps import make_agent_step, make_step_with_cost, make_tool_step
from tracker.db import sql
from tracker.ledger.verify import find_mismatches
from tracker.runs.models import Run, Step
from tracker.usage.models import TagKey, TagValue, UsageDelta
from tracker.usage.rollups import merge_pending_deltas
from tracker.usage.tags import list_tag_keys

step_migration = import_module("tracker.runs.migrations.0008_step_tags_and_provider")
usage_migration = import_module("tracker.usage.migrations.0004_tags_and_cuboids")


def test_tags_of_stored_runs_become_dimensions(api, project):
    root = make_agent_step("lead", user="acme")
    helper = make_agent_step("helper", root)
    api.send(root, helper, make_step_with_cost(1, root), make_step_with_cost(2, helper), make_tool_step(helper))
    api.send(make_step_with_cost(4))
    # 0.1.0 stored tags only in a run's labels, and no provider.
    Run.objects.update(labels="\n")
    Run.objects.filter(trace_id=root["trace_id"]).update(labels="\ntag:nightly\ntag:team:core\n")
    Step.objects.update(provider="")
    assert not TagKey.objects.exists()

    step_migration.fill_tags_and_providers(apps, None)
    for statement in (*usage_migration.CONVERT_ROLLUPS_TO_DELTAS, usage_migration.INSERT_STEP_DELTAS):
        sql.run_query(statement)
    usage_migration.insert_delegated_deltas(apps, connection.schema_editor())
    usage_migration.register_stored_tags(apps, None)
    merge_pending_deltas()

    assert not UsageDelta.objects.exists()
    assert api.get_groups("tag:team", provider="openai") == {"core": "3", "": "4"}
    assert api.get_groups("agent", tag="nightly") == {"helper": "2", "lead": "1"}
    assert len(api.get("/runs", provider="openai")["results"]) == 2
    assert api.get("/insights/tool", name="search")["p50_us"] > 0
    assert list_tag_keys(project.id) == ["team"]
    assert set(TagValue.objects.values_list("key", "value")) == {("team", "core"), ("", "nightly")}
    assert list(find_mismatches()) == []
