"""The trial that an objective receives. The sampler and the pruner stay in the coordinator."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    distribution_to_json,
)
from optuna.trial import FrozenTrial

from sweeper_workers.protocol.messages import Checkpointed, SetConstraint, SetUserAttr, Suggest
from sweeper_workers.trial import plain
from sweeper_workers.trial.checkpoints import Checkpoints
from sweeper_workers.trial.client import Client, current_client, rank
from sweeper_workers.trial.remote_study import ChoiceObjects, RemoteStudy

T = TypeVar("T")


class Trial(optuna.Trial):
    """All of `optuna.Trial`, and a folder, metrics, checkpoints and ways to use less memory.

    It derives from `optuna.Trial` because Optuna's artifacts check for that class. It overrides all
    that would use a sampler, a pruner or a storage in this process.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._connection = client.connection
        self._assignment = client.assignment
        self._checkpoints = Checkpoints(Path(client.assignment.checkpoints))
        self._chosen: dict[str, Any] = {}
        self._choices = ChoiceObjects()
        self.study = RemoteStudy(client, self._choices)
        self.storage = self.study._storage
        self._trial_id = client.assignment.trial_id  # Integrations read it.

    def __repr__(self) -> str:
        return f"<sweeper.Trial {self.number}, attempt {self.attempt}>"

    def __reduce__(self) -> tuple[Any, tuple[str, FrozenTrial]]:
        return _unpickled, (self._assignment.files, self._client.read("trial"))

    def __copy__(self) -> Trial:
        return self

    def __deepcopy__(self, memo: object) -> Trial:
        return self

    def suggest_float(
        self, name: str, low: float, high: float, *, step: float | None = None, log: bool = False
    ) -> float:
        return float(self._ask(name, FloatDistribution(low, high, log=log, step=step)))

    def suggest_uniform(self, name: str, low: float, high: float) -> float:
        return self.suggest_float(name, low, high)

    def suggest_loguniform(self, name: str, low: float, high: float) -> float:
        return self.suggest_float(name, low, high, log=True)

    def suggest_discrete_uniform(self, name: str, low: float, high: float, q: float) -> float:
        return self.suggest_float(name, low, high, step=q)

    def suggest_int(
        self, name: str, low: int, high: int, *, step: int = 1, log: bool = False
    ) -> int:
        return int(self._ask(name, IntDistribution(low, high, log=log, step=step)))

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        if name in self._assignment.seed_parameters:
            return self.seed
        choices = list(choices)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Optuna doubts that lists can be stored; they can.
            distribution = CategoricalDistribution(plain.stand_ins(choices))
        self._chosen[name] = choices[self._ask(name, distribution)]
        self._choices.add(name, distribution, choices)
        return self._chosen[name]

    def report(self, value: float, step: int) -> None:
        self._client.report(value, step)

    def should_prune(self) -> bool:
        return self._client.should_prune()

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Stream and store further metrics. They do not drive pruning."""
        self._client.log(metrics, step)

    def set_user_attr(self, key: str, value: Any) -> None:
        value = plain.plain(value, f"the user attribute {key!r}")
        self._connection.ask(SetUserAttr(of="trial", key=str(key), value=value))

    def set_constraint(self, key: str, value: float) -> None:
        value = plain.number(value, f"the constraint {key!r}")
        self._connection.ask(SetConstraint(key=key, value=value))

    def micro_batch(self, batch_size: int) -> int:
        """`batch_size` at first; after running out of memory, a smaller divisor of it."""
        return self._client.micro_batch(batch_size)

    def fallback(self, name: str, choices: Sequence[T]) -> T:
        """The first choice; after running out of memory, the next."""
        return self._client.fallback(name, choices)

    @contextlib.contextmanager
    def checkpoint(self) -> Iterator[Path]:
        """A folder to write a checkpoint into. It counts only once the block has ended."""
        if rank():
            with self._checkpoints.write_and_discard() as folder:
                yield folder
            return
        with self._checkpoints.write() as folder:
            yield folder
        self._connection.tell(Checkpointed(is_own=True))

    def mark_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Say that a framework has finished writing a checkpoint of its own."""
        if not rank():
            self._checkpoints.mark(Path(path))
            self._connection.tell(Checkpointed())

    @property
    def last_checkpoint(self) -> Path | None:
        """The newest whole checkpoint of this trial, from this attempt or an earlier one.

        A framework's checkpoint is given only until a fit with a `SweeperCallback` has begun. A
        later fit, such as the next fold, would otherwise go on from the first fit's weights.
        """
        has_fitted = self._checkpoints.fit_record(self.attempt, rank() or 0).exists()
        return None if has_fitted and self._checkpoints.last_is_marked else self._checkpoints.last

    @property
    def max_step(self) -> int | None:
        """The step up to which this trial trains: as set here, or else by the setting."""
        step: int | None = self._client.read("max_step")
        return step

    @max_step.setter
    def max_step(self, step: float | None) -> None:
        self._client.set_max_step(step)

    @property
    def dir(self) -> Path:
        """A folder that starts empty and is yours alone; the same across attempts."""
        return self._client.files

    @property
    def attempt(self) -> int:
        """1 for the trial's first process, 2 for the next."""
        return self._assignment.attempt

    @property
    def seed(self) -> int:
        """What `random`, NumPy and torch were seeded with."""
        return self._assignment.seed

    @property
    def number(self) -> int:
        return self._assignment.number

    @property
    def datetime_start(self) -> datetime | None:
        started = self._assignment.started
        return datetime.fromisoformat(started) if started else None

    @property
    def params(self) -> dict[str, Any]:
        return {**self._client.read("params"), **self._chosen}

    @property
    def relative_params(self) -> dict[str, Any]:
        return self._choices.in_params(self._client.read("relative_params"))

    @property
    def relative_search_space(self) -> dict[str, BaseDistribution]:  # type: ignore[override]
        return self._choices.in_distributions(self._client.read("relative_search_space") or {})

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        return self._choices.in_distributions(self._client.read("distributions"))

    @property
    def user_attrs(self) -> dict[str, Any]:
        return dict(self._client.read("user_attrs"))

    @property
    def constraints(self) -> dict[str, float]:
        return dict(self._client.read("constraints"))

    def _suggest(self, name: str, distribution: BaseDistribution) -> Any:
        """Optuna's private method, which `OptunaSearchCV` and other integrations call."""
        if isinstance(distribution, CategoricalDistribution):
            return self.suggest_categorical(name, distribution.choices)
        return self._ask(name, distribution)

    def _ask(self, name: str, distribution: BaseDistribution) -> Any:
        if name in self._assignment.seed_parameters:
            return self.seed
        request = Suggest(name=name, distribution=distribution_to_json(distribution))
        return self._connection.ask(request)


_current: Trial | None = None


def current_trial() -> Trial | None:
    global _current
    if _current is None and (client := current_client()):
        _current = Trial(client)
    return _current


def _unpickled(files: str, frozen: FrozenTrial) -> Trial | FrozenTrial:
    """In the trial's own processes, the live trial. Anywhere else, the trial as it was pickled."""
    trial = current_trial()
    return trial if trial and str(trial.dir) == files else frozen
