"""A user's project folder, driven as a user would: through files, commands and signals."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from tests import preimported

MARKER = "SWEEPER_TEST_PROJECT"
REPOSITORY = Path(__file__).parents[1]

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


def wait_until(condition, timeout=90):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


class Project:
    def __init__(self, path, temporary):
        self.path = path
        self.temporary = Path(temporary)
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()
        try:
            with contextlib.suppress(AssertionError):
                wait_until(lambda: not self.processes(), timeout=20)
            assert not [process.cmdline() for process in self.processes()]
        finally:
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def config(self, source=None, /, **settings):
        """Writes demo.yaml, whose study is sweeps/demo, and train.py with its `objective`."""
        if source is not None:
            self.write("train.py", source)
            settings.setdefault("objective", "train.py:objective")
        return self.write("demo.yaml", json.dumps(settings, indent=1))

    def python(self, *arguments, status=0, **options):
        """Runs Python to its end. `status` is the exit status expected, or None for any."""
        arguments = list(map(str, arguments))
        if preimported.can_run(arguments, options):
            done = self._run_preimported(arguments, options)
        else:
            if "input" not in options:
                options.setdefault("stdin", subprocess.DEVNULL)
            command = [sys.executable, *arguments]
            done = subprocess.run(command, capture_output=True, text=True, timeout=280, **options)
        assert status in (None, done.returncode), f"{done.returncode}\n{done.stdout}{done.stderr}"
        return done

    def _run_preimported(self, arguments, options):
        out, err = (self.path.parent / f"command.{end}" for end in ("out", "err"))
        with out.open("w") as stdout, err.open("w") as stderr:
            self._started.append(
                process := preimported.Process(arguments, stdout, stderr, **options)
            )
        status = process.wait(280)
        return subprocess.CompletedProcess(arguments, status, out.read_text(), err.read_text())

    def sweep(self, *arguments, status=0, **options):
        return self.python("-m", "sweeper", *arguments, status=status, **options)

    def run(self, source=None, /, *, status=0, **settings):
        """Writes a config and sweeps it. Returns the trials as `sweep status --json` has them."""
        self.last = self.sweep("start", self.config(source, **settings), status=status)
        return self.trials()

    def background(self, *arguments, **options):
        """Starts Python in a session of its own. `.output()` is what it has printed so far."""
        log = self.path.parent / f"background-{len(self._started)}.log"
        arguments = list(map(str, arguments))
        with log.open("wb") as file:
            if preimported.can_run(arguments, options):
                process = preimported.Process(arguments, file, file, **options)
            else:
                streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file} | options
                command = [sys.executable, *arguments]
                process = subprocess.Popen(command, start_new_session=True, **streams)
        process.output = lambda: log.read_text(errors="replace")
        self._started.append(process)
        return process

    def start(self, *arguments, **options):
        """`sweep start demo.yaml`, in the background."""
        return self.background("-m", "sweeper", "start", "demo.yaml", *arguments, **options)

    def status(self, study="sweeps/demo"):
        """What `sweep status --json` prints, without the cost of a new interpreter."""
        from sweeper.access.reading import read_study
        from sweeper.views.status import status_json

        return status_json(read_study(self.path / study))

    def trials(self, study="sweeps/demo"):
        return self.status(study)["trials"]

    def log(self, number, study="sweeps/demo"):
        path = self.path / study / "trials" / f"{number:04d}" / "output.log"
        return path.read_text(errors="replace")

    def processes(self):
        """All that this test has started, however indirectly, and that is still alive."""
        # The system shows a fork of the preimported process with that process's environment.
        found, own = [], {process.pid for process in self._started if process.poll() is None}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_marked = process.pid in own or process.environ().get(MARKER) == str(self.path)
                if is_marked and process.pid != os.getpid():
                    found.append(process)
        return found
