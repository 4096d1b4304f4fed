"""Real PostgreSQL and Redis servers, started by the tests on free loopback ports."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import psycopg
import redis


class MissingProgramError(Exception):
    """A required program is not installed. The message says how to install it."""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(check, timeout_s=20, every_s=0.05):
    """Call `check` every `every_s` seconds, and return its first truthy result.

    An assertion or connection error from `check` is raised only after `timeout_s` seconds.
    """
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            result = check()
            assert result, f"still {result!r} after {timeout_s} s"
            return result
        except AssertionError, OSError, psycopg.OperationalError, redis.ConnectionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(every_s)


class Postgres:
    """A new PostgreSQL cluster in a temporary directory, running until `close`. Or the one in `directory`."""

    def __init__(self, directory=None):
        initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=shutil.which("initdb"))
        if not initdb:
            raise MissingProgramError("PostgreSQL is not installed: apt-get install postgresql")
        self.bin = Path(initdb).resolve().parent
        self.port = find_free_port()
        self.directory = Path(directory or tempfile.mkdtemp(prefix="runtab-postgres-"))
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._process_options = {}
        if os.geteuid() == 0:  # PostgreSQL does not run as root
            self._process_options = {"user": "postgres", "cwd": "/"}
            shutil.chown(self.directory, "postgres")
        options = ["-U", "runtab", "-A", "trust", "-E", "UTF8", "--no-sync", "--locale=C"]
        command = [self.bin / "initdb", self.directory, *options]
        if not (self.directory / "PG_VERSION").exists():
            subprocess.run(command, check=True, capture_output=True, **self._process_options)
        self.start()

    def start(self):
        command = [self.bin / "postgres", "-D", self.directory, "-p", str(self.port), "-h", "127.0.0.1", "-k", ""]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._process_options)
        wait_until(lambda: psycopg.connect(self.get_url("postgres")).close() is None)

    def stop(self, signal_number=signal.SIGINT):
        self.process.send_signal(signal_number)
        self.process.wait()

    def close(self):
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self.directory, ignore_errors=True)

    def get_url(self, database):
        return f"postgres://runtab@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        """Create an empty database, and return its URL."""
        name = f"runtab_{uuid.uuid4().hex}"
        with psycopg.connect(self.get_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.get_url(name)


class Redis:
    """A Redis server without persistence, running until `close`."""

    def __init__(self):
        if not shutil.which("redis-server"):
            raise MissingProgramError("Redis is not installed: apt-get install redis-server")
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        command = ["redis-server", "--port", str(self.port), "--bind", "127.0.0.1", "--save", ""]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(self.client.ping)

    def stop(self):
        self.process.kill()
        self.process.wait()

    close = stop
