"""Leaves out what the transformers `Trainer` evaluates after its training, unless it is a repeat.

`trainer.evaluate(test_set)` gives its values under the names of the validation set's. The model no
longer changes then, so a new value at the same epoch is of other data. `load_best_model_at_end`
followed by `evaluate()` repeats an earlier value, and that counts.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Generic, Protocol, TypeVar

END_OF_TRAINING = "train_runtime"
"""The name of a number that the `Trainer` prints and logs when it has trained."""


class Evaluation(Protocol):
    @property
    def value(self) -> float: ...

    @property
    def position(self) -> Mapping[str, float]: ...


T = TypeVar("T", bound=Evaluation)


class LateEvaluations(Generic[T]):
    """Takes one metric's values in order, and returns those that count."""

    def __init__(self, name: str, earlier: Sequence[Evaluation]) -> None:
        """`earlier` are the values of the attempts that this one goes on from."""
        self.left_out: T | None = None
        self._name = name
        self._counted = list(earlier)
        self._n_in_training: int | None = None
        """How many values there were when the latest training ended."""

    def add(self, new: T) -> list[T]:
        is_again = bool(self._counted) and _is_at_same_step(new, self._counted[-1])
        if self._n_in_training is None or not is_again:
            self.left_out = None
        elif not any(_is_close(new.value, each.value) for each in self._counted):
            self.left_out = new
            return []
        self._counted.append(new)
        return [new]

    def end_training(self) -> list[T]:
        """A value that was left out belongs to this training, which was as long as the last."""
        own, self.left_out = [self.left_out] if self.left_out else [], None
        self._counted += own
        self._n_in_training = len(self._counted)
        return own

    def doubt(self) -> str | None:
        """If the training did not evaluate its last step, either value may be the one meant."""
        in_training = self._counted[: self._n_in_training]
        if not (late := self.left_out) or (in_training and _is_at_same_step(late, in_training[-1])):
            return None
        return (
            f"after its training, the Trainer gave `{self._name}` both as"
            f" {self._counted[-1].value:g} and as {late.value:g}, and only one can be tuned\n"
            "  Give the evaluation that is not to be tuned a name of its own:\n"
            '    trainer.evaluate(test_set, metric_key_prefix="test")'
        )


def _is_at_same_step(one: Evaluation, other: Evaluation) -> bool:
    names = one.position.keys() & other.position.keys()
    return bool(names) and all(_is_close(one.position[n], other.position[n]) for n in names)


def _is_close(one: float, other: float) -> bool:
    """The `Trainer` prints four digits, where a script that prints its result gives them all."""
    return math.isclose(one, other, rel_tol=1e-3)
