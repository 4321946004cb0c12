import contextlib
import importlib.util

import pytest

from tests.cluster.nodes import Cluster, is_isolated
from tests.project import wait_until


@pytest.fixture(scope="session")
def isolation():
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs Ray")
    if not is_isolated():
        pytest.skip("Ray is started only without a network: run pytest under .ci/loopback")


@pytest.fixture(scope="session")
def two_nodes(isolation):
    with contextlib.closing(Cluster()) as cluster:
        cluster.add("head")
        cluster.add("worker")
        yield cluster


@pytest.fixture
def cluster(two_nodes, project, monkeypatch):
    """Two nodes with one CPU each. The test fails if it leaves an actor on them."""
    for name, value in two_nodes.access.items():
        monkeypatch.setenv(name, value)
    yield two_nodes
    two_nodes.remove(*two_nodes.nodes.keys() - {"head", "worker"})
    wait_until(lambda: not two_nodes.actors())
