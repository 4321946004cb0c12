"""Ordinary scripts that would give a wrong number, and correct ones that only look suspicious."""

import json
import textwrap

import pytest

from sweeper.analysis.advice import advice_of
from sweeper.analysis.answer import Answer
from sweeper.study.changes import changed_programs

X = {"x": {"low": 0.0, "high": 1.0}}


def sweep_script(project, source, *, status=0, command="python train.py {x}", **settings):
    project.write("train.py", "import json, os, sys\n" + textwrap.dedent(source))
    defaults = {"command": command, "metric": "val_loss", "space": X, "n_trials": 3}
    return project.run(status=status, **defaults | settings)


def outcomes(trials):
    return [trial["outcome"] for trial in trials]


RESUMES = """
    x, folder = float(sys.argv[1]), (sys.argv[2:] or ["out"])[0]
    os.makedirs(folder, exist_ok=True)
    saved = sorted(os.listdir(folder))
    loss = json.load(open(f"{folder}/{saved[-1]}"))["loss"] if saved else 4.0
    loss = loss / 2 + x
    json.dump({"loss": loss}, open(f"{folder}/NAME", "w"))
    print("val_loss:", loss)
"""


@pytest.mark.parametrize(
    ("name", "python"),
    [
        ("state.json", "python"),
        pytest.param("epoch_{len(saved)}.json", "python -B", marks=pytest.mark.ci),
    ],
)
def test_trials_that_feed_on_each_other_stop_and_the_mended_study_goes_on(project, name, python):
    source, command = RESUMES.replace("NAME", name), f"{python} train.py {{x}}"
    first, second = sweep_script(project, source, status=2, command=command)
    assert (first["outcome"], second["outcome"], second["values"]) == ("complete", "doubted", None)
    assert "trial 1 read out/" in project.last.stderr and "{trial_dir}" in project.last.stderr
    assert "trial 1 read out/" in project.status()["doubt"]

    trials = sweep_script(project, source, command=f"{command} {{trial_dir}}")
    assert outcomes(trials) == ["complete", "doubted", "complete", "complete"]
    assert all(t["values"] == [2 + t["params"]["x"]] for t in trials if t["values"])


@pytest.mark.ci
def test_try_shows_the_doubt_about_a_checkpoint_that_was_there_before(project):
    project.write("out/state.json", '{"loss": 1.5}')
    project.write(
        "train.py",
        "import json, os, sys\n" + textwrap.dedent(RESUMES).replace("NAME", "state.json"),
    )
    project.config(command="python train.py {x}", metric="val_loss", space=X)
    assert "was there before it" in project.sweep("try", "demo.yaml", status=2).stderr


def test_caches_logs_counters_and_a_model_that_each_trial_reloads_stop_nothing(project):
    source = """
        x = float(sys.argv[1])
        os.makedirs("checkpoints", exist_ok=True)
        for once in ("data.pt", "checkpoints/resnet18.pth"):
            if not os.path.exists(once):
                open(once, "w").write("0.25")
            float(open(once).read())
        count = int(open("number").read()) if os.path.exists("number") else 0
        open("number", "w").write(str(count + 1))
        for table in ("all.json", "results.json"):
            rows = json.load(open(table)) if os.path.exists(table) else []
            json.dump([x, *rows] if "results" in table else [*rows, x], open(table, "w"), indent=1)
        print(x, file=open("journal.txt", "a+"))
        open("best.pt", "w").write(str(x))
        print("val_loss:", round(float(open("best.pt").read()) / 10))
    """
    assert outcomes(sweep_script(project, source, n_trials=4)) == ["complete"] * 4


PARSES = """
    import argparse, random
    parser = argparse.ArgumentParser()
    parser.add_argument("--rate", type=float, default=0.5)
    arguments, rest = parser.parse_known_args()
    USE
    print("val_loss:", arguments.rate + random.random())
"""


@pytest.mark.parametrize("python", ["python", pytest.param("python -B", marks=pytest.mark.ci)])
def test_a_flag_that_the_script_drops_stops_the_first_trial_however_noisy(project, python):
    source = PARSES.replace("USE", "")
    project.write("train.py", textwrap.dedent(source))
    settings = {"metric": "val_loss", "space": X, "n_trials": 2, "enqueue": [{"x": 0.25}]}
    assert outcomes(project.run(command=f"{python} train.py --lr {{x}}", status=2, **settings)) == [
        "doubted"
    ]
    assert "no flag --lr" in project.last.stderr
    trials = project.run(command=f"{python} train.py --rate {{x}}", **settings)
    assert outcomes(trials) == ["doubted", "complete", "complete"]
    assert trials[1]["params"] == {"x": 0.25}


def test_a_flag_that_the_script_reads_in_a_second_step_is_no_doubt(project):
    uses = {
        "rest": "arguments.rate = float(rest[1])",
        "parser": "parser.add_argument('--lr'); parser.parse_args()",
        "argv": "import sys; arguments.rate = float(sys.argv[2])",
    }
    for name, use in uses.items():
        project.write(f"by_{name}.py", textwrap.dedent(PARSES).replace("USE", use))
    space = {"use": list(uses), "x": [0.5]}
    command = "python by_{use}.py --lr {x}"
    trials = project.run(command=command, metric="val_loss", space=space, sampler="grid")
    assert outcomes(trials) == ["complete"] * 3


def test_derived_values_reach_the_config_and_the_flags_and_follow_the_folder(project):
    project.write("base.json", '{"x": 1, "min_x": 1, "output_dir": "out", "seed": 0}')
    source = """
        config = json.load(open(sys.argv[1]))
        if "--resume" not in sys.argv:
            open(config["output_dir"] + "/last.pt", "w").close()
            sys.exit(1)
        print("val_loss:", config["min_x"] + config["seed"])
    """
    derived = {"min_x": "x / 10", "output_dir": "trial_dir", "seed": "seed"}
    derived["resume"] = "exists(trial_dir + '/last.pt')"
    [trial] = sweep_script(
        project,
        source,
        command="python train.py {config_file} {--resume}",
        base_config="base.json",
        derived=derived,
        require="x > 0.99",
        n_trials=1,
        retries=1,
        seed=5,
    )
    x = trial["params"]["x"]
    assert x > 0.99 and trial["values"] == [x / 10 + 5]
    assert (trial["derived"]["min_x"], trial["derived"]["resume"]) == (x / 10, True)
    assert (project.path / "sweeps/demo/best/last.pt").exists()


@pytest.mark.ci
def test_an_edit_of_an_imported_module_is_noticed_and_no_verdict_mixes_two(project):
    project.write("model.py", "OFFSET = 0")
    source = """
        import random, model
        print("val_loss:", float(sys.argv[1]) + model.OFFSET + random.random() / 100)
    """
    sweep_script(project, source, n_trials=1, confirm={"seeds": 2}, enqueue=[{"x": 0.5}])
    assert "changed" not in project.last.stderr
    project.write("model.py", "OFFSET = 100")
    done = project.sweep("confirm", "demo.yaml", "--seeds", 3, "--json")
    assert "begins anew, because the objective has changed" in done.stderr
    assert json.loads(done.stdout)["candidates"][0]["values"] == pytest.approx([100.5] * 3, abs=0.1)


def test_a_command_that_sweeper_stops_has_no_traceback_of_sweepers_own(project):
    [trial] = sweep_script(
        project, "import time; time.sleep(60)", n_trials=1, trial_timeout=0.3, status=None
    )
    assert trial["outcome"] == "timeout" and "Terminated" not in project.log(0)


def test_the_summary_does_not_offer_an_empty_folder_as_the_best_trials_files(project):
    sweep_script(
        project, "open('model.pt', 'w').write(sys.argv[1]); print('val_loss', sys.argv[1])"
    )
    assert "empty; a model saved outside {trial_dir} may be another" in project.last.stdout


@pytest.mark.parametrize(
    ("old", "new", "is_mend"),
    [
        ({"command": "t --lr {lr}"}, {"command": "t --lr {lr} --seed {seed}"}, True),
        ({"command": "t --out o {--lr}"}, {"command": "t --out {trial_dir}/o {--lr}"}, True),
        ({"command": "t seed=1"}, {"command": "t seed={seed} {trial_dir}"}, True),
        ({"command": "t --epochs 9"}, {"command": "t --epochs 2 --seed {seed}"}, False),
        ({"command": "t --epochs 9"}, {"command": "t --epochs {epochs}"}, False),
        ({"command": "t --fp16"}, {"command": "t --seed {seed}"}, False),
        ({}, {"derived": {"train.seed": "seed"}}, True),
        ({}, {"derived": {"train.seed": "seed", "epochs": "2"}}, False),
        ({"objective_args": {"epochs": 9}}, {"objective_args": {"epochs": 2}}, False),
        ({"metric": [{"name": "a", "file": "r"}]}, {"metric": [{"name": "a", "file": "s"}]}, True),
        ({"metric": [{"name": "loss"}]}, {"metric": [{"name": "val loss"}]}, False),
    ],
)
def test_a_doubt_allows_no_change_but_its_mend_beside_completed_trials(old, new, is_mend):
    old, new = (each | {"command": each.get("command", "").split()} for each in (old, new))
    assert list(changed_programs(old, new))
    assert (not list(changed_programs(old, new, after_doubt=True))) == is_mend


@pytest.mark.parametrize(("jump", "is_advised"), [(0.5, True), (0.0001, False)])
def test_a_noisy_last_value_brings_the_advice_to_take_a_mean(sweeps, jump, is_advised):
    def objective(trial):
        for step in range(40):
            trial.report(value := trial.number + jump * (step % 2), step)
        return value

    sweeps.run(objective, command="train {x}", metric="loss", space=X, n_trials=3, pruner="none")
    advice = " ".join(advice_of(sweeps.study, Answer(sweeps.study)))
    assert ("reduce: mean" in advice) == is_advised
