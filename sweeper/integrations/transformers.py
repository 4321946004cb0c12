"""Connects a transformers `Trainer` to the trial that it runs in."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import optuna
from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from sweeper.integrations._reporter import Reporter
from sweeper.integrations._samples import SampleCount, length_of
from sweeper_workers.trial.trial import current_trial

__all__ = ["SweeperCallback"]


class SweeperCallback(TrainerCallback):  # type: ignore[misc]
    """Reports `metric` and prunes on it, logs the other metrics, and marks checkpoints.

    `metric` is named as the Trainer logs it, such as "eval_loss". Outside a sweep it does nothing.
    """

    def __init__(self, metric: str) -> None:
        self._reporter = Reporter(metric)
        self._samples = SampleCount()
        self._training = self._has_evaluated = False

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if current_trial():  # Early stopping would otherwise count from 0 after an interruption.
            args.restore_callback_states_from_checkpoint = True

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._training = True
        checkpoint = _checkpoint(args, state).name if state.global_step else None
        fix = "Add to the TrainingArguments: seed=sweeper.current_trial().seed"
        self._reporter.begin(checkpoint, args.seed, fix)
        if self._reporter.counts_samples:
            self._samples = _sample_count(args, state, parts.get("train_dataloader"))
        first, last = map(self._samples.after, (state.global_step, state.max_steps))
        self._reporter.plan(first, last, in_samples=last != state.max_steps)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_evaluated |= self._training

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        step = self._samples.after(state.global_step)
        self._reporter.log(logs or {}, step)
        # Pruning on an evaluation after the training would save nothing, and lose the result.
        if self._training and self._reporter.judge(logs or {}, step):
            raise optuna.TrialPruned(f"pruned at step {step}")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The Trainer forgets that it has stopped, and would train on while it has epochs left.
        stops_early = control.should_training_stop and state.epoch < state.num_train_epochs
        # Training cannot go on as it was from weights alone.
        if current_trial() and not (stops_early or args.save_only_model):
            if args.world_size > 1:  # Each rank writes a part.
                args.distributed_state.wait_for_everyone()
            if (folder := _checkpoint(args, state)).is_dir():
                self._reporter.mark_checkpoint(folder)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training = False
        # A fit that is shorter than `logging_steps` evaluates, but logs no training loss.
        has_evaluated = self._has_evaluated and self._reporter.metric != "loss"
        step = self._samples.after(state.global_step)
        self._reporter.finish(step, {}, has_evaluated=has_evaluated)


def _sample_count(args: Any, state: Any, loader: Any) -> SampleCount:
    # The state may come from a checkpoint that was saved with larger micro-batches.
    batch = (state if args.auto_find_batch_size else args).train_batch_size
    ranks = 1 if args.accelerator_config.split_batches else args.world_size
    batches, accumulated = length_of(loader), args.gradient_accumulation_steps
    steps = math.ceil(batches / accumulated) if batches else None
    return SampleCount.of(loader, batch * accumulated * ranks, steps)


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
