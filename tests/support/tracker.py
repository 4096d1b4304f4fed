"""A real tracker, run as subprocesses with the commands that users run."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx2

from tests.support.database_templates import BIN, SQLITE_FILE, copy_sqlite_template, restore_postgres_template
from tests.support.services import find_free_port, wait_until


class Tracker:
    """A context manager that runs `runtab serve`, and with a `redis_url` also a Celery worker and beat."""

    def __init__(self, directory, database_url="", redis_url="", bin=BIN, **env):
        self.directory = Path(directory)
        self.bin = bin
        self.port = find_free_port()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("RUNTAB_", "DJANGO_"))}
        self.env |= {
            "RUNTAB_DATA_DIR": str(self.directory / "data"),
            "RUNTAB_DATABASE_URL": database_url,
            "RUNTAB_REDIS_URL": redis_url,
            "RUNTAB_PUBLIC_URL": self.url,
            "RUNTAB_WEBHOOK_ALLOW_HOSTS": "127.0.0.1",
            **env,
        }
        self.processes = {}

    def __enter__(self):
        try:
            self.key = self._create_admin_key()
            headers = {"Authorization": f"Bearer {self.key}"}
            self.api = httpx2.Client(base_url=f"{self.url}/api/v1", headers=headers, timeout=60, trust_env=False)
            if self.env["RUNTAB_REDIS_URL"]:
                self.start_worker()
                self.spawn("beat", "celery", "-A", "tracker", "beat")
            self.start_web()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.kill(name)

    def _create_admin_key(self):
        """Return a new admin key. A new install of this source tree starts from a template that has one."""
        database_path = Path(self.env["RUNTAB_DATA_DIR"], SQLITE_FILE)
        database_url = self.env["RUNTAB_DATABASE_URL"]
        if self.bin == BIN and not database_path.parent.exists():
            if database_url:
                return restore_postgres_template(database_url, has_key=True)
            return copy_sqlite_template(database_path, has_key=True)
        return self.run_command("create-key", "--scope", "admin").stdout.strip()

    def run_command(self, *arguments, check=True):
        """Run `runtab` with `arguments`, and return the completed process. With `check`, assert that it succeeded."""
        result = subprocess.run(
            [self.bin / "runtab", *map(str, arguments)],
            env=self.env,
            cwd=self.directory,
            capture_output=True,
            text=True,
        )
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def spawn(self, name, program, *arguments):
        """Start `program` in its own process group, with its output in the log `name`."""
        with open(self.directory / f"{name}.log", "a") as log:
            self.processes[name] = subprocess.Popen(
                [self.bin / program, *map(str, arguments)],
                env=self.env,
                cwd=self.directory,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def start_web(self, name="web", port=None):
        port = port or self.port
        self.spawn(name, "runtab", "serve", "--port", port)

        def is_ready():
            if self.processes[name].poll() is not None:
                raise RuntimeError(self.read_log(name))
            # `verify=False` skips loading the CA certificates, which would slow down each attempt.
            with suppress(httpx2.TransportError):
                return httpx2.get(f"http://127.0.0.1:{port}/healthz", trust_env=False, verify=False).is_success

        wait_until(is_ready, timeout_s=60)

    def start_worker(self, name="worker"):
        options = ["--concurrency", 2, "--without-mingle", "--without-gossip", "-n", name]
        self.spawn(name, "celery", "-A", "tracker", "worker", *options)

    def kill(self, name="web"):
        """Send SIGKILL to the process that `spawn` started as `name`, and to its children."""
        process = self.processes.pop(name)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def read_log(self, name="web"):
        return (self.directory / f"{name}.log").read_text()

    def get(self, path, **params):
        return self.api.get(path, params=params).raise_for_status().json()

    def post(self, path, body=None):
        return self.api.post(path, json=body).raise_for_status().json()

    def verify(self):
        self.run_command("verify")

    @property
    def agent_env(self):
        """The environment variables of an agent process that reports to this tracker."""
        env = {name: value for name, value in self.env.items() if not name.startswith("RUNTAB_")}
        return env | {
            "RUNTAB_URL": self.url,
            "RUNTAB_API_KEY": self.key,
            "RUNTAB_SPOOL_DIR": str(self.directory / "spool"),
        }
