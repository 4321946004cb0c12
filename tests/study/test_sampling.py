"""What samplers draw after the space has changed, and after failures.

Most of these run the objective in the test's own process, since hundreds of trials are needed.
"""

import itertools
import json
import statistics

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

from sweeper import ConfigError, Sweeper, load_study
from sweeper.access.opening import open_study
from sweeper.config.loading import settings_from
from sweeper.storage import internals
from sweeper.storage.sampling import Sampling
from sweeper.study.manifest import Origin
from sweeper.study.record import Outcome, Record
from tests.project import needs_torch

pytestmark = pytest.mark.filterwarnings(
    "ignore::optuna.exceptions.ExperimentalWarning", "ignore:Choices for a categorical"
)

GP = {"name": "gp", "n_startup_trials": 4}
LEARNING = ["tpe", "cmaes", {"name": "nsga2", "population_size": 6, "mutation_prob": 0.25}]
UNIT = {"low": 0.0, "high": 1.0, "type": "float"}


def name_of(sampler):
    return sampler if isinstance(sampler, str) else sampler["name"]


def in_ci(*cases):
    return [pytest.param(case, marks=pytest.mark.ci) for case in cases]


def settings_of(**settings):
    return settings_from({"name": "demo", "seed": 1, **settings}, in_python=True)


class Run:
    """One run of a study. `space` is declared, and `asks` is what the objective suggests."""

    def __init__(self, source="v1", study=None, **settings):
        self.settings, self.source = settings_of(**settings), source
        self.opened = open_study(self.settings, Origin(objective="demo"), study=study)
        self.sampling = Sampling(
            self.opened.study, self.settings.space, self.opened.earlier_parameters
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.opened.close("finished")

    def begin(self, asks):
        record = Record(owner=self.opened.manifest.owner, seed=0, source=self.source)
        trial = self.sampling.take_up(internals.create_trial(self.opened.study, record, None))
        self.opened.folder.trial(trial.number).files.mkdir(parents=True)
        for name, dimension in settings_of(space=asks).space.items():
            self.sampling.suggest(trial, name, dimension.distribution)
        return trial

    def end(self, trial, result):
        is_value = not isinstance(result, Outcome)
        ending = (
            {"outcome": Outcome.COMPLETE, "values": [result]} if is_value else {"outcome": result}
        )
        self.sampling.tell(trial, Record(owner=self.opened.manifest.owner, seed=0, **ending))

    def draw(self, count, asks, score):
        drawn = []
        while len(drawn) < count and not internals.was_stopped(self.opened.study):
            trial = self.begin(asks() if callable(asks) else asks)
            self.end(trial, score(trial.params))
            drawn.append(trial.params)
        return drawn


def draws(count, space, score, *, declared=True, **settings):
    """The parameters of a further run, whose objective's source changes with its space."""
    with Run(json.dumps(space), space=space if declared else {}, **settings) as run:
        return run.draw(count, space, score)


def budget(sampler):
    return 10 if sampler == GP else 60


def bowl(params):
    return sum((value - 5) ** 2 for value in params.values())


def between(low, high):
    return {"low": float(low), "high": float(high), "type": "float"}


def miss(drawn, name):
    """How far the last third of the draws is from the optimum."""
    return statistics.median(abs(params[name] - 5) for params in drawn[-len(drawn) // 3 :])


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [*LEARNING, "qmc", "random"], ids=name_of)
@pytest.mark.parametrize(
    ("old", "declared"),
    [((0, 1), True), ((0, 1), False), ((-100, 100), True), ((-20, -10), False)],
    ids=["widened", "widened-in-objective", "narrowed", "moved-in-objective"],
)
def test_a_changed_range_is_searched(project, sampler, old, declared):
    settings = {"sampler": sampler, "declared": declared}
    draws(budget(sampler) // 3 + 2, {"x": between(*old), "y": between(4, 6)}, bowl, **settings)
    drawn = draws(budget(sampler), {"x": between(0, 10), "y": between(4, 6)}, bowl, **settings)
    xs = [params["x"] for params in drawn]
    assert all(0 <= x <= 10 for x in xs) and sum(x > 1 for x in xs) > len(xs) / 2
    if sampler == "qmc":  # The first 32 points of the sequence put one into each 32nd.
        assert len({int(x * 3.2) for x in xs[:33]}) == 32
    elif sampler != "random":  # Random draws miss by 2.5.
        assert miss(drawn, "x") < 1.25


@pytest.mark.slow
@pytest.mark.parametrize("declared", [True, False], ids=["declared", "suggested"])
@pytest.mark.parametrize("sampler", LEARNING, ids=name_of)
@pytest.mark.parametrize(("old", "new"), [("x", "xy"), ("xyz", "xy")], ids=["added", "removed"])
def test_the_sampler_still_learns_after_parameters_came_or_went(
    project, sampler, old, new, declared
):
    settings = {"sampler": sampler, "declared": declared}
    draws(budget(sampler) // 3 + 2, dict.fromkeys(old, between(0, 10)), bowl, **settings)
    drawn = draws(budget(sampler), dict.fromkeys(new, between(0, 10)), bowl, **settings)
    assert miss(drawn, "x") < 1.25 and miss(drawn, "y") < 1.25


@pytest.mark.parametrize("sampler", ["tpe", "qmc"])
def test_a_range_that_differs_from_trial_to_trial_is_used_in_full(project, sampler):
    highs = itertools.cycle([1, 10])
    with Run(sampler=sampler) as run:
        drawn = run.draw(40, lambda: {"x": between(0, next(highs))}, bowl)
    assert sum(params["x"] > 1 for params in drawn[21::2]) >= 7


@pytest.mark.parametrize("sampler", ["cmaes", *in_ci(LEARNING[2])], ids=name_of)
def test_failures_steer_the_sampler_under_hyperband_as_under_any_pruner(project, sampler):
    def score(params):
        return Outcome.DIVERGED if params["x"] > 0.5 else (params["y"] - params["x"])

    space, count = {"x": UNIT, "y": UNIT}, budget(sampler)
    steered = draws(count, space, score, sampler=sampler, name="plain", pruner="none")
    assert any(params["x"] > 0.5 for params in steered)
    assert draws(count, space, score, sampler=sampler, pruner="hyperband") == steered
    unsteered = draws(
        count,
        space,
        lambda params: Outcome.PRUNED if params["x"] > 0.5 else score(params),
        sampler=sampler,
        name="unsteered",
    )
    assert unsteered != steered


SEEDED = """
import optuna

def objective(trial):
    x, n = trial.params["x"], trial.suggest_int("n", 1, 9)
    kind = trial.suggest_categorical("kind", ["a", "b"])
    extra = trial.suggest_float("extra", 0, 1) if kind == "a" else 0.5
    if x > 0.65:
        return float("nan")
    for step in range(3):
        trial.report(x + n, step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return x + n + extra
"""


@pytest.mark.parametrize(
    ("sampler", "released"),
    [
        pytest.param("tpe", 96.10908689, marks=pytest.mark.ci),
        pytest.param("cmaes", 118.25180889, marks=pytest.mark.slow),
        pytest.param({"name": "nsga2", "population_size": 4}, 126.74071423, marks=pytest.mark.slow),
        pytest.param("qmc", 133.35564888, marks=pytest.mark.slow),
    ],
    ids=["tpe", "cmaes", "nsga2", "qmc"],
)
def test_a_seeded_sweep_draws_what_the_first_release_drew(project, sampler, released):
    """`released` is the sum of all numbers that version 0.1.0 drew, with Optuna 5.1."""
    project.write("train.py", SEEDED)
    settings = {"name": "demo", "seed": 3, "space": {"x": UNIT}, "sampler": sampler, "quiet": True}
    Sweeper("train.py:objective", **settings).run(14)
    study = Sweeper("train.py:objective", **settings).run(24)
    numbers = [v for trial in study.trials for v in trial.params.values() if v not in ("a", "b")]
    assert sum(numbers) == pytest.approx(released, abs=1e-6)


@pytest.mark.slow
def test_a_widened_range_is_entered_as_the_summary_advises(project):
    source = "def objective(trial): return (trial.params['x'] - 5) ** 2"
    project.run(source, space={"x": UNIT}, n_trials=15, seed=0)
    project.sweep("resume", "sweeps/demo", "--n-trials", 35, "--set", "space.x.high=10.0")
    assert sum(trial["params"]["x"] > 1 for trial in project.trials()[15:]) >= 15


def brute_force(count, space, score=lambda params: 0, **settings):
    return draws(count, space, score, sampler=optuna.samplers.BruteForceSampler(seed=1), **settings)


@pytest.mark.parametrize("declared", [True, False], ids=["declared", "suggested"])
def test_brute_force_runs_just_the_points_that_a_change_has_added(project, declared):
    def points(**space):
        drawn = brute_force(99, space, declared=declared)
        return sorted(tuple(params.values()) for params in drawn)

    assert len(points(n={"low": 1, "high": 2}, k=["a", "b"])) == 4
    assert points(n={"low": 1, "high": 3}, k=["a", "b"]) == [(3, "a"), (3, "b")]
    both = points(n={"low": 1, "high": 3}, k=["a", "b"], new=[[1], [2]])
    assert both == list(itertools.product([1, 2, 3], "ab", [[1], [2]]))


def test_brute_force_goes_on_after_a_trial_fails_between_two_suggestions(project):
    space = {"a": [1, 2], "b": [1, 2]}
    with Run(sampler=optuna.samplers.BruteForceSampler(seed=1)) as run:
        drawn = run.draw(3, space, bowl)
        run.end(run.begin({"a": [1, 2]}), Outcome.ERROR)
        drawn += run.draw(9, space, bowl)
    assert sorted((p["a"], p["b"]) for p in drawn) == [(1, 1), (1, 2), (2, 1), (2, 2)]


@pytest.mark.ci
@pytest.mark.parametrize("lent", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_brute_force_runs_all_its_points_unless_told_otherwise(project, lent):
    source = "def f(trial): return trial.suggest_int('a', 1, 3) * trial.suggest_int('b', 1, 7)"
    project.write("train.py", source)
    sampler = optuna.samplers.BruteForceSampler()
    given = {"study": optuna.create_study(sampler=sampler)} if lent else {"sampler": sampler}
    study = Sweeper("train.py:f", quiet=True, **given).run()
    assert len({str(trial.params) for trial in study.trials}) == len(study.trials) == 21


def by_choice(params):
    return "cba".index(params["opt"]) + params["x"]


@pytest.mark.parametrize("declared", [True, False], ids=["declared", "suggested"])
@pytest.mark.parametrize("sampler", ["tpe", *in_ci(*LEARNING[1:], "qmc")], ids=name_of)
def test_every_sampler_follows_changed_choices(project, sampler, declared):
    for choices in (["a", "b"], ["c", "b"], ["c", "b"], ["a", "b", "c"]):
        space = {"x": UNIT, "opt": choices}
        drawn = draws(16, space, by_choice, sampler=sampler, declared=declared)
        assert {choices[0], "c"} & set(choices) - {"a"} <= {p["opt"] for p in drawn} <= set(choices)


@pytest.mark.slow
@needs_torch
@pytest.mark.parametrize(
    ("test", "arguments"),
    [
        (test_a_changed_range_is_searched, [(0, 1), True]),
        (test_the_sampler_still_learns_after_parameters_came_or_went, ["x", "xy", True]),
        (test_failures_steer_the_sampler_under_hyperband_as_under_any_pruner, []),
    ],
    ids=["widened", "added", "hyperband"],
)
def test_the_same_holds_for_gp_which_is_too_slow_for_every_case(project, test, arguments):
    test(project, GP, *arguments)


def change_choices(storage):
    """Returns what was drawn, after three runs with other choices each."""
    drawn = []
    for choices in (["a", "b"], ["c", "b"], ["b", "a"]):
        space = {"x": UNIT, "opt": choices}
        drawn += (new := draws(6, space, by_choice, storage=storage, sampler="qmc"))
        assert {params["opt"] for params in new} == set(choices)
    return drawn


def test_changed_choices_keep_every_trial_in_a_database(project, database):
    drawn = change_choices(database)
    plain = optuna.load_study(study_name="demo", storage=database)
    assert [trial.params for trial in plain.trials] == drawn


def test_changed_choices_keep_every_trial_in_the_journal_also_for_plain_optuna(project):
    first = draws(2, {"x": UNIT, "opt": ["a", "b"]}, by_choice)
    reader = load_study("sweeps/demo")
    drawn = first + change_choices(None)
    journal = optuna.storages.JournalStorage(JournalFileBackend("sweeps/demo/journal.log"))
    for study in (reader, optuna.load_study(study_name="demo", storage=journal)):
        assert [trial.params for trial in study.trials] == drawn


def test_choices_change_in_a_study_in_memory(project):
    study = optuna.create_study()
    for name, choices in (("one", ["a"]), ("two", ["c"])):
        draws(1, {"x": UNIT, "opt": choices}, by_choice, study=study, name=name)
    assert [trial.params["opt"] for trial in study.trials] == ["a", "c"]


def test_a_journal_of_the_users_own_refuses_other_choices(project):
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(project.path / "own.log")))
    draws(1, {"x": UNIT, "opt": ["a", "b"]}, by_choice, storage=storage)
    with pytest.raises(ConfigError, match=r'space.opt: was \["a", "b"\], is now \["c"\]'):
        draws(1, {"x": UNIT, "opt": ["c"]}, by_choice, storage=storage)
    with pytest.raises(ValueError, match="cannot hold that, so undo it"):
        draws(1, {"x": UNIT, "opt": ["c"]}, by_choice, storage=storage, declared=False)


@pytest.mark.parametrize("storage", [None, *in_ci("sqlite:///study.db")])
def test_the_space_can_change_while_a_trial_runs(project, storage):
    old, new = {"x": UNIT, "opt": ["a"]}, {"x": between(2, 3), "opt": ["c", "b"]}
    with Run(space=old, storage=storage) as run:
        run.draw(11, old, by_choice)
        running = run.begin(old)
        run.sampling.set_space(settings_of(space=new).space)
        drawn = run.draw(12, new, by_choice)
        run.end(running, 9.0)
        with pytest.raises(ConfigError, match=r"space\.x: was"):
            run.sampling.set_space(settings_of(space={"x": [1, 2]}).space)
    assert {p["opt"] for p in drawn} == {"b", "c"} and all(2 <= p["x"] <= 3 for p in drawn)
    stored = load_study("sweeps/demo").trials[running.number]
    assert (stored.state, stored.params["opt"]) == (TrialState.COMPLETE, "a")


@pytest.mark.ci
def test_choices_edited_in_the_objective_reach_it_and_keep_the_earlier_trials(project):
    source = """
        def objective(trial):
            size = trial.suggest_categorical("size", {})
            (trial.dir / "model").write_text(str(size))
            return size
    """
    before = project.run(source.format([16, 32]), n_trials=3, seed=1)
    after = project.run(source.format([64, 32]), n_trials=9, seed=1)
    assert after[:3] == before
    assert {trial["params"]["size"] for trial in after[3:]} == {32, 64}
    for trial in after:
        saved = int((project.path / trial["dir"] / "model").read_text())
        assert trial["values"] == [trial["params"]["size"]] == [saved]


def test_an_unfinished_trial_never_runs_under_the_name_of_a_removed_choice(project):
    with Run() as run:
        trial = run.begin({"opt": ["a"]})
        choices = optuna.distributions.CategoricalDistribution
        assert run.sampling.suggest(trial, "opt", choices(["b", "a"])) == "a"
        with pytest.raises(ValueError, match="'a', which is not among the choices"):
            run.sampling.suggest(trial, "opt", choices(["b"]))
