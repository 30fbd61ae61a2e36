"""A PostgreSQL server of the test's own, on a loopback port."""

import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path
from urllib.parse import quote

import psutil
import psycopg

from tests.support.binaries import free_port, program
from tests.support.client import wait_until

USER, PASSWORD = "pilot", "p@ss/w:rd#7%x"


class Postgres:
    """A context manager."""

    def __init__(self):
        self._initdb = Path(
            program("initdb", sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))
        )
        self._folder = tempfile.TemporaryDirectory(prefix="prefrontal-postgres-")
        self._path = Path(self._folder.name)
        self._numbers = count()
        self.port = free_port()
        # PostgreSQL refuses to run as root.
        self._options = {"cwd": self._path}
        if os.geteuid() == 0:
            os.chown(self._path, 65534, 65534)
            self._options |= {"user": 65534, "group": 65534, "extra_groups": []}

    def __enter__(self):
        (self._path / "password").write_text(PASSWORD)
        (self._path / "password").chmod(0o644)
        flags = ["--username", USER, "--pwfile", "password", "--auth", "md5", "--encoding", "UTF8"]
        command = [self._initdb, *flags, "--no-locale", "--no-sync", "data"]
        done = subprocess.run(command, capture_output=True, text=True, **self._options)
        assert done.returncode == 0, done.stderr
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()

    def start(self):
        settings = [
            "listen_addresses=127.0.0.1",
            f"port={self.port}",
            "unix_socket_directories=",
            "fsync=off",
        ]
        command = [self._initdb.resolve().with_name("postgres"), "-D", "data", *(f"--{s}" for s in settings)]
        with (self._path / "log").open("a") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._options)
        wait_until(self._answers, what="PostgreSQL's start")

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait(60)

    def send_to_all(self, number):
        """Signal the server and then its sessions, any of which may end meanwhile."""
        self._process.send_signal(number)
        for session in psutil.Process(self._process.pid).children():
            with suppress(psutil.NoSuchProcess):
                session.send_signal(number)

    def url(self, database):
        return f"postgresql://{USER}:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        """Returns its URL."""
        name = f"store{next(self._numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def _answers(self):
        assert self._process.poll() is None, (self._path / "log").read_text()
        try:
            psycopg.connect(self.url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True
