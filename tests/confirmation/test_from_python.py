"""What a script is told, and gets, when it confirms."""


def objective(trial):
    return trial.suggest_float("x", 0, 1) / 1e6 + trial.seed % 7


def test_confirm_follows_the_setting_and_no_summary_advises_the_command(sweeps, capsys):
    sweeps.run(objective, n_trials=3)
    searched = capsys.readouterr().out
    confirmed = sweeps.sweeper(objective, n_trials=3, confirm={"top": 2, "seeds": 2}).confirm()
    assert (len(confirmed["candidates"]), len(confirmed["seeds"])) == (2, 2)

    # The gap between two settings varies with the seed by too much for two seeds to settle it.
    noisy = sweeps.sweeper(lambda t: t.suggest_float("x", 0, 1) * (1 + t.seed % 101), n_trials=3)
    noisy.run(fresh=True)
    noisy.confirm(top=2, seeds=2)
    told = "".join([*capsys.readouterr(), *sweeps.notices])
    assert ".confirm()" in searched and ".confirm(seeds=" in told
    assert "sweep confirm" not in searched + told


def test_runs_of_an_edited_objective_are_not_added_to_the_earlier_ones(sweeps):
    sweeps.run(lambda trial: trial.seed, n_trials=1)
    before = sweeps.sweeper(lambda trial: trial.seed, n_trials=1).confirm(seeds=2)
    sweeps.edit("new")
    edited = sweeps.sweeper(lambda trial: -trial.seed, n_trials=1)
    assert edited.confirm() == before
    after = edited.confirm(seeds=3)
    assert any("begins anew, because the objective has changed" in n for n in sweeps.notices)
    assert len(after["seeds"]) == 3
    assert after["candidates"][0]["values"] == [-seed for seed in after["seeds"]]
