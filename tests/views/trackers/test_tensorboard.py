import pytest

pytestmark = pytest.mark.slow


def read(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(run), purge_orphaned_data=False).Reload()


def steps(run):
    events = read(run)
    return {tag: [point.step for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def hyperparameters(run):
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    (content,) = read(run).PluginTagToContent("hparams").values()
    return parse_session_start_info_plugin_data(content).hparams


def test_scalars_stream_and_resuming_duplicates_nothing(project, tracked):
    pytest.importorskip("tensorboard")
    logdir = project.path / "sweeps/demo/tensorboard"
    tracked.configure("tensorboard")
    held = logdir / "0001"
    tracked.kill_mid_trial(lambda: held.exists() and steps(held) == {"value": [0, 1]})
    tracked.finish()
    assert "warning" not in tracked.finish("--n-trials", 4)

    runs = sorted(logdir.iterdir())
    failed = {"value": [0, 1, 2], "val/acc": [0]}
    complete = {**failed, "objective": [0]}
    assert list(map(steps, runs)) == [complete, complete, failed, complete]
    for run, trial in zip(runs, project.trials(), strict=True):
        columns = hyperparameters(run)
        assert columns["x"].number_value == trial["params"]["x"]
        assert columns["sweeper_outcome"].string_value == trial["outcome"]


def test_a_doubt_takes_the_value_back(project, tracked):
    pytest.importorskip("tensorboard")
    run = project.path / "sweeps/demo/tensorboard/0000"
    tracked.doubt("tensorboard", lambda: run.exists() and "objective" in steps(run))
    assert steps(run) == {}
    assert hyperparameters(run)["sweeper_outcome"].string_value == "doubted"
