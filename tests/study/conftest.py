import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import optuna
import pytest

PASSWORD = "s3cret-w0rd"


class Postgres:
    """A server of the tests' own, on loopback."""

    def __init__(self, programs, home):
        self._programs, self._home = programs, home
        # PostgreSQL refuses to run as root.
        self._user = pwd.getpwnam("nobody").pw_uid if os.getuid() == 0 else None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        (home / "password").write_text(PASSWORD)
        if self._user:
            for path in (home, home / "password"):
                os.chown(path, self._user, -1)
        access = ("-U", "sweeper", "-A", "password", "--pwfile=password")
        self._run("initdb", *access, "-E", "UTF8", "--no-sync")
        self.running = False

    def start(self):
        if not self.running:
            options = f"-p {self.port} -h 127.0.0.1 -k '' -F"
            self._run("pg_ctl", "start", "-t", "200", "-l", "server.log", "-o", options)
            self.running = True

    def stop(self):
        if self.running:
            self._run("pg_ctl", "stop", "-m", "immediate")
            self.running = False

    def new_database(self):
        import psycopg

        self.start()
        server, name = f"sweeper:{PASSWORD}@127.0.0.1:{self.port}", f"d{uuid.uuid4().hex}"
        with psycopg.connect(f"postgresql://{server}/postgres", autocommit=True) as connection:
            connection.execute(f"create database {name}")
        return f"postgresql+psycopg://{server}/{name}"

    def _run(self, program, *arguments):
        subprocess.run(
            [self._programs / program, "-D", "data", *arguments],
            cwd=self._home,
            user=self._user,
            # Without the project's marker, the server does not count as a process left behind.
            env={"LC_ALL": "C"},
            stdout=subprocess.DEVNULL,
            check=True,
        )


@pytest.fixture(scope="session")
def postgres():
    pytest.importorskip("psycopg")
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not found:
        pytest.skip("PostgreSQL is not installed (apt-get install postgresql)")
    # pytest's own folders are closed to other users.
    home = Path(tempfile.mkdtemp(prefix="postgres-", dir="/tmp"))
    server = Postgres(found[-1].parent, home)
    yield server
    server.stop()
    shutil.rmtree(home)


@pytest.fixture(scope="session")
def empty_sqlite(tmp_path_factory):
    """Making Optuna's tables takes longer than most tests do."""
    path = tmp_path_factory.mktemp("sqlite") / "empty.db"
    optuna.storages.RDBStorage(f"sqlite:///{path}").engine.dispose()
    return path


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def database(request, project):
    """The URL of an empty database."""
    if request.param == "sqlite":
        shutil.copy(request.getfixturevalue("empty_sqlite"), project.path / "study.db")
        return "sqlite:///study.db"
    return request.getfixturevalue("postgres").new_database()
