import sys

import pytest

from sweeper.cli import main


@pytest.fixture
def sweep(monkeypatch, capsys):
    """Runs a `sweep` command in this process. Returns its `out` and `err`."""

    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["sweep", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert (ended.value.code or 0) == status, printed.err
        return printed

    return run
