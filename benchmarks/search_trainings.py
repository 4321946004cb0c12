"""The two real trainings that search_frameworks.py tunes. Each takes seconds on one core.

A training calls `count(steps, updates)` before each report, with the steps and the gradient steps
since its last call. So the benchmark knows what was trained without asking the tuner.
"""

import tempfile

import numpy as np
import optuna
import torch
import transformers
from sklearn.datasets import load_digits
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from sweeper.integrations.transformers import SweeperCallback

TIMESTEPS, ENVIRONMENTS, REPORT_EVERY, BATCH, PASSES = 8192, 8, 256, 256, 10
IMAGES, HELD_OUT = 600, 400


def report(trial, value, step):
    trial.report(value, step)
    if trial.should_prune():
        raise optuna.TrialPruned


def mean_return(model):
    return float(np.mean([episode["r"] for episode in model.ep_info_buffer]))


class ReturnReporter(BaseCallback):
    """Reports the mean return of the latest episodes, also before the first gradient step."""

    def __init__(self, trial, count):
        super().__init__()
        self.trial, self.count, self.updates = trial, count, 0

    def _on_rollout_start(self):
        if self.num_timesteps:
            self.updates += PASSES * self.model.n_steps * ENVIRONMENTS // BATCH

    def _on_step(self):
        if self.num_timesteps % REPORT_EVERY == 0:
            self.count(REPORT_EVERY, self.updates)
            self.updates = 0
            self.value = mean_return(self.model)
            if self.trial:
                report(self.trial, self.value, self.num_timesteps)
        return self.num_timesteps < TIMESTEPS


def ppo(params, seed, trial, count):
    """PPO on CartPole. The result is the mean return of the last 20 episodes."""
    torch.set_num_threads(1)
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", ENVIRONMENTS, seed=seed),
        learning_rate=params["lr"],
        n_steps=params["n_steps"],
        gamma=1 - params["one_minus_gamma"],
        gae_lambda=params["gae_lambda"],
        ent_coef=params["ent_coef"],
        clip_range=params["clip_range"],
        batch_size=BATCH,
        n_epochs=PASSES,
        stats_window_size=20,
        seed=seed,
        device="cpu",
    )
    reporter = ReturnReporter(trial, count)
    model.learn(TIMESTEPS, callback=reporter)
    return reporter.value


class EpochCounter(transformers.TrainerCallback):
    """Counts each epoch, and prunes the trials of plain Optuna, which `SweeperCallback` ignores."""

    def __init__(self, trial, count):
        self.trial, self.count, self.updates = trial, count, 0

    def on_epoch_end(self, args, state, control, **_):
        self.count(IMAGES, state.global_step - self.updates)
        self.updates = state.global_step

    def on_evaluate(self, args, state, control, metrics, **_):
        self.value = metrics["eval_loss"]
        if type(self.trial) is optuna.Trial and state.global_step < state.max_steps:
            report(self.trial, self.value, round(state.epoch))


def vit(params, seed, trial, count):
    """A tiny vision transformer on scikit-learn's digits. The result is the last held-out loss."""
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    digits = load_digits()
    pixels = torch.tensor(digits.images / 8 - 1, dtype=torch.float32)[:, None]
    examples = [
        {"pixel_values": pixels[index], "labels": int(digits.target[index])}
        for index in np.random.default_rng(0).permutation(len(pixels))
    ]
    transformers.set_seed(seed)
    config = transformers.ViTConfig(
        image_size=8,
        patch_size=4,
        num_channels=1,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_labels=10,
    )
    counter = EpochCounter(trial, count)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            output_dir=folder,
            seed=seed,
            learning_rate=params["lr"],
            weight_decay=params["weight_decay"],
            per_device_train_batch_size=params["batch_size"],
            num_train_epochs=params["epochs"],
            per_device_eval_batch_size=1024,
            eval_strategy="epoch",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to="none",
            use_cpu=True,
        )
        trainer = transformers.Trainer(
            transformers.ViTForImageClassification(config),
            arguments,
            train_dataset=examples[:IMAGES],
            eval_dataset=examples[-HELD_OUT:],
            callbacks=[counter, SweeperCallback("eval_loss")],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return counter.value


TRAININGS = {"ppo": ppo, "vit": vit}


def objective(trial, task, ledger):
    """Sweeper's objective, which appends what it trains to the file `ledger`."""

    def count(steps, updates):
        with open(ledger, "a") as file:
            print(trial.number, steps, updates, file=file)

    return TRAININGS[task](trial.params, trial.seed, trial, count)
