import pytest

import sweeper
from tests.project import wait_until

SOURCE = """
    import random

    def objective(trial, epochs):
        x = trial.suggest_float("x", 0, 1)
        secret = 6 * 7
        print(f"x={x} epochs={epochs} draw={random.random()}")
        if x > 0.9:
            raise ValueError("too large")
        (trial.dir / "model").write_text(str(epochs))
        return x
"""


@pytest.fixture
def demo(project):
    project.config(SOURCE, objective_args={"epochs": 1}, n_trials=2, enqueue=[{"x": 1}, {"x": 0.5}])
    return project


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_try_tests_a_config_before_any_sweep(demo):
    assert "x=0.25 epochs=1" in demo.sweep("try", "demo.yaml", "--param", "x=0.25").stderr
    assert not (demo.path / "sweeps").exists()
    assert not list(demo.temporary.iterdir())


@pytest.mark.slow
def test_try_and_logs_revisit_a_trial_and_change_nothing(demo):
    demo.sweep("start", "demo.yaml")
    before = contents(demo.path / "sweeps")

    assert demo.sweep("logs", "demo.yaml", "best").stdout == demo.log(1)
    assert "7" in demo.sweep("logs", "sweeps/demo", 7, status=2).stderr

    again = demo.sweep("try", "sweeps/demo", 0, "--pdb", input="p secret\nq\n", status=1)
    assert demo.log(0).splitlines()[0] in again.stdout
    assert "(Pdb) 42" in again.stdout
    assert "ValueError: too large" in again.stderr

    demo.sweep("try", "sweeps/demo", "best", "--set", "objective_args.epochs=9", "--out", "final")
    assert (demo.path / "final" / "model").read_text() == "9"

    study = sweeper.Sweeper.from_config("demo.yaml")
    assert study.try_trial("best") == 0.5
    assert study.try_trial(0, params={"x": 0.125}, out="mine") == 0.125
    assert (demo.path / "mine" / "model").exists()
    with pytest.raises(sweeper.SweeperError, match="too large"):
        study.try_trial(0)
    assert contents(demo.path / "sweeps") == before


def test_logs_follows_a_trial_until_it_ends(project):
    source = """
        import os, time

        def objective(trial):
            print("first")
            while not os.path.exists("go"):
                time.sleep(0.02)
            os.write(1, b"\\xff last\\n")
            return 1.0
    """
    project.config(source, n_trials=1)
    coordinator = project.start()
    log = project.path / "sweeps/demo/trials/0000/output.log"
    wait_until(lambda: log.exists() and "first" in log.read_text())
    follower = project.background("-m", "sweeper", "logs", "sweeps/demo", 0, "--follow")
    wait_until(lambda: "first" in follower.output())
    project.write("go", "")
    assert (coordinator.wait(), follower.wait()) == (0, 0)
    assert follower.output().endswith(" last\n")


@pytest.mark.ci
def test_a_study_made_from_python_says_how_to_try_a_trial_from_python(project):
    start = (
        "from sweeper import Sweeper\nobjective = lambda trial: 1 / trial.suggest_int('x', 0, 1)\n"
    )
    settings = "n_trials=2, enqueue=[{'x': 0}, {'x': 1}]"
    done = project.python(project.write("run.py", f"{start}Sweeper(objective, {settings}).run()"))
    hint = done.stdout.partition("again: ")[2].splitlines()[0].replace("...", "objective")
    again = project.python(project.write("run.py", start + hint), status=1)
    assert "SweepFailed: the trial ended as error: ZeroDivisionError" in again.stderr
    [folder] = (project.path / "sweeps").glob("*/")
    assert "try_trial" in project.sweep("try", folder, "0", status=2).stderr
