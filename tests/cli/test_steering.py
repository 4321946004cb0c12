"""`sweep add`, `cancel` and `set`, on a sweep that runs and on one that does not."""

import json
import os
import stat
from pathlib import Path

import pytest

from sweeper.access.opening import open_study
from sweeper.access.reading import find_folder
from sweeper.config.loading import load_config
from sweeper.coordinator.control import send
from sweeper.errors import ConfigError
from sweeper.study.manifest import Origin
from sweeper.study.steering import SteeringCommand
from tests.project import REPOSITORY, wait_until

# A trial ends when the test makes a file with its number, or the file `all`.
OBJECTIVE = """
    import os, time

    def objective(trial):
        trial.report(1, 0)
        print("began")
        while not (os.path.exists(str(trial.number)) or os.path.exists("all")):
            time.sleep(0.02)
        return trial.params["x"]
"""
SPACE = {
    "x": {"low": 0.0, "high": 1.0},
    "kind": ["a", "b"],
    "depth": {"choices": [1, 2], "when": {"kind": "b"}},
}


def steer(kind, *assignments, **fields):
    """What the `sweep` command does, without the cost of a new interpreter."""
    command = SteeringCommand(kind=kind, assignments=assignments, **fields)
    return "\n".join(send(find_folder(Path("sweeps/demo")), command))


def running(project):
    if not Path("sweeps/demo/study.json").exists():
        return []
    return [
        t["number"] for t in project.trials() if t["outcome"] == "running" and t["last_step"] == 0
    ]


def stored_settings():
    return json.loads(Path("sweeps/demo/study.json").read_text())["settings"]


def test_commands_steer_a_running_sweep_and_survive_its_kill(project):
    project.config(OBJECTIVE, space=SPACE, n_trials=4, pruner="none", retries=2)
    sweep = project.start()
    wait_until(lambda: running(project) == [0])
    assert stat.S_IMODE(os.stat("sweeps/demo/.run/commands").st_mode) == 0o700

    project.sweep("add", "sweeps/demo", "--param", "x=0.25", "--param", "depth=2")
    said = project.sweep("set", "demo.yaml", "n_jobs=2", "n_trials=6").stderr
    assert "n_jobs: was 1, is now 2" in said
    wait_until(lambda: running(project) == [0, 1])
    assert project.trials()[1]["params"] == {"x": 0.25, "kind": "b", "depth": 2}

    steer("set", "n_jobs=1", "space.x.low=3", "space.x.high=4", "space.kind=[b, c]")
    assert running(project) == [0, 1]
    project.sweep("cancel", "sweeps/demo", 0)
    wait_until(lambda: project.trials()[0]["outcome"] == "cancelled")
    assert (project.status()["spent"], project.status()["n_trials"]) == (1, 6)
    Path("1").touch()
    wait_until(lambda: running(project) == [2])
    assert len(project.trials()) == 3 and 3 <= project.trials()[2]["params"]["x"] <= 4
    with pytest.raises(ConfigError, match=r"trial 1 has already ended \(complete\)"):
        steer("cancel", trial=1)

    steer("add", "x=3.5", "kind=c")
    sweep.kill()
    wait_until(lambda: not project.processes())
    assert "next run" in steer("cancel", trial=2)
    steer("add", "x=3.75")
    Path("all").touch()
    said = project.sweep("start", "demo.yaml").stderr
    assert "n_trials is 6, from `sweep set`" in said
    trials = project.trials()
    assert [t["outcome"] for t in trials] == [
        "cancelled",
        "complete",
        "cancelled",
        *["complete"] * 3,
    ]
    assert [t["attempts"] for t in trials] == [1] * 6
    assert [t["params"]["x"] for t in trials[3:5]] == [3.5, 3.75]
    assert trials[3]["params"]["kind"] == "c" and 3 <= trials[5]["params"]["x"] <= 4

    # An added trial runs although the budget is spent, and the config wins once it is edited.
    steer("add", "x=3.25")
    project.config(OBJECTIVE, space=SPACE, n_trials=5, pruner="none")
    said = project.sweep("start", "demo.yaml").stderr
    assert "n_trials is now 5, in place of 6 from `sweep set`" in said
    assert [t["params"]["x"] for t in project.trials()[6:]] == [3.25]
    assert stored_settings()["space"]["kind"] == ["b", "c"]

    steer("set", "n_trials=8")
    project.sweep("resume", "sweeps/demo", "--n-jobs", 2)
    assert len(project.trials()) == 8 and stored_settings()["n_jobs"] == 2


def test_a_command_is_checked_like_a_config_and_a_refused_one_changes_nothing(project):
    Path("all").touch()
    project.run(OBJECTIVE, space=SPACE, defaults={"x": 0.5})
    before = Path("sweeps/demo/study.json").read_bytes()
    for kind, assignments, problem in [
        ("set", ["n_jobs=2", "n_trials=0"], "n_trials: .*1"),
        ("set", ["n_job=2"], "did you mean `n_jobs`"),
        ("set", ["sampler=random"], "change it in the config"),
        ("set", ["n_jobs"], "KEY=VALUE"),
        ("set", ["budget=3x"], "only its amount"),
        ("set", ["space.x.low=2"], "must not be above `high`"),
        ("set", ["space.x.high=0.25"], "defaults.x"),
        ("set", ["space.x=[0.5, 1]"], "the stored study cannot hold this"),
        ("set", ["space.kinds=[a]"], "did you mean `kind`"),
        ("set", ["space.kind=[a]"], "space.depth.when"),
        ("add", ["x=7"], "x: .*from 0.0 to 1.0"),
        ("add", ["kind=a", "depth=1"], "exists only when `kind` is"),
        ("add", ["deph=1"], "did you mean `depth`"),
        ("add", [], "nothing to add"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            steer(kind, *assignments)
    assert "has no trial 99" in project.sweep("cancel", "sweeps/demo", 99, status=2).stderr
    assert Path("sweeps/demo/study.json").read_bytes() == before

    steer("set", "space.depth=[1, 4]", "timeout=1h")
    assert stored_settings()["space"]["depth"] == {"choices": [1, 4], "when": {"kind": ["b"]}}
    assert stored_settings()["n_trials"] == 20

    steer("add", "x=0.9")
    assert "warning" not in steer("set", "space.x.high=0.95")
    assert 'the added trial {"x": 0.9} no longer fits' in steer("set", "space.x.high=0.8")


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", sorted((REPOSITORY / "configs").glob("*.yaml")), ids=lambda path: path.stem
)
def test_what_is_set_holds_in_the_next_run_and_leaves_the_rest_of_a_config_alone(project, config):
    settings = load_config(config, {"name": "demo", "storage": "sqlite:///demo.db"})

    def next_run(**overrides):
        origin = Origin(config=config, overrides=overrides)
        opened = open_study(settings.model_copy(update=overrides), origin)
        opened.close("finished")
        return opened.settings.to_plain()

    before = next_run()
    space = {f"space.{name}": json.dumps(each) for name, each in before["space"].items()}
    steer("set", "retries=7", *(f"{key}={text}" for key, text in space.items()))
    assert next_run() == next_run() == before | {"retries": 7}
    assert next_run(retries=before["retries"]) == next_run() == before


def test_a_sweep_from_python_takes_new_limits_and_values_for_what_it_suggests(project):
    project.write(
        "main.py",
        """
        import time, optuna, sweeper

        def objective(trial):
            trial.suggest_categorical("size", [16, 32])
            trial.report(1, 0)
            time.sleep(600)

        sampler = optuna.samplers.RandomSampler()
        sweeper.Sweeper(objective, name="demo", sampler=sampler, n_trials=2, n_jobs=1).run()
        """,
    )
    script = project.background("main.py")
    wait_until(lambda: running(project) == [0])
    with pytest.raises(ConfigError, match=r"size: .*16, 32"):
        steer("add", "size=64")
    steer("add", "size=32")
    assert "keep their limits" in steer("set", "trial_timeout=0.5s")
    steer("cancel", trial=0)
    script.wait()
    first, second = project.trials()
    assert first["outcome"] == "cancelled"
    assert (second["outcome"], second["params"]) == ("timeout", {"size": 32})
    assert "0.5" in second["reason"]


@pytest.mark.slow
def test_a_grid_takes_new_points_and_a_budget_a_new_amount(project):
    project.config(OBJECTIVE, space={"x": [1, 2]}, sampler="grid", pruner="none")
    sweep = project.start()
    wait_until(lambda: running(project) == [0])
    steer("set", "space.x=[1, 3, 4]")
    Path("all").touch()
    assert sweep.wait() == 0
    assert [trial["params"]["x"] for trial in project.trials()] == [1, 3, 4]

    Path("all").unlink()
    source = OBJECTIVE.replace('print("began")', "trial.should_prune()")
    project.config(source, space={"x": SPACE["x"]}, budget="8h", sampler="random")
    sweep = project.start("--fresh")
    wait_until(lambda: running(project) == [0])
    steer("set", "budget=0.1s")
    Path("all").touch()
    assert sweep.wait() == 0
    assert project.status()["budget"]["total"] == 0.1 and len(project.trials()) == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's file")
def test_a_command_in_another_users_file_is_not_taken(project):
    project.config(OBJECTIVE, space=SPACE, n_trials=1)
    sweep = project.start()
    wait_until(lambda: running(project) == [0])
    foreign = project.write("foreign", SteeringCommand(kind="cancel", trial=0).model_dump_json())
    os.chown(foreign, 54321, 54321)
    foreign.rename("sweeps/demo/.run/commands/foreign.command")
    answer = Path("sweeps/demo/.run/commands/foreign.answer")
    wait_until(answer.exists)
    assert "refusal" in json.loads(answer.read_text())
    Path("all").touch()
    assert sweep.wait() == 0 and project.trials()[0]["outcome"] == "complete"
