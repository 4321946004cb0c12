"""A small form of each Python example in configs/."""

import json

import pytest

from tests.project import REPOSITORY

pytestmark = pytest.mark.slow

CONFIGS = REPOSITORY / "configs"


def sweep(project, name, n_trials, *settings, **objective_args):
    settings = [*settings, f"objective_args={json.dumps(objective_args)}"]
    flags = [part for setting in settings for part in ("--set", setting)]
    project.sweep("start", CONFIGS / f"{name}.yaml", "--n-trials", n_trials, *flags)
    trials = project.trials(f"sweeps/{name}")
    assert [trial["outcome"] for trial in trials] == ["complete"] * n_trials
    return trials


def test_quickstart(project):
    settings = "budget=2x", "max_step=2", "confirm={top: 1, seeds: 2}"
    settings += ("objective_args={epochs: 2, steps_per_epoch: 2}",)
    flags = [part for setting in settings for part in ("--set", setting)]
    project.sweep("start", CONFIGS / "quickstart.yaml", *flags)
    assert len(project.status("sweeps/quickstart")["confirmed"]["seeds"]) == 2
    assert (project.path / "sweeps/quickstart/winner/model.pt").exists()


def test_leaky_amp(project):
    sweep(project, "leaky_amp", 1, vocabulary=256, steps=1)


def test_leaky_amp_grows_under_plain_optuna_only(project):
    printed = project.python(CONFIGS / "leaky_amp_side_by_side.py", "--n-trials", 3).stdout
    _, plain, swept = zip(
        *(map(int, row.split()) for row in printed.splitlines()[-2:]), strict=True
    )
    assert plain[-1] - plain[0] > 150
    assert swept[-1] - swept[0] < 100


def test_ddp(project):
    sweep(project, "ddp", 2, "gpus=none", epochs=2)


def test_distilgpt2_with_a_tiny_model_in_its_place(project, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    pytest.importorskip("accelerate")
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *alphabet])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained("tiny")
    config = transformers.GPT2Config(vocab_size=len(vocabulary), n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")

    (trial,) = sweep(project, "distilgpt2", 1, model_name="tiny", steps=4, evaluation_blocks=2)
    assert trial["last_step"] == 4 * trial["params"]["batch_size"]
