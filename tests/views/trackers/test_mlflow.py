import math
import os
import signal
import socket
from contextlib import contextmanager, suppress

import pytest

from tests.project import wait_until

pytestmark = pytest.mark.slow

OUTCOME = "sweeper.outcome"


@pytest.fixture
def mlflow(tracked):
    return pytest.importorskip("mlflow")


@contextmanager
def server(project, port):
    process = project.background(
        *("-m", "mlflow", "server", "--backend-store-uri", "sqlite:///server.db"),
        *("--host", "127.0.0.1", "--port", port, "--workers", 1),
        env={**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
    )

    def listens():
        assert process.poll() is None, process.output()
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    try:
        wait_until(listens, timeout=200)
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)


def runs_of(client, name):
    experiment = client.get_experiment_by_name(name)
    runs = client.search_runs([experiment.experiment_id]) if experiment else []
    return sorted(runs, key=lambda run: run.info.run_name)


def steps(client, run):
    history = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return {name: sorted(point.step for point in points) for name, points in history.items()}


def assert_mirrors(client, experiment, status):
    parent, *children = runs_of(client, experiment)
    assert (parent.info.run_name, parent.info.status) == ("demo", "FINISHED")
    assert parent.data.metrics == {"best_objective": status["best"]["values"][0]}
    for child, trial in zip(children, status["trials"], strict=True):
        expected = {"value": [0, 1, 2], "val/acc": [0]}
        assert steps(client, child) == expected | ({"objective": [0]} if trial["values"] else {})
        assert child.info.status == ("FINISHED" if trial["values"] else "FAILED")
        assert child.data.params == {"x": str(trial["params"]["x"]), "_odd_ name_": "a"}
        assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert child.data.tags.get("sweeper.reason") == trial["reason"]


def test_metrics_stream_and_resuming_duplicates_nothing(project, tracked, mlflow):
    store = project.path / "sweeps/demo/mlflow.db"

    def has_streamed():
        if not store.exists():
            return False
        client = mlflow.MlflowClient(f"sqlite:///{store}")
        return {"value": [0, 1]} in [steps(client, run) for run in runs_of(client, "demo")[2:]]

    tracked.configure("mlflow")
    tracked.kill_mid_trial(has_streamed)
    assert "warning" not in tracked.finish()
    assert_mirrors(mlflow.MlflowClient(f"sqlite:///{store}"), "demo", project.status())


def test_what_a_dead_or_hung_server_missed_is_sent_by_the_next_run(
    project, tracked, mlflow, reserved
):
    _, port = reserved.getsockname()
    uri = f"http://me:hunter2@127.0.0.1:{port}"
    tracked.configure({"name": "mlflow", "uri": uri, "experiment": "shared"})

    refused = tracked.finish("--n-trials", 1)
    assert refused.count("could not send") == 1
    assert "Connection refused" in refused
    assert "hunter2" not in refused

    reserved.listen()
    hold = project.write("hold", "")
    sweep = tracked.start(wait=0.1)
    with reserved.accept()[0]:
        hold.unlink()
        assert sweep.wait() == 0
    assert "some results are unsent" in sweep.output()
    reserved.close()

    with server(project, port):
        assert "warning" not in tracked.finish()
        assert_mirrors(mlflow.MlflowClient(uri), "shared", project.status())


def test_a_new_sqlite_store_appears_whole_or_not_at_all(project, tracked, mlflow):
    store = project.path / "runs/shared.db"
    tracked.configure({"name": "mlflow", "uri": f"sqlite:///{store}"})
    tracked.kill_mid_trial(lambda: any(path.stat().st_size for path in project.path.rglob("*.db")))
    assert not store.exists()
    assert "warning" not in tracked.finish()
    assert_mirrors(mlflow.MlflowClient(f"sqlite:///{store}"), "demo", project.status())


def test_a_doubt_takes_the_value_back(project, tracked, mlflow):
    store = project.path / "sweeps/demo/mlflow.db"

    def runs():
        return runs_of(mlflow.MlflowClient(f"sqlite:///{store}"), "demo") if store.exists() else []

    tracked.doubt("mlflow", lambda: "complete" in [r.data.tags.get(OUTCOME) for r in runs()])
    parent, first, *others = runs()
    assert len(others) == len(project.trials()) - 1
    assert first.data.tags[OUTCOME] == "doubted" and math.isnan(first.data.metrics["objective"])
    assert parent.data.metrics == {}


def test_a_later_confirmation_sends_its_answer(project, tracked, mlflow):
    source = """
        def objective(trial):
            x = trial.suggest_float("x", 0, 9)
            return x + trial.seed / 2**32 if trial.seed else -x
    """
    project.config(source, track="mlflow", seed=0, n_trials=2, enqueue=[{"x": 1}, {"x": 2}])
    tracked.finish()
    patient = "import sweeper.cli, sweeper.views.trackers.view as v; v.BRIEF_WAIT = 200"
    project.python("-c", f"{patient}; sweeper.cli.main()", "confirm", "demo.yaml", "--seeds", 2)
    client = mlflow.MlflowClient(f"sqlite:///{project.path}/sweeps/demo/mlflow.db")
    parent, *_ = runs_of(client, "demo")
    assert parent.data.metrics == {"best_objective": project.status()["best"]["values"][0]}
    tags = [parent.data.tags[f"sweeper.best_{name}"] for name in ("trial", "is")]
    assert tags == ["0", "the mean of 2 seeds"]
