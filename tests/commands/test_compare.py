"""`compare` with a command, from the shell."""

import json

import pytest

SCRIPT = """
    import argparse, random
    parser = argparse.ArgumentParser()
    for name in "width", "lr", "beta", "seed":
        parser.add_argument(f"--{name}", type=float, default=0)
    args = parser.parse_args()
    print("loss:", 100 / args.width + args.lr + args.beta + random.Random(args.seed).random())
"""


@pytest.mark.ci
def test_sizes_are_compared_and_confirmed_only_when_asked(project):
    project.write("train.py", SCRIPT)
    trials = project.run(
        command="python train.py {--width} {--lr} {--beta} {--seed}",
        metric="loss",
        space={"width": [1, 2], "lr": [1, 2], "beta": {"choices": [0], "when": {"width": 2}}},
        sampler="grid",
        compare="width",
        confirm=False,
    )
    assert [trial["params"]["width"] for trial in trials] == [1, 2, 1, 2]
    assert "no verdict" in project.sweep("resume", "sweeps/demo").stdout
    told = project.sweep("confirm", "sweeps/demo", "--seeds", "3").stdout
    assert "width=2 is better than width=1 by 50" in told and "No trend can be given" in told
    status = json.loads(project.sweep("status", "sweeps/demo", "--json").stdout)
    assert [each["params"] for each in status["compared"]["values"]] == [
        {"lr": 1},
        {"lr": 1, "beta": 0},
    ]
