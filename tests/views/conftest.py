import socket

import pytest

from tests.views.staging import Stage


@pytest.fixture
def stage(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Stage(tmp_path)


@pytest.fixture
def reserved():
    """A socket with a port of its own on loopback. It refuses connections until it listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved
