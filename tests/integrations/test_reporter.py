"""What the callbacks share, which needs no framework."""

import os

import pytest

from sweeper_workers.trial.checkpoints import Checkpoints

SEEDED = """
    from sweeper.integrations._reporter import Reporter

    def objective(trial):
        Reporter("loss").begin(None, SEED, "Use the trial's seed.")
        return trial.number
"""
CONFIRM = {"top": 1, "seeds": 2}


def test_a_fixed_seed_stops_a_sweep_that_confirms_and_the_mended_study_goes_on(project):
    trials = project.run(SEEDED.replace("SEED", "7"), status=2, n_trials=3, confirm=CONFIRM)
    assert [trial["outcome"] for trial in trials] == ["complete", "doubted"]
    assert "seeded with 7, not with the trial's seed" in project.last.stderr
    mended = SEEDED.replace("SEED", "(31 * trial.seed + 1) % 2**32")
    trials = project.run(mended, n_trials=3, confirm=CONFIRM)
    assert [trial["outcome"] for trial in trials].count("complete") == 3


@pytest.mark.parametrize("seed", ["trial.params['seed']", "trial.params['seed'] + 1"])
def test_a_seed_that_follows_from_a_parameter_is_no_doubt(project, seed):
    space = {"seed": [41, 42]}
    project.run(SEEDED.replace("SEED", seed), n_trials=4, space=space, confirm=CONFIRM)


def test_a_marked_checkpoint_that_another_trial_has_overwritten_is_not_given(tmp_path):
    weights = tmp_path / "shared" / "weights"
    weights.parent.mkdir()
    weights.write_text("ours")
    checkpoints = Checkpoints(tmp_path / "trial" / "checkpoints")
    checkpoints.mark(weights.parent)
    assert checkpoints.last == weights.parent
    os.utime(weights, (0, weights.stat().st_mtime + 1))
    assert checkpoints.last is None
