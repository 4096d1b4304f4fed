"""The `runtab` command. It runs a client command, starts a supervisor, or runs one of Django's management commands."""

import os
import signal
import sys
from importlib import import_module
from importlib.util import find_spec

# Commands of the base install. Each module has `main(arguments)`, and imports neither Django nor the tracker.
CLIENT_MODULES = {
    "usage": "runtab.cli.usage",
    "runs": "runtab.cli.runs",
    "budgets": "runtab.cli.budgets",
    "gateway": "runtab.gateway.cli",
}
# Commands that supervise other processes, and do not load Django.
SUPERVISOR_MODULES = {"serve": "tracker.server.supervisor", "demo": "tracker.demo.command"}
# Commands that make no sense on a new install, so a missing database means a wrong data directory.
EXISTING_INSTALL_COMMANDS = {
    "reset_password",
    "login_link",
    "verify",
    "analyze_savings",
    "check_workers",
    "backup",
    "export",
    "vacuum",
}

USAGE = """\
usage: runtab COMMAND [options]

Clients of the tracker at RUNTAB_URL:
  usage            print calls, tokens and cost, by agent, model, tag or end user
  runs             list runs
  budgets          list budgets; `budgets apply FILE` makes them match a TOML file
  gateway          enforce budgets for programs in any language, as their providers' base URL

The tracker, in runtab[server]:
  serve            start the tracker
  demo             try it, with sample history and live example agents
  create-key       create an API key, and print it
  reset-password   print a link at which the owner, or anyone named, chooses a new password
  login-link       print a link that signs the owner, or anyone named, in once
  verify           recompute every total from the steps
  analyze-savings  bring the savings up to date at full speed
  check-workers    fail if background work has stalled
  backup           copy the database, even while serving
  vacuum           remove erased data from the unused space of a large SQLite database
  export           write the whole install as JSON Lines
  import           load an export, on either kind of database

`runtab COMMAND --help` explains one, and `runtab --version` prints the version.
`runtab help` lists Django's own commands, which work too."""


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    try:
        if command in ("-h", "--help"):
            print(USAGE)
        elif command in ("-V", "--version", "version") or "--version" in arguments:
            _print_version()
        elif command in CLIENT_MODULES:
            import_module(CLIENT_MODULES[command]).main(arguments)
        else:
            _run_server_command(command, arguments)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _print_version() -> None:
    from importlib.metadata import version

    print(f"runtab {version('runtab')}")


def _run_server_command(command: str, arguments: list[str]) -> None:
    if not all(map(find_spec, ("django", "ninja", "granian"))):
        sys.exit("The tracker is not installed, only the SDK. Install runtab again with its extra: runtab[server]")

    from tracker import config
    from tracker.common.child_process import tune_garbage_collector
    from tracker.server.process_entrypoints import SETTINGS_MODULE

    os.environ["DJANGO_SETTINGS_MODULE"] = SETTINGS_MODULE
    os.umask(0o077)  # the database contains prompts, and other users may be able to list the data directory
    if command in SUPERVISOR_MODULES:
        import_module(SUPERVISOR_MODULES[command]).main(arguments)
        return

    name = command if command.startswith("-") else command.replace("-", "_")
    if name in EXISTING_INSTALL_COMMANDS and {"-h", "--help"}.isdisjoint(arguments):
        config.check_install_exists()
    config.restore_public_url()
    tune_garbage_collector()
    from django.core.management import execute_from_command_line

    execute_from_command_line(["runtab", name, *arguments])
