"""The keywords of `Sweeper(...)`, for type checkers and editors. See docs/configuration.md."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import optuna
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial

Named = str | Mapping[str, Any]
Duration = float | str


class Keywords(TypedDict, total=False):
    objective_args: Mapping[str, Any]
    space: Mapping[str, Any]
    name: str | None
    dir: str | os.PathLike[str] | None
    storage: str | BaseStorage | None
    direction: str | Sequence[str]
    n_trials: int | None
    timeout: Duration | None
    target: float | None
    n_jobs: int | Literal["auto"]
    sampler: Named | BaseSampler
    pruner: Named | BasePruner
    seed: int | None
    enqueue: Sequence[Mapping[str, Any]]
    env: Mapping[str, Any]
    start_method: Literal["auto", "fork", "spawn"]
    quiet: bool
    show_output: bool
    trial_timeout: Duration | None
    stall_timeout: Duration | None
    trial_memory: int | str | None
    grace_period: Duration
    retries: int
    max_failures: int
    preload: Literal["auto", "none"] | Sequence[str]
    gpus: Literal["auto", "none"] | Sequence[int | str]
    gpus_per_trial: float
    memory_grows_with: Sequence[str]
    command: str | Sequence[str]
    metric: Named | Sequence[Named]
    fallbacks: Mapping[str, Sequence[Any]]
    micro_batch_of: str | int | None
    ranks_per_trial: int
    keep_best: int | Literal["all"]
    track: Named | Sequence[Named]
    ray: str | None
    study: optuna.Study | None
    callbacks: Sequence[Callable[[optuna.Study, FrozenTrial], object]] | None
    carry_globals: Sequence[str] | None
