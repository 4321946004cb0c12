"""Connects a Lightning `Trainer` to the trial that it runs in."""

from __future__ import annotations

import contextlib
import importlib
import math
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import optuna

from sweeper.integrations._reporter import Reporter
from sweeper.integrations._samples import SampleCount, length_of
from sweeper_workers.trial.trial import current_trial

__all__ = ["SweeperCallback"]

_HAS_STOPPED = "sweeper_has_stopped"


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
        self._samples: SampleCount | None = None
        """This fit's, from when it is first needed. A later loader must not turn the count back."""
        self._saved = self._has_validated = False
        self._own: Path | None = None
        """During a fit, the trial's own checkpoint from before an interruption."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        trial = current_trial()
        self._own = trial.last_checkpoint if trial and stage == "fit" else None
        # No hook comes between the choice of a checkpoint and its loading.
        if self._own:
            trainer.strategy.load_checkpoint = partial(self._load, trainer.strategy)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        """This comes before the other callbacks are given their states."""
        if not self._is_own(trainer.ckpt_path):
            return
        # Lightning restores the count of early stopping, but would train on after it has stopped.
        trainer.should_stop = checkpoint.get(_HAS_STOPPED, False)
        # Each attempt logs to a new `version_N` folder, and a `ModelCheckpoint` whose folder has
        # changed forgets its best model. The old folders are not ours if the study was moved.
        folders = {
            saver: folder
            for saver in trainer.checkpoint_callbacks
            if (folder := checkpoint["callbacks"].get(saver.state_key, {}).get("dirpath"))
        }
        parents = Path(trainer.ckpt_path).resolve().parents
        if any(Path(folder).resolve() in parents for folder in folders.values()):
            for saver, folder in folders.items():
                saver.dirpath = folder

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._samples = None
        checkpoint = Path(trainer.ckpt_path).name if trainer.ckpt_path else None
        fix = "Set no seed, or call: seed_everything(sweeper.current_trial().seed)"
        self._reporter.begin(checkpoint, sys.modules["torch"].initial_seed(), fix)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not current_trial():
            return
        epochs, batches = _planned(trainer)
        last: float
        if samples := self._sample_count(trainer):
            last = samples.after(int(batches)) if batches < math.inf else batches
        elif self._counts_epochs(trainer):
            last = epochs
        else:
            last = trainer.estimated_stepping_batches
        planned = math.ceil(last) if 0 < last < math.inf else None
        self._reporter.plan(self._step(trainer), planned, in_samples=samples is not None)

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
        if current_trial():
            checkpoint[_HAS_STOPPED] = bool(trainer.should_stop)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._mark_checkpoint(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._mark_checkpoint(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._mark_checkpoint(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._mark_checkpoint(trainer)
        metrics = trainer.callback_metrics
        self._reporter.finish(self._step(trainer), metrics, has_evaluated=self._has_validated)

    def _is_own(self, path: str | Path | None) -> bool:
        return bool(path and self._own and Path(path).resolve() == self._own.resolve())

    def _load(self, strategy: Any, path: str | Path, **options: Any) -> Any:
        """Trust the file that the trial wrote, whose hyperparameters may be any objects.

        Lightning passes None unless the script has chosen, and before 2.6 it has no such option.
        """
        if self._is_own(path) and options.get("weights_only", False) is None:
            options["weights_only"] = False
        return type(strategy).load_checkpoint(strategy, path, **options)

    def _judge(self, trainer: Any) -> None:
        if not current_trial():
            return
        metrics, step = trainer.callback_metrics, self._step(trainer)
        self._reporter.log(metrics, step)
        # A metric may be logged on rank 0 only, so that rank decides for all.
        prune = trainer.is_global_zero and self._reporter.judge(metrics, step, alone=True)
        if trainer.strategy.broadcast(prune):
            raise optuna.TrialPruned(f"pruned at step {step}")

    def _mark_checkpoint(self, trainer: Any) -> None:
        saved, self._saved = self._saved, False
        if saved and (paths := _checkpoints(trainer)):
            # Small files can have equal times, and only the last has every saver's new state.
            self._reporter.mark_checkpoint(max(reversed(paths), key=os.path.getmtime))

    def _step(self, trainer: Any) -> int:
        if samples := self._sample_count(trainer):
            return samples.after(trainer.fit_loop.total_batch_idx + 1)
        return int(trainer.current_epoch if self._counts_epochs(trainer) else trainer.global_step)

    def _counts_epochs(self, trainer: Any) -> bool:
        """False if validation runs within epochs."""
        if not trainer.enable_validation:
            return True
        if not self._reporter.counts_samples:
            return bool(trainer.val_check_batch == trainer.num_training_batches)
        # An interval in batches may be a whole epoch for one batch size, and not for the next.
        interval = getattr(trainer, "val_check_interval", None)  # One in time is kept elsewhere.
        return type(interval) is float and interval == 1

    def _sample_count(self, trainer: Any) -> SampleCount | None:
        """None where the steps are no samples."""
        if not self._samples and self._reporter.counts_samples and not self._counts_epochs(trainer):
            loader, batches = trainer.train_dataloader, trainer.num_training_batches
            size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
            rows, all_batches = length_of(getattr(loader, "dataset", None)), length_of(loader)
            if not size and rows and all_batches:  # The batches differ in size.
                per_batch = max(rows // all_batches, 1)
                self._samples = SampleCount(per_batch, all_batches, max(rows, all_batches))
            else:
                self._samples = SampleCount.of(loader, (size or 1) * trainer.world_size, batches)
        return self._samples


def _planned(trainer: Any) -> tuple[float, float]:
    """The most epochs and the most batches that the fit trains. Either may be infinite."""
    per_epoch = trainer.num_training_batches
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs
    steps = math.inf if trainer.max_steps == -1 else trainer.max_steps
    batches = steps * trainer.accumulate_grad_batches
    if not 0 < per_epoch < math.inf:
        return epochs, batches
    if steps < math.inf:  # An epoch's last step may have fewer batches.
        whole, rest = divmod(steps, math.ceil(per_epoch / trainer.accumulate_grad_batches))
        batches = whole * per_epoch + rest * trainer.accumulate_grad_batches
    return min(epochs, batches / per_epoch), min(batches, epochs * per_epoch)


def _checkpoints(trainer: Any) -> list[str]:
    """Those on this disk that training can go on from, in the order of the savers."""
    paths = []
    for saver in trainer.checkpoint_callbacks if trainer.is_global_zero else ():
        if hasattr(saver, "best_k_models") and not saver.save_weights_only:
            paths += [*saver.best_k_models, saver.best_model_path, saver.last_model_path]
    return [path for path in paths if os.path.exists(path)]
