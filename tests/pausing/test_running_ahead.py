"""A command trains on until it is frozen or stopped, and the budget pays for that."""

import sys
from pathlib import Path

import pytest

from sweeper.scheduler.ledger import Ledger
from sweeper_workers.protocol.messages import TrainedOn
from tests.commands.in_memory import Trial

# It trains three steps at once. If it is stopped after that, it first finishes a fourth.
SCRIPT = """
    import os, signal, sys, time

    x, done = float(sys.argv[1]), 0

    def train(count):
        global done
        steps, done = range(done + 1, min(done + count, 12) + 1), done + count
        with open("steps", "a") as file:
            file.write("x" * len(steps))
        os.write(1, "".join(f"epoch {n} loss {x + 1 / n}\\n" for n in steps).encode())

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    while done < 12:
        train(3)
        for _ in range(15):
            time.sleep(0.01)
        if signal.SIGTERM in signal.sigpending():
            sys.exit(train(1))
"""


def test_all_that_a_command_has_trained_is_charged_once(project):
    project.write("train.py", SCRIPT)
    trials = project.run(
        command=f"{sys.executable} train.py {{x}}",
        metric={"name": "loss", "step": "epoch"},
        space={"x": {"low": 0.0, "high": 1.0}},
        enqueue=[{"x": x} for x in (0.1, 0.5, 0.9)],
        budget="2x",
        max_step=12,
        n_trials=3,
    )
    thawed = next(trial for trial in trials if trial["values"])
    assert (thawed["values"], thawed["attempts"]) == ([thawed["params"]["x"] + 1 / 12], 1)
    assert all(trial["last_step"] % 3 == 0 for trial in trials)
    trained = len(Path("steps").read_text())
    assert project.status()["budget"]["spent"] == pytest.approx(trained / 12, abs=1e-3)


def test_under_a_budget_all_waiting_lines_are_reported_before_the_verdict(tmp_path):
    trial = Trial(tmp_path, "loss", may_pause=True)
    scores = trial.attempt("loss=3\nloss=2\n")
    assert (trial.reports, trial.n_asked) == ({0: 3, 1: 2}, 0)
    scores.await_verdict()
    scores.await_verdict()
    assert trial.n_asked == 1
    scores.is_stopping = True
    scores.take_output(b"loss=1\n")
    scores.tell_unreported_steps()
    assert (trial.remarks[-1], len(trial.reports)) == (TrainedOn(step=2), 2)


def test_steps_that_were_never_reported_are_stored_for_a_resume(sweeps):
    def objective(trial):
        try:
            return (yield from trial.train([trial.params["x"] + 1 / n for n in range(1, 9)]))
        finally:
            trial.ask(TrainedOn(step=8))

    trials = sweeps.run(objective, space={"x": [1, 2, 3]}, budget="2x", max_step=8, n_trials=3)
    assert min(trial.last_step for trial in trials) < 8
    assert Ledger.of(trials).steps == 3 * 8 == 8 * sweeps.study.budget.spent
