import pytest

from tests.project import wait_until

OBJECTIVE = """
    import time
    from pathlib import Path

    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        trial.suggest_categorical("<odd> name?", ["a"])
        for step in range(3):
            while (trial.number, step) == (1, 2) and Path("hold").exists():
                time.sleep(0.02)
            trial.report(x + step, step)
        trial.log({"val/acc": 0.5})
        if trial.number == 2:
            raise ValueError("no good")
        return x
"""


IGNORES_ITS_PARAMETER = """
    import os, time

    def objective(trial):
        while trial.number and os.path.exists("hold"):
            time.sleep(0.02)
        return 1.0
"""


class Tracked:
    """A sweep whose trial 1 can be held before its last report, and whose trial 2 fails."""

    def __init__(self, project):
        self._project = project

    def configure(self, track):
        self._project.config(OBJECTIVE, track=track, n_trials=3, pruner="none")

    def kill_mid_trial(self, once):
        hold = self._project.write("hold", "")
        others = set(self._project.processes())
        sweep = self._project.start()
        wait_until(once, timeout=200)
        sweep.kill()
        wait_until(lambda: set(self._project.processes()) <= others)
        hold.unlink()

    def doubt(self, track, once):
        """Once the tracker has the value of trial 0, a doubt takes it back."""
        self._project.config(IGNORES_ITS_PARAMETER, track=track, space={"x": [1, 2, 3, 4]})
        hold, sweep = self._project.write("hold", ""), self.start()
        wait_until(once, timeout=200)
        hold.unlink()
        assert sweep.wait() == 2, sweep.output()
        assert self._project.trials()[0]["outcome"] == "doubted"

    def start(self, *arguments, wait=200):
        """`sweep start`, by default with a wait at exit that no load on the machine uses up."""
        program = (
            "import sweeper.cli, sweeper.views.trackers.view as view;"
            f"view.BRIEF_WAIT = view.LONG_WAIT = {wait}; sweeper.cli.main()"
        )
        return self._project.background("-c", program, "start", "demo.yaml", *arguments)

    def finish(self, *arguments):
        sweep = self.start(*arguments)
        assert sweep.wait() == 0, sweep.output()
        return sweep.output()


@pytest.fixture
def tracked(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return Tracked(project)
