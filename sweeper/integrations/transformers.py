"""Connects a transformers `Trainer` to the trial that it runs in."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NoReturn

import optuna
from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, SaveStrategy

from sweeper.integrations._reporter import Reporter
from sweeper_workers.trial.trial import current_trial

__all__ = ["SweeperCallback"]


class SweeperCallback(TrainerCallback):  # type: ignore[misc]
    """Reports `metric` and prunes on it, logs the other metrics, and marks checkpoints.

    `metric` is named as the Trainer logs it, such as "eval_loss". Before a pause it has the Trainer
    save a whole checkpoint. Outside a sweep it does nothing.
    """

    def __init__(self, metric: str) -> None:
        self._reporter = Reporter(metric)
        self._training = self._has_evaluated = False
        self._users_arguments: dict[str, Any] | None = None
        """During the saving for a pause, the arguments that were changed for it."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training = True
        checkpoint = _checkpoint(args, state).name if state.global_step else None
        fix = "Add to the TrainingArguments: seed=sweeper.current_trial().seed"
        self._reporter.begin(checkpoint, args.seed, fix)
        self._reporter.count_from(state.global_step)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_evaluated |= self._training

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        self._reporter.log(logs or {}, state.global_step)
        # Pruning on an evaluation after the training would save nothing, and lose the result.
        if self._training and self._reporter.judge(logs or {}, state.global_step):
            if folder := self._reporter.pause_folder():
                self._ask_for_checkpoint(args, control, folder)
            else:
                self._stop(args, state)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Training cannot go on as it was from weights alone.
        if current_trial() and not args.save_only_model:
            _wait_for_ranks(args)  # Each rank writes a part.
            if (folder := _checkpoint(args, state)).is_dir():
                self._reporter.mark_checkpoint(folder)
        if self._users_arguments is not None:
            _wait_for_ranks(args)
            self._stop(args, state)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._users_arguments is not None:  # The Trainer saves nothing after `eval_on_start`.
            self._stop(args, state)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training = False
        self._restore_arguments(args)
        # A fit that is shorter than `logging_steps` evaluates, but logs no training loss.
        has_evaluated = self._has_evaluated and self._reporter.metric != "loss"
        self._reporter.finish(state.global_step, {}, has_evaluated=has_evaluated)

    def _ask_for_checkpoint(self, args: Any, control: Any, folder: Path) -> None:
        """The Trainer saves right after it has logged and evaluated, and then calls `on_save`."""
        changes: dict[str, Any] = {"save_only_model": False}
        if args.save_strategy == SaveStrategy.BEST:  # That would overrule `should_save`.
            changes["save_strategy"] = SaveStrategy.STEPS
        if not Path(args.output_dir).resolve().is_relative_to(folder.resolve().parent):
            # Other trials may write a checkpoint of the same name there while this one waits.
            changes["output_dir"] = str(folder / "trainer")
        self._users_arguments = {name: getattr(args, name) for name in changes}
        vars(args).update(changes)
        control.should_save = True

    def _restore_arguments(self, args: Any) -> None:
        vars(args).update(self._users_arguments or {})
        self._users_arguments = None

    def _stop(self, args: Any, state: Any) -> NoReturn:
        self._restore_arguments(args)
        raise optuna.TrialPruned(f"pruned at step {state.global_step}")


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")


def _wait_for_ranks(args: Any) -> None:
    if args.world_size > 1:
        args.distributed_state.wait_for_everyone()
