"""Connects a Lightning `Trainer` to the trial that it runs in."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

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

    `metric` is named as the module logs it, such as "val_loss". Before a pause it saves a whole
    checkpoint, and afterwards it restores the random state. Outside a sweep it does nothing.
    """

    def __init__(self, metric: str) -> None:
        self._reporter = Reporter(metric)
        self._saved = self._must_pause = self._has_validated = False
        self._epoch: _EpochReplay | None = None
        self._is_first_epoch = True

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        checkpoint = Path(trainer.ckpt_path).name if trainer.ckpt_path else None
        fix = "Set no seed, or call: seed_everything(sweeper.current_trial().seed)"
        self._reporter.begin(checkpoint, sys.modules["torch"].initial_seed(), fix)
        self._must_pause, self._is_first_epoch, self._epoch = False, True, None
        if self._reporter.pause_folder():
            # The other callbacks must have seen a validation before their state is saved.
            trainer.callbacks = [*(each for each in trainer.callbacks if each is not self), self]
            self._epoch = _EpochReplay(_random_state(trainer))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._reporter.count_from(_step(trainer))
        if trainer.ckpt_path and (file := _replay_file(trainer.ckpt_path, trainer)).exists():
            self._epoch = replay = pickle.loads(file.read_bytes())
            replay.restore(trainer)
        elif self._epoch:
            self._epoch.after_iter = _random_state(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        self._has_validated = True
        self._judge(trainer)
        # After the last batch, the pause waits for the epoch's end, where schedulers are updated.
        if self._must_pause and self._epoch and not (trainer.is_last_batch or trainer.should_stop):
            batches = trainer.fit_loop.epoch_loop.batch_progress.current.completed
            is_whole_step = batches % trainer.accumulate_grad_batches == 0
            if is_whole_step and batches < trainer.num_training_batches:
                self._epoch.batches, self._epoch.at_pause = batches, _random_state(trainer)
                self._pause(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._is_first_epoch = False
        if not trainer.enable_validation:
            self._judge(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        """This comes before the file is written, and no hook comes right after."""
        self._saved = True

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._mark_checkpoint(trainer)
        if self._epoch and not self._is_first_epoch:
            self._epoch = _EpochReplay(_random_state(trainer))
        if self._must_pause:
            # Lightning has counted the new epoch as begun, and would skip it when it resumes.
            trainer.fit_loop.epoch_progress.total.ready -= 1
            trainer.fit_loop.epoch_progress.current.ready -= 1
            trainer.fit_loop.epoch_loop.batch_progress.reset_on_run()
            self._pause(trainer)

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
            if not self._epoch:
                raise optuna.TrialPruned(f"pruned at step {step}")
            self._must_pause = True

    def _pause(self, trainer: Any) -> NoReturn:
        folder = self._reporter.pause_folder()
        assert folder
        path = folder / f"paused-{trainer.global_step}.ckpt"
        folder.mkdir(parents=True, exist_ok=True)
        _replay_file(path, trainer).write_bytes(pickle.dumps(self._epoch))
        trainer.save_checkpoint(path)
        if trainer.is_global_zero:
            self._reporter.mark_checkpoint(path)
            for older in folder.glob("paused-*"):
                if not older.name.startswith(path.name):
                    trainer.strategy.remove_checkpoint(older)
        trainer.strategy.barrier()
        raise optuna.TrialPruned(f"paused at global step {trainer.global_step}")

    def _mark_checkpoint(self, trainer: Any) -> None:
        saved, self._saved = self._saved, False
        if saved and (paths := _checkpoints(trainer)):
            self._reporter.mark_checkpoint(max(paths, key=os.path.getmtime))


@dataclass
class _EpochReplay:
    """What a Lightning checkpoint lacks: one rank's random states, and its place in the data.

    A shuffled loader draws its order when its iterator is made, or at its first batch.
    """

    before_iter: Any
    after_iter: Any = None
    """Only for a run's first epoch, whose iterator is made before training starts."""
    batches: int = 0
    at_pause: Any = None
    """Only for a pause within the epoch."""

    def restore(self, trainer: Any) -> None:
        """Begin the epoch's data again in the same order, and pass over what was trained on."""
        loop, set_state = trainer.fit_loop, _module(trainer, "utilities.seed")._set_rng_states
        loaders, fetcher = loop._combined_loader.flattened, loop._data_fetcher
        # A stateful loader finds its own place.
        if not (self.batches and all(hasattr(loader, "load_state_dict") for loader in loaders)):
            for loader in loaders:
                _module(trainer, "loops.fit_loop")._set_sampler_epoch(loader, trainer.current_epoch)
            set_state(self.before_iter)
            iter(fetcher)
            if self.after_iter:
                set_state(self.after_iter)
            for _ in range(self.batches):
                next(fetcher)
            fetcher.fetched -= self.batches  # Lightning adds them from its checkpoint.
        if self.at_pause:
            set_state(self.at_pause)


def _step(trainer: Any) -> int:
    """The epoch, unless validation runs within epochs."""
    batches = trainer.num_training_batches
    by_epoch = not trainer.enable_validation or trainer.val_check_batch == batches
    return int(trainer.current_epoch if by_epoch else trainer.global_step)


def _replay_file(checkpoint: str | Path, trainer: Any) -> Path:
    return Path(f"{checkpoint}.rank-{trainer.global_rank}")


def _random_state(trainer: Any) -> Any:
    return _module(trainer, "utilities.seed")._collect_rng_states()


def _module(trainer: Any, name: str) -> Any:
    """A module of whichever of Lightning's two packages the trainer comes from."""
    package = type(trainer.fit_loop).__module__.partition(".loops.")[0]
    return importlib.import_module(f"{package}.{name}")


def _checkpoints(trainer: Any) -> list[str]:
    """Those on this disk that training can go on from."""
    paths = []
    for saver in trainer.checkpoint_callbacks if trainer.is_global_zero else ():
        if hasattr(saver, "best_k_models") and not saver.save_weights_only:
            paths += [saver.last_model_path, saver.best_model_path, *saver.best_k_models]
    return [path for path in paths if os.path.exists(path)]
