"""Code that was written for `optuna.Trial` and `optuna.Study`, run in a trial."""

import decimal
import fractions
import pickle

import optuna
import pytest
from optuna.artifacts import get_all_artifact_meta

from sweeper import Sweeper, load_study

pytestmark = pytest.mark.filterwarnings("ignore:.*(GridSampler|Choices for|experimental)")


def sweep(project, source, **settings):
    project.write("train.py", source)
    study = Sweeper("train.py:objective", name="demo", quiet=True, max_failures=1, **settings).run()
    assert {trial.state.name for trial in study.trials} == {"COMPLETE"}, project.trials()
    return study


def test_all_of_a_trial_and_its_study_works_or_says_why_not(project):
    source = """
        import copy, pickle
        import optuna, pytest
        from optuna.artifacts import FileSystemArtifactStore, get_all_artifact_meta, upload_artifact
        from optuna.terminator import report_cross_validation_scores

        def objective(trial):
            study, x = trial.study, trial.suggest_float("x", 0, 1)
            trial.report(x, 3_000_000_000)
            trial.log({"acc": x}, step=3_000_000_000)
            report_cross_validation_scores(trial, [x, 1.0])
            file = {"artifact_store": FileSystemArtifactStore("."), "file_path": __file__}
            for owner in (trial, study):
                key = upload_artifact(**file, study_or_trial=owner)
                assert key in [meta.artifact_id for meta in get_all_artifact_meta(owner)]
            study.set_metric_names(["loss"])
            study.set_user_attr("by", trial.number)
            if not trial.number:
                return x

            plain = optuna.create_study()
            for ours, theirs in ((trial, plain.ask()), (study, plain)):
                for name in {n for n in dir(theirs) if n[0] != "_"} - {"sampler", "pruner"}:
                    getattr(ours, name)
            assert study.best_trials == [study.best_trial] and study.metric_names == ["loss"]
            assert trial.storage.get_trial_params(trial._trial_id) == trial.params
            for refused, why in {
                study.ask: "cannot start other trials",
                lambda: study.optimize(objective): "cannot start other trials",
                lambda: study.tell(trial, 1): "ends by returning",
                lambda: study.add_trial(study.best_trial): "in a callback",
                lambda: study.sampler: "in a callback",
                lambda: setattr(study, "pruner", None): "in a callback",
                lambda: trial.storage.delete_study(0): "in a callback",
                lambda: trial.storage.set_trial_user_attr(0, "a", 1): "own",
                lambda: trial.storage.set_trial_system_attr(trial._trial_id, "sweeper", 1): "key",
            }.items():
                with pytest.raises(Exception, match=why):
                    refused()

            assert pickle.loads(backup := pickle.dumps((study, trial))) == (study, trial)
            assert copy.deepcopy(trial) is trial
            open("backup.pickle", "wb").write(backup)
            return x
    """
    study = sweep(project, source, n_trials=2, sampler="random", pruner="asha")
    first, second = load_study("sweeps/demo").trials
    assert first.intermediate_values == {3_000_000_000: first.value}
    assert first.system_attrs["terminator:cv_scores"] == [first.value, 1.0]
    assert [m.filename for m in get_all_artifact_meta(first, storage=study._storage)] == [
        "train.py"
    ]
    assert len(get_all_artifact_meta(study)) == 2

    backup, trial = pickle.loads((project.path / "backup.pickle").read_bytes())
    assert (backup.best_trial, backup.user_attrs, trial.params) == (first, {"by": 1}, second.params)
    assert isinstance(backup.sampler, optuna.samplers.RandomSampler)
    assert isinstance(backup.pruner, optuna.pruners.SuccessiveHalvingPruner)
    backup.optimize(lambda trial: -1, n_trials=1)
    assert (backup.best_value, len(study.trials)) == (-1, 2)


SHAPES = [(1, 2), (3, 4)]
CHOICES = """
    import fractions, decimal

    def objective(trial):
        shape = trial.suggest_categorical("shape", [(1, 2), (3, 4)])
        kind = trial.suggest_categorical("kind", [fractions.Fraction, decimal.Decimal])
        assert trial.distributions["shape"].choices == ((1, 2), (3, 4))
        earlier = trial.study.trials[: trial.number]
        trial.set_user_attr("repeats", [t.number for t in earlier if t.params == trial.params])
        if trial.number == 3:
            trial.study.enqueue_trial(trial.params, skip_if_exists=True)
            trial.study.enqueue_trial(trial.study.best_params)
        return sum(shape) + len(kind.__name__) / 10
"""


@pytest.mark.parametrize("in_memory", [False, pytest.param(True, marks=pytest.mark.ci)])
def test_choices_that_are_not_json_work_with_grids_queues_and_comparisons(project, in_memory):
    grid = optuna.samplers.GridSampler(
        {"shape": SHAPES, "kind": [fractions.Fraction, decimal.Decimal]}
    )
    given = {"study": optuna.create_study(sampler=grid)} if in_memory else {"sampler": grid}
    study = sweep(project, CHOICES, **given)
    assert sorted(trial.value for trial in study.trials[:4]) == [3.7, 3.8, 7.7, 7.8]
    repeats = [trial.user_attrs["repeats"] for trial in study.trials]
    assert repeats[:4] == [[]] * 4 and len(repeats) == 5
    assert study.trials[repeats[4][0]].value == study.trials[4].value


def test_a_choice_that_is_not_json_can_be_fixed_from_the_script(project):
    fixed = optuna.samplers.PartialFixedSampler({"shape": (3, 4)}, optuna.samplers.RandomSampler())
    study = optuna.create_study(sampler=fixed)
    study.enqueue_trial({"shape": (1, 2), "kind": decimal.Decimal})
    study.enqueue_trial({"kind": decimal.Decimal})
    sweep(project, CHOICES, study=study, n_trials=2)
    assert [trial.value for trial in study.trials] == [3.7, 7.7]


def test_a_fixed_choice_that_cannot_be_told_from_another_is_refused(project):
    choices = [lambda: 1, lambda: 2]
    study = optuna.create_study()
    study.enqueue_trial({"f": choices[1]})
    with pytest.raises(Exception, match=r"several choices are called .*<lambda>"):
        Sweeper(lambda t: t.suggest_categorical("f", choices)(), study=study, n_trials=1).run()


@pytest.mark.ci
def test_a_step_in_tokens_is_stored_or_refused_by_a_database(project, database):
    source = """
        def objective(trial):
            try:
                trial.report(1, 3_000_000_000)
            except ValueError as error:
                trial.set_user_attr("refusal", str(error))
            return 1
    """
    (trial,) = sweep(project, source, storage=database, n_trials=1).trials
    if database.startswith("sqlite"):
        assert trial.intermediate_values == {3_000_000_000: 1}
    else:
        assert "holds steps up to 2147483647" in trial.user_attrs["refusal"]


@pytest.mark.slow
def test_the_objective_of_optuna_search_cv_runs_with_the_terminator(project):
    pytest.importorskip("optuna_integration")
    pytest.importorskip("sklearn")
    script = """
        import optuna, sweeper
        from optuna.terminator import CrossValidationErrorEvaluator
        from optuna_integration import OptunaSearchCV
        from sklearn.datasets import load_iris
        from sklearn.svm import SVC

        def optimize(study, objective, n_trials, **_):
            sweeper.Sweeper(objective, study=study, n_trials=n_trials).run()

        optuna.Study.optimize = optimize
        space = {
            "C": optuna.distributions.FloatDistribution(0.1, 10, log=True),
            "kernel": optuna.distributions.CategoricalDistribution(["rbf", "linear"]),
        }
        search = OptunaSearchCV(SVC(), space, n_trials=2).fit(*load_iris(return_X_y=True))
        assert search.best_score_ > 0.8 and search.best_params_["kernel"] in ("rbf", "linear")
        assert CrossValidationErrorEvaluator().evaluate(search.trials_, search.study_.direction) > 0
    """
    project.python(project.write("search.py", script))


@pytest.mark.ci
def test_the_scripts_own_study_is_the_live_one_in_backups_and_artifacts(project):
    script = """
        import pickle, optuna, sweeper
        from optuna.artifacts import FileSystemArtifactStore, get_all_artifact_meta, upload_artifact

        def objective(trial):
            open("backup.pickle", "wb").write(pickle.dumps(study))
            store = FileSystemArtifactStore(".")
            upload_artifact(artifact_store=store, file_path=__file__, study_or_trial=study)
            return trial.number

        study = optuna.create_study()
        sweeper.Sweeper(objective, study=study, n_trials=3).run()
        assert len(get_all_artifact_meta(study)) == 3
    """
    project.python(project.write("search.py", script))
    backup = pickle.loads((project.path / "backup.pickle").read_bytes())
    assert [trial.value for trial in backup.trials] == [0, 1, None]
