"""`sweep add`, `cancel` and `set`, on a sweep that runs and on one that does not."""

import json
import os
import re
import signal
import stat
import time
from collections import Counter
from pathlib import Path

import pytest
from optuna.distributions import FloatDistribution, IntDistribution

from sweeper.access.opening import open_study
from sweeper.access.reading import find_folder
from sweeper.config.loading import load_config, settings_from
from sweeper.coordinator.control import ask_to_stop, outlook, send
from sweeper.errors import ConfigError, SweeperError
from sweeper.scheduler.messages import AssignTrial
from sweeper.study import study_dirs
from sweeper.study.manifest import Origin, read_manifest
from sweeper.study.steering import SteeringCommand
from sweeper.study.wording import form_fields
from tests.project import REPOSITORY, wait_until
from tests.study.staging import add_trial, opened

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


def steer(kind, *assignments, study="sweeps/demo", **fields):
    """What the `sweep` command does, without the cost of a new interpreter."""
    command = SteeringCommand(kind=kind, assignments=assignments, **fields)
    return "\n".join(send(find_folder(Path(study)), command))


def running(project):
    if not Path("sweeps/demo/study.json").exists():
        return []
    return [
        t["number"] for t in project.trials() if t["outcome"] == "running" and t["last_step"] == 0
    ]


def stored_settings():
    return json.loads(Path("sweeps/demo/study.json").read_text())["settings"]


@pytest.mark.ci
def test_commands_steer_a_running_sweep_and_survive_its_kill(project):
    project.config(OBJECTIVE, space=SPACE, n_trials=4, pruner="none", retries=2)
    sweep = project.start()
    wait_until(lambda: running(project) == [0])
    assert stat.S_IMODE(os.stat("sweeps/demo/.run/commands").st_mode) == 0o700

    sweep.send_signal(signal.SIGSTOP)
    wait_until(lambda: project.status().get("suspended"))
    assert "The sweep is suspended" in project.sweep("status", "sweeps/demo").stdout
    with pytest.raises(SweeperError, match=f"suspended, .* process {sweep.pid} "):
        steer("add", "x=0.125")
    sweep.send_signal(signal.SIGCONT)
    wait_until(lambda: "suspended" not in project.status())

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
    assert steer("cancel", trial=2) == "trial 2 is cancelled"
    assert project.trials()[2]["outcome"] == "cancelled" and project.status()["spent"] == 3
    assert "interrupted, so this applies to the next run" in steer("add", "x=3.75")
    steer("add", "x=3.875")
    *_, unwanted = waiting = project.status()["waiting"]
    assert [each["params"]["x"] for each in waiting] == [3.5, 3.75, 3.875]
    assert f"{unwanted['name']}  x=3.875" in project.sweep("status", "sweeps/demo").stdout
    assert "is withdrawn" in project.sweep("cancel", "sweeps/demo", unwanted["name"]).stderr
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


def test_a_command_is_checked_like_a_config_and_a_refused_one_changes_nothing(sweeps, sweep):
    sweeps.run(first_value, space=SPACE, defaults={"x": 0.5}, sampler="random")
    before = Path("sweeps/demo/study.json").read_bytes()
    for kind, assignments, problem in [
        ("set", ["n_jobs=2", "n_trials=0"], "n_trials: .*1"),
        ("set", ["n_job=2"], "did you mean `n_jobs`"),
        ("set", ["sampler=random"], "change it in the config"),
        ("set", ["n_jobs"], "KEY=VALUE"),
        ("set", ["budget=3x"], "only its amount"),
        ("set", ["space.x.low=2"], "must not be above `high`"),
        ("set", ["space.x.high=0.25"], "defaults.x"),
        ("set", ["space.x=[0.5, 1]"], "cannot hold this:\n.* was 0.0 to 1.0, is now 2 choices"),
        ("set", ["space.kinds=[a]"], "did you mean `kind`"),
        ("set", ["space.kind=[a]"], "space.depth.when"),
        ("add", ["x=7"], "x: .*from 0.0 to 1.0"),
        ("add", ["kind=a", "depth=1"], "exists only when `kind` is"),
        ("add", ["deph=1"], "did you mean `depth`"),
        ("add", [], "nothing to add"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            steer(kind, *assignments)
    assert "has no trial 99" in sweep("cancel", "sweeps/demo", 99, status=2).err
    assert Path("sweeps/demo/study.json").read_bytes() == before

    sweep("set", "sweeps/demo", "space.depth=[1, 4]", "timeout=1h")
    assert stored_settings()["space"]["depth"] == {"choices": [1, 4], "when": {"kind": ["b"]}}
    assert stored_settings()["n_trials"] == 20

    sweep("add", "sweeps/demo", "--param", "x=0.9")
    assert "warning" not in steer("set", "space.x.high=0.95")
    assert "(x=0.9) no longer fits" in steer("set", "space.x.high=0.8")


def first_value(trial):
    return trial.params["x"]


def test_set_answers_in_words_and_a_forms_texts_set_nothing_new(sweeps):
    rate = {"low": 1e-5, "high": 0.1, "log": True}
    sweeps.run(first_value, space=SPACE | {"lr": rate, "n": {"low": 2, "high": 8, "step": 2}})
    said = steer(
        "set",
        *("timeout=5400", "trial_memory=8GiB", "grace_period=0", "space.lr.high=0.5"),
        *("space.n.low=4", "space.depth=[1, 4]", "space.kind=[b, '1', null, [2]]"),
    )
    assert said.splitlines()[:7] == [
        "timeout: was not set, is now 90m",
        "trial_memory: was not set, is now 8GiB",
        "grace_period: was 10s, is now 0s",
        "space.lr: was 1e-05 to 0.1 on a log scale, is now 1e-05 to 0.5 on a log scale",
        "space.n: was whole numbers from 2 to 8 in steps of 2,"
        " is now whole numbers from 4 to 8 in steps of 2",
        "space.depth: was 2 choices (1, 2) when kind is b, is now 2 choices (1, 4) when kind is b",
        'space.kind: was 2 choices (a, b), is now 4 choices (b, "1", null, [2])',
    ]
    before = stored_settings()
    steer("set", *(f"{key}={text or 'null'}" for key, text in form_fields(before).items()))
    assert stored_settings() == before


def test_a_value_that_a_suggested_parameter_can_never_take_is_refused(sweeps):
    def objective(trial):
        trial._suggest("lr", FloatDistribution(1e-4, 0.1, log=True))
        trial._suggest("width", IntDistribution(32, 128, step=32))
        return trial._suggest("layers", IntDistribution(1, 8, log=True))

    sweeps.run(objective, n_trials=1)
    for never in [
        "lr=0",
        "lr=-1",
        "lr=.nan",
        "lr=.inf",
        "lr=true",
        "layers=0",
        "layers=2.5",
        "width=50",
    ]:
        with pytest.raises(ConfigError, match=f"^{never.partition('=')[0]}: "):
            steer("add", never)
    assert steer("add", "lr=1", "width=256", "layers=9").count("outside the range") == 3
    assert sweeps.run(objective, n_trials=1)[1].params == {"lr": 1.0, "width": 256, "layers": 9}


def test_a_command_that_is_sent_again_in_a_later_run_adds_no_second_trial(sweeps):
    sweeps.run(first_value, space=SPACE, n_trials=1)
    for _ in range(3):
        said = steer("add", "x=0.5", id="a" * 32)
        assert len(sweeps.run(first_value, space=SPACE, n_trials=1)) == 2
    assert said == "this trial was added before, and is trial 1"
    with pytest.raises(ConfigError, match="has begun, as trial 1"):
        steer("cancel", trial="added-aaaaaa")
    with pytest.raises(ConfigError, match="has no trial added-b;"):
        steer("cancel", trial="added-b")


def test_a_withdrawn_trial_never_trains_even_if_it_was_just_being_created(sweeps):
    names, trained = [], []

    def objective(trial):
        trained.append(trial.params["x"])
        if trial.number == 0:
            for x in (0.25, 0.5, 0.75):
                names.append(re.search("added-[0-9a-f]+", sweeps.steer("add", f"x={x}")[0])[0])
            sweeps.steer("cancel", trial=names[0])
            perform = sweeps.coordinator.tasks.perform

            def withdraw_first(task):
                if isinstance(task, AssignTrial) and task.trial.params == {"x": 0.5}:
                    sweeps.steer("cancel", trial=names[1])
                return perform(task)

            sweeps.coordinator.tasks.perform = withdraw_first
        return 0

    trials = sweeps.run(objective, space=SPACE, n_trials=1)
    assert trained[1:] == [0.75]
    assert [trial.outcome for trial in trials] == ["complete", "cancelled", "complete"]


def test_what_a_command_will_do_is_told_for_each_state_and_comes_true(sweeps):
    told = {}

    def objective(trial):
        folder = find_folder(sweeps.folder)
        if (add := outlook(folder, read_manifest(folder))["add"]) not in told:
            told[add] = sweeps.steer("add", f"x={len(told) / 10}")
        return trial.params["x"] + trial.seed % 10 / 1000

    sweeper = sweeps.sweeper(objective, space=SPACE, n_trials=2, confirm={"top": 1, "seeds": 2})
    assert len(sweeper.run().trials) == 3
    searching, confirming = told
    assert searching == "It takes the next free slot." and "being confirmed" in confirming
    assert [trial.params["x"] for trial in sweeps.study.trials[1:]] == [0.0, 0.1]

    sweeper.confirm(seeds=3)
    *_, only_confirming = told
    assert only_confirming.startswith("Only the confirmation is running, so this applies to the")
    assert told[only_confirming][-1] == only_confirming and len(sweeps.study.trials) == 3
    assert sweeper.run().trials[3].params["x"] == 0.2


def test_a_trial_that_is_added_past_the_timeout_waits_for_the_next_run(sweeps):
    def objective(trial):
        yield 20
        if trial.number == 0:
            sweeps.steer("add", "x=0.5")
        return 0

    assert len(sweeps.run(objective, space=SPACE, timeout=10)) == 1
    steering = read_manifest(sweeps.study.folder).steering
    assert steering.for_next_run == (*steering.added,) != ()
    assert sweeps.run(objective, space=SPACE, timeout=10)[1].params["x"] == 0.5
    assert not read_manifest(sweeps.study.folder).steering.for_next_run


def test_a_sweep_on_another_machine_is_suspended_once_its_heartbeat_is_old(project):
    with opened(project) as study:
        study.folder.owner.write_text("process 1 on elsewhere, since 2026-01-01 00:00:00")
        study.folder.commands.mkdir()
        study.folder.heartbeat.touch()
        assert "suspended" not in project.status()
        os.utime(study.folder.heartbeat, (time.time() - 3600,) * 2)
        assert project.status()["suspended"]
        with pytest.raises(SweeperError, match=r"suspended, .* process 1 on elsewhere goes on"):
            steer("set", "n_jobs=2")
        assert not os.listdir(study.folder.commands)


@pytest.mark.ci
def test_a_script_goes_on_with_its_unnamed_study_after_a_stop_and_after_an_add(project):
    project.write(
        "main.py",
        """
        import os, time, sweeper

        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            open("began", "w").close()
            while not os.path.exists("all"):
                time.sleep(0.02)
            return x

        sweeper.Sweeper(objective, n_trials=3, sampler="random").run()
        """,
    )
    script, study = project.background("main.py"), "sweeps/objective"
    wait_until(Path("began").exists)
    ask_to_stop(find_folder(Path(study)))
    wait_until(lambda: "asked to stop" in script.output())
    Path("all").touch()
    assert script.wait() == 0 and project.status(study)["state"] == "stopped"
    assert "run the same script again" in steer("add", "x=0.25", study=study)
    project.python("main.py")
    assert os.listdir("sweeps") == ["objective"]
    assert [t["params"]["x"] == 0.25 for t in project.trials(study)] == [False, True, False]


def test_an_unnamed_study_is_taken_up_when_a_command_waits_or_else_refuses_it(project, monkeypatch):
    project.write("tune.py", "")

    def run(state="finished", notebook=False):
        monkeypatch.setattr(study_dirs, "_opened_unnamed", Counter())
        origin = Origin("__main__:objective", script=Path("tune.py").absolute(), notebook=notebook)
        study = open_study(settings_from({}, in_python=True), origin)
        add_trial(study)
        study.close(state)
        return study.folder.path.name

    assert [run("stopped"), run(), run()] == ["objective", "objective", "objective-2"]
    steer("set", "n_trials=50", study="sweeps/objective")
    assert [run(), run()] == ["objective", "objective-3"]
    steer("add", "x=0.5", id="a" * 32, study="sweeps/objective-3")
    steer("cancel", trial="added-aaaaaa", study="sweeps/objective-3")
    assert run("stopped", notebook=True) == "objective-4"
    with pytest.raises(ConfigError, match=r"start a new study .* dir='sweeps/objective-4'"):
        steer("add", "x=0.5", study="sweeps/objective-4")
    assert run() == "objective-5"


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
@pytest.mark.ci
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
