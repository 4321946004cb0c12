import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeper.config.algorithms import Choice
from sweeper.config.setting_warnings import warnings_about
from sweeper_workers.command.placeholders import expand, fill, names_in
from sweeper_workers.protocol.job import Command, Metric

SPACE = "space: {lr: [0.1, 0.2]}\n"


@pytest.mark.parametrize(
    "command",
    [
        "python x.py --lr {lr} 'a b'",
        "python\xa0x.py --lr\xa0{lr} 'a b'",
        "[python, x.py, --lr, {lr}, a b]",
        "|\n  python x.py \\\n    --lr {lr} 'a b'",
        ">\n  python x.py \\\n  --lr {lr} 'a b'",
    ],
)
def test_a_command_is_split_as_a_shell_would(load, command):
    loaded = load(f"{SPACE}metric: loss\ncommand: {command}")
    arguments = tuple(shlex.split("python x.py --lr {lr} 'a b'"))
    assert loaded.program() == Command(
        arguments=arguments, metrics=(Metric(name="loss"),), parameters=("lr",)
    )
    assert (loaded.pruner, warnings_about(loaded)) == (Choice("none"), [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x | tee log", "`|` needs a shell"),
        ("x 2>&1", "`2>&1` needs a shell"),
        ("A=1 x", "under `env`"),
        ("x 'a", "no closing quotation"),
        ("x {lrr}", "did you mean {lr}"),
        ("x {lr:.3f}", "did you mean {lr}"),
        ("x {micro_batch}", "set `micro_batch_of`"),
        ("x\nmicro_batch_of: 8", "has no effect"),
        ("x {micro_batch}\nmicro_batch_of: lr", "whole numbers"),
        ("x {micro_batch}\nmicro_batch_of: size", "not in `space`"),
        ("x\nfallbacks: {lr: [1]}", "rename it"),
        ("x\nmetric: {name: a, pattern: loss}", "one group"),
        ("x\nmetric: {name: a, pattern: (}", "not a regular expression"),
        ("x\nmetric: [a, b]", "`direction` has 1"),
        ("x\nobjective_args: {a: 1}", "only with `objective`"),
        ("torchrun x.py\nranks_per_trial: 2", "starts the ranks itself"),
    ],
)
def test_a_command_that_cannot_work_is_refused(mistakes, text, message):
    (line,) = mistakes(f"{SPACE}command: {text}")
    assert message in line


@pytest.mark.parametrize(
    ("command", "gpus"),
    [
        ("torchrun --standalone --nproc-per-node=4 x.py", 4),
        ("python -m torch.distributed.run --nproc_per_node 2 x.py", 2),
        ("/env/bin/torchrun x.py", 1),
        ("python x.py --nproc-per-node 4", 1),
    ],
)
def test_torchrun_gets_a_gpu_for_each_rank(load, command, gpus):
    assert load(f"command: {command}").gpus_per_trial == gpus


def test_an_unused_parameter_and_a_shared_output_folder_are_warned_of(load):
    unused, shared = warnings_about(
        load(
            "command: x {micro_batch} {grad_accum}\nmicro_batch_of: size\nn_jobs: 2\n"
            "space: {lr: [1], size: [8]}"
        )
    )
    assert "never uses `lr`" in unused
    assert "no {trial_dir}" in shared


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("command: torchrun --master_port 1 x.py\nn_jobs: 2", "each gets a free port"),
        ("command: x\nn_jobs: 2\nmetric: {name: loss, file: out/r.json}", '"{trial_dir}/r.json"'),
        ("command: x {micro_batch}\nmicro_batch_of: b\nspace: {b: [8]}", "pass {grad_accum}"),
        ("command: x\nn_jobs: 1000000", "from 1 to 1024"),
    ],
)
def test_what_would_give_wrong_results_is_refused_with_its_fix(mistakes, text, fix):
    (line,) = mistakes(text)
    assert fix in line


@pytest.mark.parametrize(
    ("name", "content", "key"),
    [
        ("base.yaml", "train: {output_dir: runs/a}", "train.output_dir"),
        ("base.json", '{"out_dir": "out"}', "out_dir"),
        ("base.toml", 'save_dir = "out"', "save_dir"),
    ],
)
def test_one_output_folder_for_all_trials_is_refused(folder, load, mistakes, name, content, key):
    (folder / name).write_text(content)
    text = f"command: x {{config_file}}\nbase_config: {name}\n"
    (line,) = mistakes(text)
    assert line.endswith(f"add `derived: {{{key}: trial_dir}}`")
    assert not warnings_about(load(text + line.split("`")[-2]))
    assert not warnings_about(load(text.replace("x {", "x --out {trial_dir} {")))


@pytest.mark.parametrize("value", ["null", "runs/${now}", "''"])
def test_an_output_folder_that_the_script_makes_up_is_accepted(folder, load, value):
    (folder / "base.yaml").write_text(f"output_dir: {value}\ndata_dir: data")
    assert not warnings_about(load("command: x {config_file}\nbase_config: base.yaml"))


@pytest.mark.parametrize(
    ("argument", "names", "filled"),
    [
        ("--lr={model.lr}/{on}", ["model.lr", "on"], "--lr=1e-05/True"),
        ("{sizes}", ["sizes"], '[1, "a", null]'),
        ("{{on}} {{{on}}}", ["on"], "{on} {True}"),
        ("${on} ${a:${b:${c}}}", [], "${on} ${a:${b:${c}}}"),
        ('{"on": {on} } \\d{3} {}', ["on"], '{"on": True } \\d{3} {}'),
    ],
)
def test_placeholders_are_filled_and_other_braces_kept(argument, names, filled):
    assert names_in(argument) == names
    assert fill(argument, {"model.lr": 1e-5, "on": True, "sizes": [1, "a", None]}) == filled


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text("{}a. \\"), st.text("{}a$\\1"))
def test_doubled_braces_and_values_come_through_unchanged(text, value):
    escaped = text.replace("{", "{{").replace("}", "}}")
    assert fill(escaped + "{a}" + escaped, {"a": value}) == text + value + text


OPTIONAL = "space:\n  opt: [a, b]\n  size: {choices: [8], when: {opt: a}}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("command: x {size}", "command: {size} has no value where its `when` does not hold"),
        ("micro_batch_of: size\ncommand: x {--micro-batch}", "every trial needs a batch size"),
        ("command: x {--sise}", "did you mean {--size}"),
        ("command: x {override}", "did you mean {overrides}"),
        ("command: x 'a {--size}'", "by itself"),
        ("command: x a={overrides}", "by itself"),
        ("command: x {config_file}", "set `base_config`"),
        ("base_config: base.toml\ncommand: x", "has no effect"),
        ("base_config: base.toml\nobjective: train.py:f", "goes only with `command`"),
        ("base_config: none.yaml\ncommand: x {config_file}", "there is no file `none.yaml`"),
        ("base_config: train.py\ncommand: x {config_file}", "ends in one of .yaml"),
        ("base_config: bad.yml\ncommand: x {config_file}", "bad.yml cannot be parsed (line 2: "),
        ("  n: [1, null]\nbase_config: base.toml\ncommand: x {config_file}", "TOML has no null"),
        ("  n.x: [1]\nbase_config: base.toml\ncommand: x {config_file}", "`n` is not a mapping"),
        ("  n: [{a b: 1}]\ncommand: x {overrides}", "cannot hold the mapping key 'a b'"),
    ],
)
def test_a_placeholder_that_cannot_work_is_one_mistake_with_its_line(
    folder, mistakes, text, message
):
    (folder / "base.toml").write_text("n = 1")
    (folder / "bad.yml").write_text("a: 1\nb: c: d")
    (line,) = mistakes(OPTIONAL + text)
    assert line.startswith("config.yaml:4: ")
    assert message in line


def test_a_path_that_the_base_config_lacks_is_refused_if_it_looks_misspelt(folder, load, mistakes):
    (folder / "base.json").write_text('{"optimizer": {"lr": 1, "beta": 1}}')
    text = "command: x {config_file}\nbase_config: base.json\n"
    first, second = mistakes(text + "space: {optimiser.lr: [1], beta: [1]}")
    assert "did you mean `optimizer.beta`?" in first and "did you mean `optimizer.lr`?" in second
    assert warnings_about(load(text + "space: {dropout: [0]}")) == [
        "base.json has no `dropout`, so the key is added"
    ]


def test_only_what_looks_like_a_misread_override_is_warned_of(load):
    space = "space: {a: [1, null], b: [x, true, 1e-5], c: [null]}\n"
    (warning,) = warnings_about(load(space + "command: x +m.a={a} b={b} --c={c}"))
    assert "misread the choice null of `a`" in warning


def test_a_parameter_wins_over_a_placeholder_of_its_name(load):
    loaded = load("space: {overrides: [1], config_file: [2], x: [3]}\ncommand: x {config_file}")
    assert ["never uses" in warning for warning in warnings_about(loaded)] == [True, True]
    assert expand("{overrides}", {"overrides": 1}, {"overrides": 1}) == ["1"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("window: 5", "goes only with `reduce: mean`"),
        ("reduce: mean, window: 0", "a whole number of 1 or more"),
        ("reduce: mean, file: r.json", "`file` holds one value"),
    ],
)
def test_a_mean_that_cannot_be_taken_is_refused(mistakes, keys, message):
    (line,) = mistakes(f"command: x\nmetric: {{name: loss, {keys}}}")
    assert message in line
