import optuna
import pytest

import sweeper


def test_retries_get_a_fresh_process_and_the_same_trial(project):
    source = """
        import os

        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            with open(trial.dir / "attempts", "a") as file:
                print(trial.attempt, os.getpid(), x, file=file)
            if trial.number == 0 and trial.attempt < 3:
                os.abort()
            if trial.number == 1:
                raise ValueError("always")
            if trial.number == 2:
                raise MemoryError
            return x
    """
    trials = project.run(source, n_trials=3, n_jobs=2, retries=2)
    endings = [(trial["outcome"], trial["attempts"]) for trial in trials]
    assert endings == [("complete", 3), ("error", 3), ("host_oom", 1)]
    lines = (project.path / trials[0]["dir"] / "attempts").read_text().splitlines()
    attempts, pids, draws = zip(*map(str.split, lines), strict=True)
    assert (attempts, len(set(pids)), len(set(draws))) == (("1", "2", "3"), 3, 1)


def test_a_typo_stops_the_sweep_and_its_traceback_is_shown_once(project):
    source = """
        def objective(trial):
            return trial.sugest_float("x", 0, 1)
    """
    trials = project.run(source, status=1, n_trials=50)
    assert [trial["outcome"] for trial in trials] == ["error"] * 5
    assert project.status()["state"] == "failed"
    shown = project.last.stdout + project.last.stderr
    assert shown.count("Traceback (most recent call last)") == 1
    assert "max_failures" in shown


@pytest.mark.ci
def test_failures_of_any_kind_stop_a_sweep_that_never_succeeds(project):
    trials = project.run("objective = lambda trial: float('nan')", status=1, max_failures=2)
    assert [trial["outcome"] for trial in trials] == ["diverged"] * 8


def test_the_summary_groups_failures_by_cause(project):
    source = """
        def objective(trial):
            if trial.number < 6:
                raise ValueError(f"{trial.number} is too small")
            if trial.number < 8:
                raise RuntimeError(f"CUDA out of memory. Tried to allocate {trial.number} GiB")
            return 1.0
    """
    project.run(source, n_trials=9, max_failures=0)
    summary = project.last.stdout
    assert "6 × error, such as trial 0: ValueError: 0 is too small, at train.py:3" in summary
    assert "2 × gpu_oom, such as trial 6: tried to allocate 6.00 GiB, at train.py:5" in summary
    assert "sweeps/demo/trials/0006/output.log" in summary


@pytest.mark.ci
def test_the_sampler_learns_to_avoid_what_fails_late(project):
    source = """
        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            for step in range(3):
                trial.report(1 - x, step)
            if x > 0.75:
                raise MemoryError
            return float("nan") if x > 0.5 else abs(x - 0.2)
    """
    trials = project.run(source, n_trials=50, seed=1, pruner="none")
    assert sum(trial["outcome"] != "complete" for trial in trials[20:]) <= 9
    states = {trial.state for trial in sweeper.load_study("sweeps/demo").trials}
    assert states == {optuna.trial.TrialState.COMPLETE, optuna.trial.TrialState.PRUNED}


def test_three_reports_in_a_row_that_are_not_finite_end_a_trial(project):
    source = """
        import optuna

        def objective(trial):
            for step in range(10):
                trial.report(float("nan") if trial.number or step % 3 else 1.0, step)
                if trial.should_prune():
                    raise optuna.TrialPruned
            return 1.0
    """
    recovering, lost = project.run(source, n_trials=2)
    assert (recovering["outcome"], lost["outcome"]) == ("complete", "diverged")
    assert lost["last_step"] == 2
