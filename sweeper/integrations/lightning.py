"""Connects a Lightning `Trainer` to the trial that it runs in."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from pathlib import Path
from typing import Any

import optuna

from sweeper.integrations._reporter import Reporter
from sweeper_workers.trial.trial import current_trial

__all__ = ["SweeperCallback"]


def _callback_classes() -> tuple[type, ...]:
    """Lightning comes as two packages, and each refuses the callbacks of the other."""
    found = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with contextlib.suppress(ImportError):
            found.append(importlib.import_module(package).Callback)
    if not found:
        raise ModuleNotFoundError("this callback needs Lightning: pip install lightning")
    return tuple(found)


class SweeperCallback(*_callback_classes()):  # type: ignore[misc]
    """Reports `metric` and prunes on it, logs the other metrics, and marks checkpoints.

    `metric` is named as the module logs it, such as "val_loss". Outside a sweep it does nothing.
    """

    def __init__(self, metric: str) -> None:
        self._reporter = Reporter(metric)
        self._saved = self._has_validated = False

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        checkpoint = Path(trainer.ckpt_path).name if trainer.ckpt_path else None
        fix = "Set no seed, or call: seed_everything(sweeper.current_trial().seed)"
        self._reporter.begin(checkpoint, sys.modules["torch"].initial_seed(), fix)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._reporter.count_from(_step(trainer))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        self._has_validated = True
        self._judge(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.enable_validation:
            self._judge(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        """This comes before the file is written, and no hook comes right after."""
        self._saved = True

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._mark_checkpoint(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._mark_checkpoint(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._mark_checkpoint(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._mark_checkpoint(trainer)
        metrics = trainer.callback_metrics
        self._reporter.finish(_step(trainer), metrics, has_evaluated=self._has_validated)

    def _judge(self, trainer: Any) -> None:
        if not current_trial():
            return
        metrics, step = trainer.callback_metrics, _step(trainer)
        self._reporter.log(metrics, step)
        # A metric may be logged on rank 0 only, so that rank decides for all.
        prune = trainer.is_global_zero and self._reporter.judge(metrics, step, alone=True)
        if trainer.strategy.broadcast(prune):
            raise optuna.TrialPruned(f"pruned at step {step}")

    def _mark_checkpoint(self, trainer: Any) -> None:
        saved, self._saved = self._saved, False
        if saved and (paths := _checkpoints(trainer)):
            self._reporter.mark_checkpoint(max(paths, key=os.path.getmtime))


def _step(trainer: Any) -> int:
    """The epoch, unless validation runs within epochs."""
    batches = trainer.num_training_batches
    by_epoch = not trainer.enable_validation or trainer.val_check_batch == batches
    return int(trainer.current_epoch if by_epoch else trainer.global_step)


def _checkpoints(trainer: Any) -> list[str]:
    """Those on this disk that training can go on from."""
    paths = []
    for saver in trainer.checkpoint_callbacks if trainer.is_global_zero else ():
        if hasattr(saver, "best_k_models") and not saver.save_weights_only:
            paths += [saver.last_model_path, saver.best_model_path, *saver.best_k_models]
    return [path for path in paths if os.path.exists(path)]
