"""The client commands, run in this process against the API."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest

from runtab.cli import runs
from runtab.transport import Response, Transport
from tests.support.api import Api
from tests.support.services import find_free_port
from tests.support.steps import make_model_step, make_step_with_cost
from tracker import cli

BUDGET_FILE = """\
# Every customer gets $5 a month, and Zoë gets $100.
[budgets.zoe]
user = "Zoë"
overrides = "customers"
period = "month"
limit_usd = 100
action = "stop"

[budgets.customers]
user = "*"
period = "month"
limit_usd = 5.25
action = "stop"
"""


@pytest.fixture
def run_command(api, monkeypatch, capsys, tmp_path):
    """A function that runs `runtab` and returns its output. The transport's requests go to Django's test client."""

    def send_request(transport, method, path, body, timeout_s):
        headers = {"Authorization": f"Bearer {os.environ['RUNTAB_API_KEY']}"}
        response = api.client.generic(method, f"/api/v1{path}", body or b"", "application/json", headers=headers)
        return Response(response.status_code, response.json())

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["runtab", *arguments])
        try:
            cli.main()
        except SystemExit as error:
            return SimpleNamespace(lines=capsys.readouterr().out.splitlines(), error=error.code)
        return SimpleNamespace(lines=capsys.readouterr().out.splitlines(), error=None)

    monkeypatch.setattr(Transport, "request", send_request)
    monkeypatch.setenv("RUNTAB_API_KEY", api.key)
    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def apply_text(run_command):
    def apply(text, *options, encoding="utf-8"):
        Path("budgets.toml").write_text(text, encoding, newline="")
        return run_command("budgets", "apply", "budgets.toml", *options)

    return apply


def test_usage_prints_an_aligned_table_in_which_names_are_text(api, run_command):
    api.send(
        make_step_with_cost(2, agent="\x1b[2Jevil\u202e", tags=["env:prod", "team:東京"]),
        make_step_with_cost(1, agent="bot", tags=["env:prod"]),
        make_model_step(model="unheard-of", agent="bot", tags=["env:prod"]),
        make_step_with_cost(7, agent="bot", tags=["env:dev"]),
    )
    assert run_command("usage", "--group-by", "tag:team,agent", "--tag", "env:prod", "--period", "7d").lines == [
        "TEAM    AGENT              MODEL CALLS  TOOL CALLS  INPUT TOKENS  OUTPUT TOKENS    COST",
        "東京    \\x1b[2Jevil\\u202e            1           0         1,000            100   $2.00",
        "(none)  bot                          2           0         2,000            200  $1.00+",
        "Total                                3           0         3,000            300  $3.00+",
        "+ omits calls that have no price",
    ]
    assert json.loads("".join(run_command("usage", "--json").lines)) == api.get("/usage", group_by="agent")
    assert "`group_by` takes" in run_command("usage", "--group-by", "colour").error
    assert run_command("usage", "--since", "soon").error.startswith("runtab: since: ")


def test_runs_follows_pages_up_to_the_limit(api, run_command, monkeypatch):
    monkeypatch.setattr(runs, "MAX_PAGE_SIZE", 2)
    steps = [make_step_with_cost(usd, agent="bot") for usd in (4, 3, 2, 1)]
    api.send(*steps)
    _, *rows, note = run_command("runs", "--sort", "cost", "--limit", "3").lines
    assert [(row.split()[0], row.split()[-1]) for row in rows] == [
        (step["trace_id"], f"${step['call']['cost_usd']}.00") for step in steps[:3]
    ]
    assert note.startswith("More runs match.")
    assert len(json.loads("".join(run_command("runs", "--json").lines))["results"]) == len(steps)
    assert run_command("runs", "--agent", "nobody").lines == ["No run matches."]


def test_apply_creates_updates_and_prunes_and_is_idempotent(api, apply_text, run_command):
    unnamed = api.post("/budgets", {"period": "day", "limit_usd": 1})
    assert apply_text(BUDGET_FILE, "--dry-run").lines[-1].startswith("Dry run: 2 to create, 0 to update")
    assert api.get("/budgets")["results"] == [unnamed]
    assert apply_text(BUDGET_FILE).lines[-1] == "2 created, 0 updated, 0 deleted, 0 unchanged."
    state = (api.get("/budgets"), api.get("/audit"), api.get("/policy"))
    saved_on_windows = BUDGET_FILE.replace("\n", "\r\n")
    assert apply_text(saved_on_windows, "--prune", encoding="utf-8-sig").lines == ["No changes: 2 unchanged."]
    assert (api.get("/budgets"), api.get("/audit"), api.get("/policy")) == state
    assert "Overrides customers." in run_command("budgets").lines[-1]

    only_default = '[budgets.customers]\nuser = "*"\nperiod = "month"\nlimit_usd = "$6"\n'
    assert apply_text(only_default).lines == [
        "~ customers: $6.00 per month for the project, each end user",
        '    limit_usd: "5.25" -> "6"',
        '    action: "stop" -> "alert"',
        "0 created, 1 updated, 0 deleted, 0 unchanged.",
        "Not in the file, and kept without --prune: zoe",
    ]
    assert apply_text("[budgets]", "--prune").lines[-1] == "0 created, 0 updated, 2 deleted, 0 unchanged."
    assert api.get("/budgets")["results"] == [unnamed]


def test_apply_moves_an_exception_to_a_new_default_while_pruning_the_old_one(api, apply_text):
    apply_text(BUDGET_FILE)
    assert apply_text(BUDGET_FILE.replace("customers", "clients"), "--prune").error is None
    overrides_by_name = {budget["name"]: budget["overrides"] for budget in api.get("/budgets")["results"]}
    assert overrides_by_name == {"zoe": "clients", "clients": None}


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("limit_usd = 5.25", "limit_usd = 5,25", "budgets.toml:12: invalid TOML at column 14"),
        ("limit_usd = 5.25", "limit_usd = -5", "budgets.toml:12: budgets.customers.limit_usd: The amount must be"),
        ("limit_usd = 5.25", "limit_usd = inf", "budgets.toml:12: budgets.customers.limit_usd: 'inf' is not"),
        ("limit_usd = 5.25", "limit = 5", "budgets.toml:12: budgets.customers.limit: "),
        ("limit_usd = 5.25", "", "budgets.toml:9: budgets.customers: Set either limit_usd or limit_tokens"),
        ('"customers"', '"customer"', "budgets.toml:4: budgets.zoe.overrides: No budget has the name 'customer'."),
        ('"customers"', '"zoe"', "budgets.toml:4: budgets.zoe.overrides: A budget cannot override itself"),
        ('user = "*"', 'tag = "team"', "budgets.toml:10: budgets.customers.tag: A tag must have the form"),
        ('user = "*"', 'name = "other"', "budgets.toml:10: budgets.customers.name: Expected 'customers'"),
        ("[budgets.customers]", "[budgets.zoe]", "budgets.toml:9: invalid TOML"),
        ("[budgets.customers]", "[budget.customers]", "budgets.toml:9: budget: expected one [budgets.NAME] table"),
        ("[budgets.customers]", "[[budgets.customers]]", "budgets.toml:9: budgets.customers: expected a [budgets."),
        (BUDGET_FILE, "# empty", "budgets.toml has no [budgets.NAME] table."),
    ],
)
def test_invalid_file_changes_nothing_and_names_the_line(api, apply_text, old_text, new_text, message):
    stored = api.post("/budgets", {"name": "stored", "period": "day", "limit_usd": 1})
    assert message in apply_text(BUDGET_FILE.replace(old_text, new_text), "--prune").error
    assert api.get("/budgets")["results"] == [stored]


def test_unreadable_file_or_unsuitable_key_is_explained(project, apply_text, run_command, monkeypatch):
    assert "budgets.toml:1: a TOML file must be UTF-8" in apply_text(BUDGET_FILE, encoding="cp1252").error
    assert run_command("budgets", "apply", "missing.toml").error == "runtab: missing.toml: No such file or directory"
    for key, message in (("", "is not set"), ("rt_wrong", "HTTP 401"), (Api(project, "read").key, "admin")):
        monkeypatch.setenv("RUNTAB_API_KEY", key)
        assert message in apply_text(BUDGET_FILE).error


def test_client_commands_import_neither_django_nor_pydantic(run_command):
    script = """
import sys
sys.modules.update(django=None, pydantic=None)
from tracker.cli import main
for command in ("usage", "runs", "budgets"):
    sys.argv[1:] = [command]
    try:
        main()
    except SystemExit as error:
        print(error)
"""
    env = os.environ | {"RUNTAB_URL": f"http://127.0.0.1:{find_free_port()}"}
    output = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True).stdout
    assert output.count("runtab: cannot reach the tracker at http://127.0.0.1:") == 3
    assert run_command("--version").lines == [f"runtab {version('runtab')}"]
