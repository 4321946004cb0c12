import os
import sys

import pytest


@pytest.fixture(autouse=True)
def activated_environment(monkeypatch):
    """`python` and `torchrun` are those of the environment that runs the tests."""
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
