"""Studies and trials made up for the views, for what a real sweep cannot stage cheaply."""

from __future__ import annotations

from datetime import datetime, timedelta
from pathlib import Path

import optuna

from sweeper.access.snapshot import StudySnapshot, TrialSnapshot, count_spent
from sweeper.study.layout import StudyFolder
from sweeper.study.record import Outcome, Record


class Stage:
    def __init__(self, path: Path, directions=("minimize",), n_trials=20, **settings):
        self.folder = StudyFolder(path / "demo")
        self.folder.path.mkdir(exist_ok=True)
        self.directions, self.n_trials, self.settings = directions, n_trials, settings

    def trial(
        self, number, *values, outcome=None, params=None, feasible=True, own=True, **record
    ) -> TrialSnapshot:
        """Complete if it has values, and otherwise running."""
        outcome = Outcome(outcome or ("complete" if values else "running"))
        now = datetime.now()
        return TrialSnapshot(
            number=number,
            outcome=outcome,
            values=values or None,
            params=params or {},
            user_attrs={},
            feasible=feasible,
            last_step=None,
            last_report=None,
            started=now - timedelta(seconds=10),
            ended=now if outcome.has_ended else None,
            record=Record(**{"owner": "me", "seed": 1, "attempts": 1, **record}, outcome=outcome),
            folder=self.folder.trial(number) if own else None,
            stored=optuna.trial.create_trial(state=optuna.trial.TrialState.RUNNING),
        )

    def study(self, *trials, state="running") -> StudySnapshot:
        stored = optuna.create_study(directions=list(self.directions))
        for _ in range(max((trial.number + 1 for trial in trials), default=0)):
            stored.ask()
        return StudySnapshot(
            name="demo",
            folder=self.folder,
            state=state,
            n_trials=self.n_trials,
            spent=count_spent(trials),
            directions=self.directions,
            trials=trials,
            settings=self.settings,
            study=stored,
        )

    def write_log(self, number, content: bytes):
        folder = self.folder.trial(number)
        folder.path.mkdir(parents=True, exist_ok=True)
        with folder.log.open("ab") as log:
            log.write(content)
