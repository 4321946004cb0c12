"""What a script is told, and gets, when it confirms."""

SCRIPT = """
    import sweeper

    def objective(trial):
        return trial.suggest_float("x", 0, 1) / 1e6 + trial.seed % 7

    sweep = sweeper.Sweeper(objective, name="demo", seed=0, n_trials=3, MORE)
"""


def test_confirm_follows_the_setting_and_no_summary_advises_the_command(project):
    first = project.python(project.write("s.py", SCRIPT.replace("MORE", "") + "    sweep.run()"))
    script = SCRIPT.replace("MORE", "confirm={'top': 2, 'seeds': 2}") + "    sweep.confirm()\n"
    second = project.python(project.write("s.py", script))
    confirmed = project.status()["confirmed"]
    assert (len(confirmed["candidates"]), len(confirmed["seeds"])) == (2, 2)

    # The gap between two settings varies with the seed by too much for two seeds to settle it.
    script = SCRIPT.replace("MORE", "").replace(
        "/ 1e6 + trial.seed % 7", "* (1 + trial.seed % 101)"
    )
    script += "    sweep.run(fresh=True)\n    sweep.confirm(top=2, seeds=2)"
    third = project.python(project.write("s.py", script))
    assert ".confirm()" in first.stdout and ".confirm(seeds=" in third.stdout
    assert all("sweep confirm" not in each.stdout + each.stderr for each in (first, second, third))
