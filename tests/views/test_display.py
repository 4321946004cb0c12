import fcntl
import os
import pty
import re
import select
import struct
import termios
from contextlib import suppress

import pyte
import pytest

from tests.project import wait_until

OBJECTIVE = r"""
    import os, time

    def objective(trial):
        trial.suggest_categorical("mode", ["[bold]\x1b]0;title\x07"])
        if trial.number == 1:
            raise ValueError("[red]no\x1b[2J good")
        held = b"x" * 5_000_000  # The display leaves a memory of 0 out.
        for step, value in enumerate([3, 2, 1]):
            trial.report(value, step)
        print("said", trial.number)
        while trial.number == 2 and os.path.exists("hold"):
            time.sleep(0.02)
        return trial.number + 1
"""
COLOUR = re.compile(rb"\x1b\[[\d;]*m")


class Terminal:
    """Runs Python in an emulated terminal of 80 columns."""

    def __init__(self, project, *arguments, **environment):
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 60, 80, 0, 0))
        self.screen = pyte.Screen(80, 60)
        self._stream = pyte.ByteStream(self.screen)
        self.received = b""
        env = {**os.environ, "TERM": "xterm", "NO_COLOR": "", "PYTHONUTF8": "1", **environment}
        self._process = project.background(*arguments, stdout=slave, stderr=slave, env=env)
        os.close(slave)

    def text(self):
        with suppress(OSError):
            while select.select([self._master], [], [], 0)[0] and (
                data := os.read(self._master, 65536)
            ):
                self.received += data
                self._stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display)

    def final_text(self):
        wait_until(lambda: self.text() and self._process.poll() is not None)
        text = self.text()
        os.close(self._master)
        assert self._process.returncode == 0, text
        return text


@pytest.mark.ci
def test_a_terminal_shows_running_trials_below_ended_ones_and_status_shows_the_same(project):
    project.config(OBJECTIVE, n_trials=3, pruner="none")
    hold = project.write("hold", "")
    terminal = Terminal(project, "-m", "sweeper", "start", "demo.yaml")
    row = re.compile(r"^ +2 +\w+ +2 +1 +█▅▁ +\d+[KM]iB", re.MULTILINE)
    live = wait_until(lambda: row.search(terminal.text())).string
    assert live.index("trial 0 complete: 1") < live.index("trial 1 error") < live.index("2/3 tri")
    assert "ValueError: [red]no good" in live

    status = project.sweep("status", "sweeps/demo").stdout
    assert row.search(status)
    for fact in ("2/3 trials", "1 complete, 1 error", "best 1 in trial 0  mode=[bold]"):
        assert fact in live
        assert fact in status

    hold.unlink()
    final = terminal.final_text()
    assert final.count("trial 0 complete") == final.count("Best value: 1, in trial 0") == 1
    assert "trend" not in final
    assert COLOUR.search(terminal.received)
    assert terminal.screen.title == ""


@pytest.mark.ci
def test_no_color_keeps_the_picture_and_what_a_callback_prints_stays(project):
    project.write("train.py", OBJECTIVE)
    project.write(
        "main.py",
        """
        from sweeper import Sweeper
        from train import objective

        def announce(study, trial):
            print("called", end=" ")
            print("for", trial.number)

        Sweeper(objective, n_trials=4, callbacks=[announce]).run()
        """,
    )
    terminal = Terminal(project, "main.py", NO_COLOR="1")
    assert re.findall(r"^called for (\d)$", terminal.final_text(), re.MULTILINE) == list("0123")
    assert "━".encode() in terminal.received
    assert not COLOUR.search(terminal.received)


def test_a_pipe_gets_one_plain_line_for_each_event(project):
    project.run(OBJECTIVE, n_trials=2, show_output=True)
    params = r"(mode=[bold]\x1b]0;title\x07)"
    began, started, said, complete, restarted, *rest = project.last.stderr.splitlines()
    assert began == "demo: 2 trials in sweeps/demo"
    assert (started, said, restarted) == ("trial 0 started", "[0] said 0", "trial 1 started")
    assert complete == f"trial 0 complete: 1, new best {params} [1/2]"
    assert rest[-2].startswith("trial 1 error: ValueError: [red]no")
    assert rest[-1] == "  log: sweeps/demo/trials/0001/output.log    again: sweep try sweeps/demo 1"
    assert "\x1b" not in project.last.stderr + project.last.stdout


@pytest.mark.slow
def test_a_notebook_gets_one_output_that_is_updated_in_place(project):
    pytest.importorskip("ipykernel")
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    cell = nbformat.v4.new_code_cell(
        "from sweeper import Sweeper\n"
        "def objective(trial):\n"
        "    return len(trial.suggest_categorical('tag', ['<img>']))\n"
        "study = Sweeper(objective, n_trials=3).run()"
    )
    nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), startup_timeout=200)
    (picture,) = [output.data for output in cell.outputs if output.output_type == "display_data"]
    assert "trial 2 complete" in picture["text/plain"]
    assert "3/3 trials" in picture["text/plain"]
    assert "tag=&lt;img&gt;" in picture["text/html"]
    printed = "".join(output.get("text", "") for output in cell.outputs)
    assert "Best value: 5" in printed
    assert "trial 2" not in printed


def test_a_line_of_the_display_does_not_cut_into_one_that_the_user_has_begun(project):
    project.write(
        "main.py",
        """
        from sweeper.views.console import TerminalScreen

        (screen := TerminalScreen()).open()
        print("begun", end=" ")
        screen.echo("first\\n")
        print("and ended")
        print("never ended", end="")
        screen.echo("second\\n")
        screen.close()
        """,
    )
    lines = Terminal(project, "main.py").final_text().strip().splitlines()
    assert lines == ["begun and ended", "first", "never ended", "second"]
