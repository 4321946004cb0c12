import importlib
import sys
import textwrap

import pytest


@pytest.fixture
def script():
    """Runs text as a script would be run, and returns its globals."""

    def run(text, file="train.py"):
        namespace = {"__name__": "__main__"}
        exec(compile(textwrap.dedent(text).lstrip("\n"), file, "exec"), namespace)
        return namespace

    return run


@pytest.fixture
def module(project, monkeypatch):
    """Writes a module into the project, and imports it."""
    monkeypatch.syspath_prepend(project.path)

    def load(text):
        project.write("users_module.py", text)
        importlib.invalidate_caches()
        return importlib.import_module("users_module")

    yield load
    sys.modules.pop("users_module", None)
