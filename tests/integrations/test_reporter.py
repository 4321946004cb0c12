"""What the callbacks share, which needs no framework."""

import os
from types import SimpleNamespace

import pytest

from sweeper.integrations._seeds import doubt_fixed_seed
from sweeper_workers.trial.checkpoints import Checkpoints

SEEDED = """
    from sweeper.integrations._reporter import Reporter

    def objective(trial):
        Reporter("loss").begin(None, SEED, "Use the trial's seed.")
        return trial.number
"""
CONFIRM = {"top": 1, "seeds": 2}


@pytest.mark.ci
def test_a_fixed_seed_stops_a_sweep_that_confirms_and_the_mended_study_goes_on(project):
    trials = project.run(SEEDED.replace("SEED", "7"), status=2, n_trials=3, confirm=CONFIRM)
    assert [trial["outcome"] for trial in trials] == ["complete", "doubted"]
    assert "seeded with 7, not with the trial's seed" in project.last.stderr
    mended = SEEDED.replace("SEED", "(31 * trial.seed + 1) % 2**32")
    trials = project.run(mended, n_trials=3, confirm=CONFIRM)
    assert [trial["outcome"] for trial in trials].count("complete") == 3


def doubts_among(trials):
    """Each trial is its own seed, its parameters and the seed on which its framework trains."""
    attributes, doubts = {}, []
    store = SimpleNamespace(ask=lambda request: attributes.update({request.key: request.value}))
    for own, params, seed in trials:
        client = SimpleNamespace(
            assignment=SimpleNamespace(confirms=True, seed=own),
            read={"params": params, "study_system_attrs": attributes}.get,
            connection=store,
            doubt=doubts.append,
        )
        doubt_fixed_seed(client, seed, "")
    return len(doubts)


def test_only_a_seed_that_follows_neither_the_trial_nor_a_parameter_is_a_doubt():
    assert doubts_among([(0, {}, 7), (1, {}, 7)]) == doubts_among([(0, {}, 42)]) == 1
    assert not doubts_among((own, {}, 31 * own + 1) for own in range(4))
    for offset in (0, 1):
        swept = enumerate([41, 41, 42, 42, 41])
        assert not doubts_among((own, {"seed": each}, each + offset) for own, each in swept)


def test_a_marked_checkpoint_that_another_trial_has_overwritten_is_not_given(tmp_path):
    weights = tmp_path / "shared" / "weights"
    weights.parent.mkdir()
    weights.write_text("ours")
    checkpoints = Checkpoints(tmp_path / "trial" / "checkpoints")
    checkpoints.mark(weights.parent)
    assert checkpoints.last == weights.parent
    os.utime(weights, (0, weights.stat().st_mtime + 1))
    assert checkpoints.last is None
