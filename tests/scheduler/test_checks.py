"""Each doubt stops a sweep that would be wrong, and none stops a sweep that only looks so."""

import json
import random
import time

import pytest

from sweeper import ConfigError
from sweeper.access.reading import read_study
from sweeper.cli import inspect_commands
from sweeper.views.status import status_json
from sweeper_workers.protocol import messages as wire

X = {"x": {"low": 0.0, "high": 1.0}}
SCORE = {"command": "python train.py {x}", "metric": "score", "space": X}
BUDGET = {"budget": "8x", "max_step": 8, "sampler": "random"}
TRIALS = pytest.param({"n_trials": 7}, id="trials")
IN_SQLITE = pytest.param(
    {"n_trials": 7, "storage": "sqlite:///a.db"}, id="sqlite", marks=pytest.mark.ci
)
LIMITS = pytest.mark.parametrize(
    "limit", [TRIALS, pytest.param(BUDGET, id="budget", marks=pytest.mark.ci), IN_SQLITE]
)


def following(curve):
    """An objective whose value at each of 8 steps is `curve(x, step)`."""
    return lambda trial: trial.train([curve(trial.params["x"], step) for step in range(1, 9)])


def falling(x, step):
    return x + 1 / step


def climbing(x, step):
    return x - 1 / step


def outcomes(trials):
    return [str(trial.outcome) for trial in trials]


def sound(trials):
    return [trial for trial in trials if trial.outcome != "doubted"]


def assert_nothing_counts(sweeps):
    study = sweeps.study
    assert set(outcomes(study.trials)) == {"doubted"}
    assert study.spent == 0 and not any(trial.values for trial in study.study.trials)


# The direction.


@pytest.mark.parametrize(
    ("metric", "curve", "direction"),
    [
        ("val_iou", climbing, "maximize"),
        ("val_loss", climbing, "minimize"),
        ("score", falling, "minimize"),
        ("score", lambda x, step: x + abs(step - 4), "minimize"),
    ],
)
def test_a_plain_name_or_a_falling_curve_settles_the_direction(sweeps, metric, curve, direction):
    trials = sweeps.run(following(curve), **SCORE | {"metric": metric}, n_trials=2)
    assert (outcomes(trials), sweeps.study.directions) == (["complete"] * 2, (direction,))


def test_one_training_that_diverges_does_not_put_the_direction_in_doubt(sweeps):
    objective = following(lambda x, step: step if x == 1 else falling(x, step))
    trials = sweeps.run(objective, **SCORE, n_trials=3, enqueue=[{"x": 0.5}, {"x": 1.0}])
    assert outcomes(trials) == ["complete"] * 3


@LIMITS
def test_a_climbing_curve_asks_for_a_direction_and_its_trial_is_kept(sweeps, limit):
    told = sweeps.doubt(following(climbing), **SCORE, **limit)
    assert "`score` has no `direction`, and it climbed" in told and 'direction="maximize"' in told
    assert outcomes(sound(sweeps.study.trials))[0] == "complete"
    assert "has no `direction`" in sweeps.doubt(following(climbing), **SCORE, **limit)
    assert status_json(sweeps.study)["best"] is None
    with pytest.raises(ConfigError, match="has no `direction`"):
        inspect_commands.top([sweeps.folder], 3, as_json=True)

    trials = sweeps.run(following(climbing), **SCORE, **limit, direction="maximize")
    assert (trials[0].outcome, trials[0].record.attempts) == ("complete", 1)
    assert sweeps.study.study.best_value == max(t.values[0] for t in trials if t.values)
    assert (sweeps.study.state, sweeps.study.doubt) == ("finished", None)


def test_a_single_value_with_no_plain_name_asks_for_a_direction(sweeps):
    assert "neither its name nor its curve" in sweeps.doubt(lambda trial: 1.0, **SCORE)


def test_a_study_with_no_name_goes_on_after_a_doubt(sweeps):
    with pytest.raises(ConfigError, match='direction="maximize"'):
        sweeps.sweeper(lambda trial: 1.0, **SCORE, name=None).run(2)
    sweeps.sweeper(lambda trial: 1.0, **SCORE, name=None, direction="maximize").run(2)
    (folder,) = sweeps.folder.parent.iterdir()
    assert outcomes(read_study(folder).trials) == ["complete"] * 2


def naming(metric, curve):
    def objective(trial):
        trial.ask(wire.NameMetric(name=metric))
        return following(curve)(trial)

    return objective


@pytest.mark.parametrize(
    ("metric", "settings", "told"),
    [
        ("val_acc", {}, "reports `val_acc`, but the study is to minimize"),
        ("val_loss", {"direction": "maximize", "pruner": "median"}, "is to maximize"),
        ("score", {}, "`score` has no `direction`, and it climbed"),
    ],
)
def test_a_callbacks_metric_that_goes_the_other_way_stops_the_sweep(sweeps, metric, settings, told):
    assert told in sweeps.doubt(naming(metric, climbing), space=X, n_trials=5, **settings)
    assert len(sweeps.study.trials) <= 2


@pytest.mark.parametrize(
    ("objective", "settings"),
    [
        (naming("val_loss", falling), {}),
        (naming("score", falling), {}),
        (naming("val_acc", climbing), {"direction": "maximize"}),
        (naming("val_loss", falling), {"direction": "maximize", "pruner": "none"}),
        (following(climbing), {}),
    ],
)
def test_an_objective_whose_direction_may_well_be_right_goes_on(sweeps, objective, settings):
    assert outcomes(sweeps.run(objective, space=X, n_trials=2, **settings)) == ["complete"] * 2


# A metric that is never given.


def giving_up(numbers, offer=None):
    """These trials soon end without the metric, and the others give it much later."""

    def objective(trial):
        yield 1 if trial.number in numbers else 100
        if trial.number in numbers:
            trial.ask(wire.MetricMissing(offer=offer))
            raise LookupError("the command never printed it")
        return trial.params["x"]

    return objective


@pytest.mark.parametrize(("offer", "count"), [("metric: {name: accuracy}", 1), (None, 3)])
def test_a_metric_that_no_trial_gives_stops_the_sweep_and_costs_no_budget(sweeps, offer, count):
    told = sweeps.doubt(giving_up(range(9), offer), **SCORE | {"metric": "acuracy"}, n_trials=5)
    assert "never printed it" in told and (offer or "Set `metric`") in told
    assert outcomes(sweeps.study.trials) == ["doubted"] * count
    trials = sweeps.run(giving_up([]), **SCORE | {"metric": "accuracy"}, n_trials=5)
    assert (outcomes(sound(trials)), sweeps.study.directions) == (["complete"] * 5, ("maximize",))


@pytest.mark.parametrize(
    ("numbers", "offer", "n_jobs"), [([0, 1], None, 1), ([1, 2, 3], "x", 1), ([1, 2, 3], None, 4)]
)
def test_trials_that_skip_the_metric_in_a_sound_study_are_errors(sweeps, numbers, offer, n_jobs):
    settings = SCORE | {"metric": "loss", "n_trials": 5, "n_jobs": n_jobs}
    trials = sweeps.run(giving_up(numbers, offer), **settings)
    assert outcomes(trials) == ["error" if n in numbers else "complete" for n in range(5)]


# Parameters that never arrive.


def test_a_parameter_that_is_not_in_the_command_stops_the_sweep_at_its_first_result(sweeps):
    settings = SCORE | {"metric": "loss", "space": X | {"y": [1, 2]}}
    told = sweeps.doubt(lambda trial: trial.arguments["x"], **settings)
    assert "the training never gets `y`" in told and "Add {--y} to `command`" in told
    assert_nothing_counts(sweeps)


@pytest.mark.parametrize("n_jobs", [1, 4])
def test_an_objective_that_never_reads_its_parameters_leaves_no_value(sweeps, n_jobs):
    told = sweeps.doubt(lambda trial: float(trial.number), space=X, n_trials=20, n_jobs=n_jobs)
    assert 'Read `trial.params["x"]`' in told
    assert_nothing_counts(sweeps)


@pytest.mark.parametrize(
    ("objective", "space"),
    [
        (lambda trial: trial.params["x"] if trial.number == 2 else 1.0, X),
        (lambda trial: trial.suggest_float("x", 0, 1), X),
        (lambda trial: 1.0, {"seed": [1, 2, 3]}),
        (lambda trial: 1.0, {"x": [1]}),
    ],
    ids=["sometimes read", "suggested", "a seed", "a constant"],
)
def test_parameters_that_need_not_be_read_each_time_stop_nothing(sweeps, objective, space):
    assert outcomes(sweeps.run(objective, space=space, n_trials=4)) == ["complete"] * 4


@LIMITS
def test_trials_that_are_all_the_same_run_stop_the_sweep_and_spend_nothing(sweeps, limit):
    told = sweeps.doubt(following(lambda x, step: 1 / step), space=X, **limit)
    assert "with different parameters were the very same run" in told
    assert_nothing_counts(sweeps)
    assert json.loads((sweeps.folder / "best.json").read_text()) is None

    trials = sound(sweeps.run(following(falling), space=X, **limit))
    assert sweeps.study.study.best_value == min(t.values[0] for t in trials if t.values)
    steps = sum(trial.last_step for trial in trials)
    assert 6.75 * 8 <= steps <= 8 * 8 if limit is BUDGET else len(trials) == 7


@pytest.mark.parametrize("limit", [TRIALS, pytest.param(BUDGET, id="budget", marks=pytest.mark.ci)])
@pytest.mark.parametrize(
    "curve",
    [
        lambda x, step: 0.5,
        lambda x, step: 0.5 if step > 1 else 0.9,
        lambda x, step: max(0.5, falling(x, step) - 0.7),
        lambda x, step: -x * (step == 8),
        lambda x, step: x + abs(step - 3),
        lambda x, step: 1 / step - x * (step > 6),
    ],
    ids=["flat", "plateau", "tied scores", "zero for long", "overfitting", "acts late"],
)
def test_curves_that_only_look_alike_stop_nothing(sweeps, curve, limit):
    trials = sweeps.run(following(curve), space=X, **limit)
    assert sweeps.study.state == "finished" and list(trials) == sound(trials)
    assert limit is not BUDGET or sweeps.study.budget.spent <= 8


@pytest.mark.parametrize("n_jobs", [1, 4])
def test_the_same_runs_are_noticed_long_before_a_budget_is_spent(sweeps, n_jobs):
    def objective(trial):
        return trial.params and trial.train([1 / step for step in range(1, 31)])

    assert "very same run" in sweeps.doubt(
        objective, space=X, budget="20x", max_step=30, n_jobs=n_jobs, sampler="random"
    )
    assert sum(trial.last_step or 0 for trial in sweeps.study.trials) < 8 * 30


@pytest.mark.parametrize("sampler", ["random", "grid"])
def test_the_mended_study_runs_again_all_that_the_user_asked_for(sweeps, sampler):
    def same_run(trial):
        if trial.number == 0:
            sweeps.steer("add", "x=7")
        return following(lambda x, step: 1 / step)(trial)

    settings = {"space": {"x": [*range(8)]}, "sampler": sampler, "n_trials": 8, "pruner": "none"}
    settings |= {"defaults": {"x": 3}, "enqueue": [{"x": 5}]}
    sweeps.doubt(same_run, **settings)
    assert [trial.params["x"] for trial in sweeps.study.trials][:3] == [3, 7, 5]
    assert_nothing_counts(sweeps)

    trials = sound(sweeps.run(following(falling), **settings))
    first = [(trial.record.purpose, trial.params["x"]) for trial in trials[:3]]
    assert first == [("added", 7), ("defaults", 3), ("enqueued", 5)]
    assert outcomes(trials) == ["complete"] * 8
    assert sampler != "grid" or sorted(trial.params["x"] for trial in trials) == [*range(8)]


def with_other_numbers(numbers, kind="printed"):
    """All trials follow one curve, and give `numbers(trial)` too."""

    def objective(trial):
        given = numbers(trial)
        logged = wire.Log(metrics=given, step=None)
        trial.ask(logged if kind == "logged" else wire.PrintedBeside(numbers=given))
        return following(lambda x, step: 1 / step)(trial)

    return objective


@pytest.mark.parametrize("kind", ["printed", "logged"])
def test_another_number_that_differs_shows_that_the_runs_do_also_after_a_resume(sweeps, kind):
    objective = with_other_numbers(lambda trial: {"val_loss": trial.params["x"] + 2}, kind)
    sweeps.run(objective, space=X, n_trials=6)
    assert outcomes(sweeps.run(objective, space=X, n_trials=9)) == ["complete"] * 9


def test_times_and_echoed_parameters_clear_nothing_but_another_number_does(sweeps):
    def numbers(trial):
        varying = dict.fromkeys(("epoch_time", "tok/s", "samples_per_second"), 2.5 + trial.number)
        return {"rate": round(trial.params["x"], 3), "val_loss": 7.0, **varying}

    objective = with_other_numbers(numbers)
    assert "print another number" in sweeps.doubt(objective, space=X, n_trials=6)
    mended = with_other_numbers(lambda trial: {"loss": 1 + trial.params["x"] ** 2})
    assert len(sound(sweeps.run(mended, space=X, n_trials=6))) == 6


# Files that trials share.


def reading(path, *, age=0.0, inherited=True, replaced=False, value=lambda x: x):
    """From the second trial on, each reads a file that was written `age` seconds ago."""

    def objective(trial):
        yield 1 + random.Random(trial.number).random()
        read = wire.FileRead(
            path=path, written=time.time() - age, is_inherited=inherited, is_replaced=replaced
        )
        trial.ask(wire.FilesUsed(reads=(read,) if trial.number else ()))
        return value(trial.params["x"])

    return objective


@pytest.mark.parametrize(
    ("objective", "told"),
    [
        (reading("out/last.ckpt"), "which an earlier trial wrote"),
        (reading("out/state.pkl", replaced=True), "and then wrote it anew"),
        (reading("out/model.pt", value=lambda x: 0.5), "gave an earlier trial's result"),
    ],
)
def test_a_trial_that_feeds_on_another_does_not_count_and_the_first_is_kept(
    sweeps, objective, told
):
    message = sweeps.doubt(objective, space=X, n_trials=3)
    assert told in message and "trial.dir" in message
    assert outcomes(sweeps.study.trials) == ["complete", "doubted"]
    trials = sweeps.run(lambda trial: trial.params["x"], space=X, n_trials=3)
    assert outcomes(trials) == ["complete", "doubted", "complete", "complete"]


@pytest.mark.parametrize("path", ["best.pt", "model.pt"])
def test_trials_that_share_a_checkpoint_side_by_side_both_do_not_count(sweeps, path):
    told = sweeps.doubt(reading(path, inherited=False), space=X, n_trials=3, n_jobs=3)
    assert "trial 1 and trial 2 ran side by side" in told
    assert outcomes(sweeps.study.trials)[1:] == ["doubted"] * 2


@pytest.mark.parametrize(
    "objective",
    [
        reading("cache/dataset.pt"),
        reading("checkpoints/resnet.pth"),
        reading("pretrained/last.ckpt", age=3600),
        reading("best.pt", inherited=False),
    ],
    ids=["a cache", "a download", "from before the sweep", "its own, one trial at a time"],
)
def test_a_file_that_carries_nothing_from_trial_to_trial_stops_nothing(sweeps, objective):
    assert outcomes(sweeps.run(objective, space=X, n_trials=4)) == ["complete"] * 4


def sharing(path, *, written_at, steps, reads_back):
    """Trial 0 writes the file in its second `written_at`, and all later trials read it."""
    began = time.time()

    def objective(trial):
        yield 10
        value = yield from trial.train([falling(trial.params["x"], n + 1) for n in range(steps)])
        read = wire.FileRead(
            path=path, written=began + written_at, is_inherited=trial.number > 0, is_replaced=False
        )
        trial.ask(wire.FilesUsed(reads=(read,) if trial.number or reads_back else ()))
        return value

    return objective


def test_a_model_that_the_first_trials_download_side_by_side_stops_nothing(sweeps):
    began = time.time()

    def objective(trial):
        yield 10
        value = yield from trial.train([falling(trial.params["x"], n + 1) for n in range(3)])
        read = wire.FileRead(
            path="model.bin", written=began + 9, is_inherited=trial.number > 1, is_replaced=False
        )
        trial.ask(wire.FilesUsed(reads=(read,)))
        return value

    assert outcomes(sweeps.run(objective, space=X, n_trials=4, n_jobs=2)) == ["complete"] * 4


@pytest.mark.parametrize(("steps", "reads_back"), [(1, True), (3, False)])
def test_weights_that_the_first_trial_downloads_stop_nothing_even_after_a_resume(
    sweeps, steps, reads_back
):
    objective = sharing("resnet_checkpoint.pth", written_at=9, steps=steps, reads_back=reads_back)
    sweeps.run(objective, space=X, n_trials=2)
    assert outcomes(sweeps.run(objective, space=X, n_trials=4)) == ["complete"] * 4


@pytest.mark.parametrize(
    ("path", "written_at", "steps", "reads_back"),
    [("checkpoint.pt", 35, 30, True), ("checkpoint.pt", 9, 1, False), ("best.pt", 9, 3, True)],
)
def test_what_the_first_trial_trained_is_no_download(sweeps, path, written_at, steps, reads_back):
    objective = sharing(path, written_at=written_at, steps=steps, reads_back=reads_back)
    assert "an earlier trial wrote" in sweeps.doubt(objective, space=X, n_trials=3)


def test_an_edit_between_two_runs_is_warned_of_once(sweeps):
    sweeps.run(lambda trial: 1.0, n_trials=2)
    assert not sweeps.notices
    sweeps.edit("mended")
    sweeps.run(lambda trial: 1.0, n_trials=4)
    assert ["source has changed" in notice for notice in sweeps.notices] == [True]
