"""Confirmation with real trials."""

import csv
import json
import os
import re
import signal
from collections import Counter

import pytest

from tests.project import wait_until

SOURCE = """
    import os, random, time

    def objective(trial):
        x = trial.suggest_categorical("x", [1, 2, 3, 4, 5])
        searching = trial.seed == 0
        with open("started", "a") as file:
            print(x, trial.seed, file=file)
        (trial.dir / "model").write_text(f"{x} {trial.seed}")
        trial.report(x, 0)
        assert searching or not trial.should_prune()
        if searching:
            return {3: -9, 1: -8}.get(x, x)  # The luckiest, and then one that only seems stable.
        while trial.number >= 5 and os.path.exists("hold"):
            time.sleep(0.02)
        if x == 1 and trial.number == 1:
            return float("nan")
        return x + random.Random(f"{x} {trial.seed}").gauss(0, 0.01)
"""


def sweep_of(*xs, **settings):
    return {"seed": 0, "n_trials": len(xs), "enqueue": [{"x": x} for x in xs], **settings}


def started(project):
    lines = (project.path / "started").read_text().splitlines()
    return Counter(tuple(map(int, line.split())) for line in lines if not line.endswith(" 0"))


@pytest.mark.ci
def test_the_winner_is_the_best_on_fresh_seeds_and_a_kill_repeats_no_run(project):
    project.run(SOURCE, **sweep_of(3, 3, 1, 2, 5, keep_best=1, n_jobs=2))
    assert project.last.stdout.splitlines()[-1].endswith("sweep confirm sweeps/demo")
    before, journal = project.status(), (project.path / "sweeps/demo/journal.log").read_bytes()
    assert before["confirmed"] is None

    hold = project.write("hold", "")
    process = project.background("-m", "sweeper", "confirm", "demo.yaml", "--seeds", 3)
    wait_until(lambda: len(started(project)) == 7)
    assert "in use" in project.sweep("start", "demo.yaml", "--fresh", status=2).stderr
    os.killpg(process.pid, signal.SIGKILL)
    wait_until(lambda: not project.processes())
    hold.unlink()
    assert project.status()["confirmed"] is None

    done = project.sweep("confirm", project.path / "sweeps/demo", "--json", cwd=project.temporary)
    confirmed = json.loads(done.stdout)
    assert sorted(started(project).values()) == [1] * 7 + [2] * 2
    assert set(started(project)) == {(x, seed) for x in (1, 2, 3) for seed in confirmed["seeds"]}
    best = json.loads((project.path / "sweeps/demo/best.json").read_text())
    assert project.status() == before | {"confirmed": confirmed, "best": best}
    assert (before["best"]["number"], best["number"]) == (0, 3)
    assert (project.path / "sweeps/demo/journal.log").read_bytes() == journal
    assert [each["params"]["x"] for each in confirmed["candidates"]] == [2, 3, 1]
    assert (confirmed["winner"], confirmed["against"], confirmed["verdict"]) == (3, 0, "better")
    low, high = confirmed["gain"]["interval"]
    assert 0.9 < low < confirmed["gain"]["mean"] < high < 1.1
    unstable = confirmed["candidates"][2]
    assert (unstable["values"][0], unstable["mean"], len(unstable["values"])) == (None, None, 3)

    summary = project.sweep("confirm", "demo.yaml", "--seeds", 4).stdout
    assert "Use trial 3: " in summary and "over 4 seeds, better than trial 0 by" in summary
    assert (
        "unstable, failed on 1 of 3 seeds, then dropped" in summary
        and "ended as diverged" in summary
    )
    assert project.status()["confirmed"]["seeds"][:3] == confirmed["seeds"]
    assert started(project).total() == 11 + 2
    winner = json.loads((project.path / "sweeps/demo/winner.json").read_text())
    assert winner["params"] == {"x": 2}
    assert (project.path / "sweeps/demo/winner/model").read_text() == f"2 {winner['seed']}"
    assert len(list(project.path.glob("sweeps/demo/confirmation/trials/*/files/model"))) == 3
    table = (project.path / "sweeps/demo/confirmation/trials.csv").read_text().splitlines()
    runs = {(row["finalist"], row["params_x"]) for row in csv.DictReader(table)}
    assert runs == {("0", "3"), ("2", "1"), ("3", "2")}
    assert "Use trial 3" in (project.path / "sweeps/demo/report.html").read_text()
    [advised] = re.findall(r"best/: sweep (.*)", project.sweep("show", "sweeps/demo").stdout)
    assert f"seed {winner['seed']}: " in project.sweep(*advised.split()).stdout
    refusal = project.sweep("resume", "sweeps/demo/confirmation", status=2).stderr
    assert "sweep confirm sweeps/demo" in refusal


def test_the_setting_confirms_against_the_defaults_and_drops_who_is_behind(project):
    settings = sweep_of(2, 5, defaults={"x": 4}, confirm={"seeds": 4}) | {"n_trials": 3}
    project.run(SOURCE, **settings)
    confirmed = project.status()["confirmed"]
    assert (confirmed["winner"], confirmed["against"], confirmed["verdict"]) == (1, 0, "better")
    assert Counter(x for x, _ in started(project)) == {2: 4, 4: 4, 5: 3}
    assert "better than your defaults by" in project.last.stdout
    assert project.last.stdout.count("Best value") == 1
    assert (project.status()["state"], project.status()["spent"]) == ("finished", 3)


@pytest.mark.ci
def test_from_python_the_runs_keep_their_fallback_and_touch_nothing_of_the_script(project):
    script = """
        import json, optuna, sweeper

        calls, count = [], 0

        def objective(trial):
            global count
            count += 1
            size = trial.fallback("size", ["large", "small"])
            if size == "large":
                print("large", file=open("large", "a"), flush=True)
                raise MemoryError
            x = trial.suggest_float("x", 0, 1)
            return x * trial.study.user_attrs["scale"] + trial.seed % 1000 / 1e6

        if __name__ == "__main__":
            sampler = optuna.samplers.RandomSampler(0)
            study = optuna.create_study(direction="maximize", sampler=sampler)
            study.set_user_attr("scale", 2)
            called = [lambda study, trial: calls.append(trial.number)]
            sweep = sweeper.Sweeper(objective, study=study, callbacks=called, carry_globals="count")
            sweep.run(2)
            before = count
            confirmed = sweep.confirm(seeds=2)
            assert sweep.confirm(seeds=2) == confirmed
            assert (calls, count, len(study.trials)) == ([0, 1], before, 2)
            assert confirmed["winner"] == study.best_trial.number
            assert abs(confirmed["candidates"][0]["mean"] - study.best_value) < 1e-3
    """
    project.python(project.write("script.py", script))
    assert (project.path / "large").read_text().count("large") == 2
    assert len(project.trials("sweeps/objective/confirmation")) == 4


@pytest.mark.slow
def test_a_command_that_ignores_the_seed_is_warned_of_and_gets_no_certainty(project):
    space = {"x": [1, 2]}
    project.run(command="echo loss={x}", metric="loss", space=space, sampler="grid")
    # A finalist still runs when its value has since been taken out of the space.
    project.sweep("start", "demo.yaml", "--set", "space.x=[2, 3]")
    done = project.sweep("confirm", "sweeps/demo", "--top", 2, "--seeds", 2)
    assert done.stderr.index("no {seed}") < done.stderr.index("started")
    assert "ignores `trial.seed`" in done.stdout and "±" not in done.stdout
    confirmed = project.status()["confirmed"]
    assert (confirmed["verdict"], confirmed["gain"]) == ("unclear", {"mean": 1, "interval": None})


@pytest.mark.slow
def test_when_every_run_fails_the_next_confirmation_begins_anew(project):
    project.write("data", "1")
    project.run("def objective(trial): return int(open('data').read()) + trial.seed", n_trials=1)
    (project.path / "data").unlink()
    failed = project.sweep("confirm", "demo.yaml", "--seeds", 2, status=1)
    assert "FileNotFoundError" in failed.stderr and project.status()["confirmed"] is None
    project.write("data", "1")
    assert "only finalist" in project.sweep("confirm", "demo.yaml", "--seeds", 2).stdout
    confirmed = project.status()["confirmed"]
    assert confirmed["candidates"][0]["values"] == [seed + 1 for seed in confirmed["seeds"]]
    assert (confirmed["against"], confirmed["verdict"]) == (None, "unclear")


@pytest.mark.slow
def test_a_script_with_no_name_and_two_ranks_goes_on_with_its_confirmation(project):
    script = """
        import os, time, sweeper

        def objective(trial):
            with open("started", "a") as file:
                print(os.environ["RANK"], trial.seed, file=file)
            while trial.seed and trial.number == 1 and os.path.exists("hold"):
                time.sleep(0.02)
            return trial.seed

        if __name__ == "__main__":
            sweep = sweeper.Sweeper(objective, seed=0, ranks_per_trial=2)
            sweep.run(1)
            print(sweep.confirm(seeds=4))
    """
    script, hold = project.write("script.py", script), project.write("hold", "")
    project.write("started", "")
    process = project.background(script)
    wait_until(lambda: len(started(project)) == 4)
    process.terminate()
    assert process.wait() == 143 and "To go on" in process.output()

    process = project.background(script)
    wait_until(lambda: started(project).total() == 6)
    project.sweep("stop", "sweeps/objective")
    hold.unlink()
    assert process.wait() == 0 and process.output().endswith("None\n")
    assert sorted(started(project).values()) == [1, 1, 2, 2]
    assert [path.name for path in (project.path / "sweeps").iterdir()] == ["objective"]
    assert ".confirm()" in project.sweep("confirm", "sweeps/objective", status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("returned", "settings", "flags", "message"),
    [
        ("float('nan')", {"status": 1}, [], "no completed trial"),
        ("1, 2", {"direction": ["min", "max"]}, [], "several objectives"),
        ("1", {}, ["--seeds", 1], "2 or more"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(project, returned, settings, flags, message):
    project.run(f"def objective(trial): return {returned}", n_trials=1, **settings)
    assert message in project.sweep("confirm", "demo.yaml", *flags, status=2).stderr
    assert not (project.path / "sweeps/demo/confirmation").exists()
