"""Feeds a command's output and its calls to W&B to `Scores`, with no process and no study."""

import shutil
from pathlib import Path
from types import SimpleNamespace

from sweeper_workers.command.scores import Scores
from sweeper_workers.protocol.job import Command, Metric


class Doubted(Exception):
    pass


class Trial:
    """Stands in for the client and the coordinator, across the attempts at one trial."""

    def __init__(self, folder, *names, final_step=None, may_pause=False, **options):
        self.metrics = [Metric(name=name, **options) for name in names]
        self.files, self.checkpoints = Path(folder, "files"), Path(folder, "checkpoints")
        self.files.mkdir()
        self.reports, self.logged, self.n_asked = {}, {}, 0
        self.may_pause, self.remarks, self.warnings = may_pause, [], []
        self.connection = SimpleNamespace(tell=self.remarks.append)
        self.assignment = SimpleNamespace(
            attempt=0,
            files=str(self.files),
            checkpoints=str(self.checkpoints),
            log=str(Path(folder, "output.log")),
            directions=["minimize"] * max(1, len(names)),
            final_step=final_step,
        )

    def attempt(self, output="", *, saves=True):
        self.assignment.attempt += 1
        command = Command(arguments=("train",), metrics=tuple(self.metrics))
        scores = Scores(command, {"trial_dir": self.files}, self, may_pause=self.may_pause)
        scores.begin()
        if saves:
            (self.files / "weights").touch()
        if output:
            scores.take_output(output.encode())
        return scores

    def interrupt(self, output="", *, while_stopping="", saves=True):
        scores = self.attempt(output, saves=saves)
        scores.is_stopping = True
        if while_stopping:
            scores.take_output(while_stopping.encode())

    def finish(self, output=""):
        scores = self.attempt(output)
        scores.take_output(b"")
        return scores.results()

    def start_over(self):
        shutil.rmtree(self.checkpoints, ignore_errors=True)
        shutil.rmtree(self.files)
        self.files.mkdir()

    def report(self, value, step):
        self.reports = {old: each for old, each in self.reports.items() if old < step}
        self.reports[step] = value
        self.log({"value": value})

    def log(self, values, step=None):
        for name, value in values.items():
            self.logged.setdefault(name, []).append(value)

    def read(self, what):
        logged = {name: list(values) for name, values in self.logged.items()}
        return dict(self.reports) if what == "reports" else logged

    def should_prune(self, alone):
        self.n_asked += 1
        return False

    def doubt(self, text):
        raise Doubted(text)

    def warn(self, text, key=None):
        self.warnings.append(text)
