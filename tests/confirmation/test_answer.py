"""Every front door gives the same answer, and a confirmation spends its runs well."""

import json
import pickle
import random
import re
from collections import Counter
from pathlib import Path

import optuna
import pytest

from sweeper import load_study
from sweeper.analysis.answer import pick_trial
from sweeper.cli import inspect_commands
from sweeper.running import confirm
from sweeper.views.overview import best_trials, list_studies, top_json
from sweeper.views.progress import progress_view
from sweeper.views.report.data import results_data
from sweeper.views.status import status_json
from tests.scheduler.in_memory import Killed

LUCKY = 5


def objective(trial):
    """The true loss is x, but one setting is lucky on the search's seed, which is 0."""
    x = trial.suggest_float("x", -10, 10)
    Path(trial.dir, "model").write_text(str(x))
    if not trial.seed:
        return -5 if x == LUCKY else x
    return x + random.Random(f"{x} {trial.seed}").gauss(0, 0.01)


def search(*xs, defaults=3, **settings):
    enqueue = [{"x": x} for x in xs]
    return {"n_trials": len(xs) + 1, "enqueue": enqueue, "defaults": {"x": defaults}, **settings}


def the_answer(sweeps, returned):
    """Checks that all front doors agree, and returns the content of best.json."""
    study, best = sweeps.study, json.loads((sweeps.folder / "best.json").read_text())
    number, [value], params = best["number"], best["values"], best["params"]
    assert status_json(study)["best"] == list_studies(Path("sweeps"))[0].best == best
    assert top_json(best_trials([study], 1)) == [{"study": "demo", **best}]
    assert pick_trial(study, "best").number == pick_trial(study, "winner").number == number
    for each in returned, load_study(sweeps.folder):
        assert (each.best_trial.number, each.best_value, each.best_params) == (
            number,
            value,
            params,
        )
        assert each.best_trials == [each.best_trial]
    page = results_data(study)["answer"]
    assert (page["number"], page["value"], page["params"]) == (number, value, params)
    assert (page["seeds"], page["interval"]) == (best.get("seeds"), best.get("interval"))
    assert results_data(study)["leaders"] == [number]
    assert float((sweeps.folder / "best/model").read_text()) == params["x"]
    if status_json(study)["confirmed"]:
        assert (sweeps.folder / "winner").readlink() == (sweeps.folder / "best").readlink()
        assert json.loads((sweeps.folder / "winner.json").read_text())["number"] == number
    return best


def test_the_answer_follows_the_verdict_and_then_the_search_again(sweeps, capsys):
    sweeper = sweeps.sweeper(objective, **search(LUCKY, 1, 2, keep_best=1))
    study = sweeper.run()
    assert the_answer(sweeps, study) == {"number": 1, "values": [-5], "params": {"x": LUCKY}}
    assert "This value is from a single run." in capsys.readouterr().out

    [winner, *_] = sweeper.confirm()["candidates"]
    best = the_answer(sweeps, study)
    assert (best["number"], best["values"], best["seeds"]) == (2, [winner["mean"]], 5)
    assert pickle.loads(pickle.dumps(study)).best_value == winner["mean"]
    assert [trial.value for trial in study.trials] == [3, -5, 1, 2]
    assert [each["number"] for each in top_json(best_trials([sweeps.study], 9))] == [2, 3, 0, 1]
    told = capsys.readouterr().out
    assert re.search(r"Best value: \S+ ± \S+ over 5 seeds, in trial 2\n  x  1\n", told)
    assert told.count("95% interval") == 1 and "single run" not in told
    assert "sweep show sweeps/demo\n" in told

    seen = []
    watch = [lambda *_: seen.append(json.loads((sweeps.folder / "best.json").read_text()))]
    study = sweeps.sweeper(objective, **search(LUCKY, 1, 2, 9), callbacks=watch).run()
    assert the_answer(sweeps, study) == best

    study = sweeps.sweeper(objective, **search(LUCKY, 1, 2, 9, 0.5), callbacks=watch).run()
    single = {"number": 5, "values": [0.5], "params": {"x": 0.5}}
    assert the_answer(sweeps, study) == single and seen == [best, single]
    told = capsys.readouterr().out.rpartition("Best value")[2]
    assert "single run" in told and "no longer holds" in told and "Use trial" not in told


def test_luckier_trials_do_not_displace_a_confirmed_winner_without_beating_it(sweeps):
    confirm = {"top": 1, "seeds": 3}
    sweeps.run(objective, **search(1, confirm=confirm))
    for _ in range(2):
        study = sweeps.sweeper(objective, **search(1, LUCKY, confirm=confirm)).run()
        assert the_answer(sweeps, study)["params"] == {"x": 1}
        assert Counter(run.params["x"] for run in sweeps.runs) == {3: 3, 1: 3, LUCKY: 3}


def test_a_verdict_says_that_defaults_which_failed_are_not_compared(sweeps, capsys):
    sweeps.run(lambda t: objective(t) / (t.params["x"] != 3), **search(1, 2, confirm=True))
    assert "Your defaults are not compared, as trial 0 ended as error." in capsys.readouterr().out


def test_a_verdict_outlasts_an_edit_only_until_the_search_goes_on(sweeps):
    def edited(trial):
        return objective(trial) + 2

    confirm = {"top": 1, "seeds": 2}
    sweeps.run(objective, **search(1, confirm=confirm))
    sweeps.edit("new")
    study = sweeps.sweeper(edited, **search(1, confirm=confirm)).run()
    assert study.best_value == pytest.approx(1, abs=0.1)
    assert any("for the code before your edit" in notice for notice in sweeps.notices)
    study = sweeps.sweeper(edited, **search(1, LUCKY, confirm=confirm)).run()
    assert study.best_value == pytest.approx(3, abs=0.1)


def test_defaults_that_win_are_the_answer_and_are_called_so(sweeps, capsys):
    study = sweeps.sweeper(objective, **search(LUCKY, 6, confirm=True)).run()
    best = the_answer(sweeps, study)
    assert (best["number"], best["defaults"]) == (0, True) and results_data(sweeps.study)["answer"][
        "isDefaults"
    ]
    assert Counter(run.params["x"] for run in sweeps.runs) == {3: 5, LUCKY: 3, 6: 3}
    summary = capsys.readouterr().out
    assert "over 5 seeds, with your defaults\n  x  3\n" in summary and "-5" not in summary
    inspect_commands.list_(None, as_json=False)
    inspect_commands.top([sweeps.folder], 1, as_json=False)
    assert capsys.readouterr().out.count("your defaults") == 2


def test_the_users_own_study_gives_the_answer_until_it_goes_on_by_itself(sweeps):
    study = optuna.create_study()
    assert sweeps.sweeper(objective, study=study, **search(LUCKY, 1, confirm=True)).run() is study
    assert study.best_params == {"x": 1}
    study.optimize(lambda trial: -7, n_trials=1)
    assert study.best_value == -7


def test_an_answer_with_a_failed_seed_has_no_mean(sweeps, capsys):
    def unstable(trial):
        value = objective(trial)
        return float("nan") if trial.seed and trial.number == 0 else value

    study = sweeps.sweeper(unstable, n_trials=1, enqueue=[{"x": LUCKY}], confirm=True).run()
    best = the_answer(sweeps, study)
    assert (best["values"], best["failed_seeds"]) == (list(sweeps.runs[1].values), 1)
    assert "from a single run, and 1 seed failed" in capsys.readouterr().out


def test_a_cheap_objective_that_ignores_its_seed_gets_no_certainty(sweeps, capsys):
    sweeps.run(lambda t: t.suggest_float("x", -10, 10), **search(4, 5, 6, confirm=True))
    assert status_json(sweeps.study)["best"]["defaults"]
    assert "ignores `trial.seed`" in capsys.readouterr().out
    sweeps.edit("seeded")
    assert sweeps.sweeper(objective, **search(4, 5, 6)).confirm()["verdict"] == "worse"


CLOSE = search(3.0001, 8, 9, confirm=True)


@pytest.mark.parametrize(
    "last_run", [pytest.param(7, marks=pytest.mark.ci), 16, pytest.param(18, marks=pytest.mark.ci)]
)
def test_further_seeds_go_on_after_a_kill_and_are_not_added_again(sweeps, last_run):
    def killed(trial):
        if trial.seed and trial.number == last_run:
            raise Killed
        return objective(trial)

    with pytest.raises(Killed):
        sweeps.run(killed, **CLOSE)
    assert status_json(sweeps.study)["confirmed"] is None
    sweeps.run(objective, **CLOSE)
    confirmed = status_json(sweeps.study)["confirmed"]
    assert Counter(run.params["x"] for run in sweeps.runs) == {3: 7, 3.0001: 7, 8: 3, 9: 3}
    assert len(set(confirmed["seeds"])) == 7
    assert sweeps.sweeper(objective, **CLOSE).confirm() == confirmed and len(sweeps.runs) == 20
    assert sweeps.sweeper(objective, **CLOSE).confirm(seeds=6)["seeds"][:7] == confirmed["seeds"]


def test_the_count_of_runs_ends_at_its_total(sweeps, capsys, monkeypatch):
    def edited(trial):
        if trial.number == 1:
            sweeps.edit("new")
        return objective(trial)

    def counts_of(objective, **asked):
        capsys.readouterr()
        sweeps.sweeper(objective, **settings).confirm(**asked)
        lines = r"(?m)^run \d+ \(trial \d on seed \d+\) complete.* \[(\d+)/(\d+)\]$"
        counts = [tuple(map(int, each)) for each in re.findall(lines, capsys.readouterr().err)]
        assert all(count <= total for count, total in counts)
        return counts[-1]

    sweeps.run(objective, **(settings := search(1, 8, 9, quiet=False)))
    monkeypatch.setattr(confirm, "progress_view", progress_view)
    assert counts_of(edited, top=1, seeds=2) == (6, 6)
    assert counts_of(objective, top=3, seeds=5) == (18, 18)
    runs = status_json(confirm.read_study(sweeps.folder / "confirmation"))
    assert runs["spent"] == runs["n_trials"] == 18


def test_defaults_that_lost_are_ranked_by_their_mean(sweeps):
    sweeps.run(objective, **search(1, 2, confirm={"top": 1, "seeds": 3}))
    assert [each["number"] for each in top_json(best_trials([sweeps.study], 9))] == [1, 2, 0]
