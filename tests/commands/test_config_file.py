import json

import pytest
import tomlkit

from sweeper_workers.command.config_file import write_config_file

yaml = pytest.importorskip("yaml")

PARAMS = {"optim.lr": 1e-5, "optim.name": "no", "layers.1.size": [1, 2], "new.key": {"a": True}}
BASE = {"optim": {"lr": 0.1, "name": "sgd", "keep": 1}, "layers": [{"size": 1}, {"size": 2}]}


@pytest.fixture
def written(tmp_path):
    def written(text, params, suffix=".yaml"):
        (base := tmp_path / f"base{suffix}").write_text(text, encoding="utf-8")
        write_config_file(base, params, target := tmp_path / f"config{suffix}")
        return target.read_text(encoding="utf-8")

    return written


@pytest.mark.parametrize(
    ("suffix", "dump", "load"),
    [
        (".yaml", yaml.safe_dump, yaml.safe_load),
        (".json", json.dumps, json.loads),
        (".json", json.dumps, yaml.safe_load),
        (".toml", tomlkit.dumps, lambda text: tomlkit.loads(text).unwrap()),
    ],
)
def test_parameters_land_at_their_paths_with_their_types(written, suffix, dump, load):
    assert load(written("\ufeff" + dump(BASE), PARAMS, suffix)) == {
        "optim": {"lr": 1e-5, "name": "no", "keep": 1},
        "layers": [{"size": 1}, {"size": [1, 2]}],
        "new": {"key": {"a": True}},
    }


def test_other_yaml_values_mean_what_they_meant(written):
    text = """\
a: [no, "no", 1e-5, 1.0e-5, 010, 1_000, ~, 2020-01-01, '1.10', é😀]
time: 1:30
pair: !!python/tuple [1, 2]
folded: >
  two
  lines
empty:
1: one
lr: 0.1
"""
    expected = yaml.full_load(text) | {"lr": "😀\n", "empty": {"x": None}, 1: 2}
    result = written(text + "# end", {"lr": "😀\n", "empty.x": None, "1": 2})
    assert repr(yaml.full_load(result)) == repr(expected)
    assert "x: !ref <lr>" in written("x: !ref <lr>\nlr: 1", {"lr": 2})


ALIASED = "lr: &lr 1\ntrain: &t {lr: *lr, data: {n: 1}}\nval: *t\ntest: {<<: *t}"


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("lr", "lr train.lr val.lr test.lr"),
        ("train.lr", "train.lr val.lr test.lr"),
        ("train.data.n", "train.n val.n test.n"),
        ("val.data.n", "val.n"),
        ("test.lr", "test.lr"),
        ("test.data.n", "test.n"),
    ],
)
def test_an_anchor_changes_its_aliases_and_an_alias_only_itself(written, name, changed):
    config = yaml.safe_load(written(ALIASED, {name: 2}))
    flat = {"lr": config.pop("lr")}
    for part, values in config.items():
        flat |= {f"{part}.lr": values["lr"], f"{part}.n": values["data"]["n"]}
    assert {key for key, value in flat.items() if value == 2} == set(changed.split())


def test_keys_may_hold_dots_and_one_parameter_may_lie_inside_another(written):
    params = {"opt.lr": 3, "opt": {"lr": 2, "wd": 2}, "a.b.c": 2}
    config = yaml.safe_load(written("a.b: {c: 1}\nopt: 1", params))
    assert config == {"a.b": {"c": 2}, "opt": {"lr": 3, "wd": 2}}


SCRIPT = """
    import argparse, json, yaml
    from omegaconf import OmegaConf

    parser = argparse.ArgumentParser()
    parser.add_argument("--config")
    parser.add_argument("--use-amp", action="store_true")
    parser.add_argument("--sizes", type=int, nargs="+")
    flags, overrides = parser.parse_known_args()
    file = yaml.safe_load(open(vars(flags).pop("config")))
    overridden = OmegaConf.to_container(OmegaConf.from_dotlist(overrides))
    print(json.dumps([vars(flags), overridden, file]))
    print("loss=1")
"""


@pytest.mark.ci
def test_a_script_gets_flags_overrides_and_a_file_also_after_a_move(project):
    pytest.importorskip("omegaconf")
    project.write("train.py", SCRIPT)
    project.write("base.yaml", "{opt: {lr: 1, keep: no}, use_amp: null, sizes: [9], mode: 0}")
    space = {"opt.lr": [1e-5], "use_amp": [False, True]}
    space["sizes"] = {"choices": [[1, 2]], "when": {"use_amp": True}}
    project.run(
        command="python train.py {overrides} --config={config_file} {--use-amp} {--sizes}",
        base_config="base.yaml",
        fallbacks={"mode": ["off", "on"]},
        space=space,
        metric="loss",
        sampler="grid",
        n_trials=1,
    )
    assert "warning" not in project.last.stderr
    project.path.rename(moved := project.path.with_name("moved"))
    try:
        project.sweep("resume", "sweeps/demo", "--set", "n_trials=2", cwd=moved)
    finally:
        moved.rename(project.path)
    first, second = (json.loads(project.log(number).splitlines()[0]) for number in (0, 1))
    assert first == [
        {"use_amp": False, "sizes": None},
        {"opt": {"lr": 1e-5}, "use_amp": False, "mode": "off"},
        {"opt": {"lr": 1e-5, "keep": False}, "use_amp": False, "sizes": [9], "mode": "off"},
    ]
    assert second[0] == {"use_amp": True, "sizes": [1, 2]}
    assert second[1]["sizes"] == second[2]["sizes"] == [1, 2]
