"""The samplers and pruners that a config can name."""

from __future__ import annotations

import hashlib
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from optuna import pruners, samplers
from optuna.exceptions import ExperimentalWarning
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial

from sweeper.config import readers
from sweeper.config.readers import MAX_WHOLE, Invalid, Reader, boolean, either, real, whole, word

WANDB_HYPERBAND = "wandb-hyperband"


def _eta(value: object) -> float:
    if (eta := readers.number(value)) < 1.001:
        raise readers.expected("a number above 1, such as 2 or 3", value)
    return eta


WANDB_HYPERBAND_OPTIONS: dict[str, Reader[Any]] = {
    "min_iter": whole(1),
    "max_iter": whole(1),
    "s": whole(1, 100),
    "eta": _eta,
    "strict": boolean,
}


class WandbHyperband(BasePruner):
    """W&B's Hyperband. Unlike Optuna's, it has one bracket and judges by rank at fixed bands."""

    def __init__(
        self, min_iter: int = 0, max_iter: int = 0, s: int = 0, eta: float = 3, strict: bool = False
    ) -> None:
        self._eta = eta
        self._strict = strict
        self._bands: set[int] = set()
        if max_iter and s:
            band = float(max_iter)
            self._bands = {int(band := band / eta) for _ in range(s)} - {0}
            if not self._bands:
                raise Invalid("has no band, as `max_iter` is below `eta`; raise `max_iter`")
        elif min_iter:
            powers = range(int(math.log(MAX_WHOLE, eta)) + 1)
            self._bands = {int(min_iter * eta**power) for power in powers}
        else:
            raise Invalid("needs `min_iter`, or `max_iter` with `s`")

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        reports = trial.intermediate_values
        return self.judge(study, trial, sorted(reports), reports.values())

    def judge(
        self, study: Study, trial: FrozenTrial, steps: Sequence[int], values: Iterable[float]
    ) -> bool:
        """`steps` are the trial's, in order. `values` are some of its reports, with the best."""
        band = max((band for band in self._bands if band <= len(steps)), default=0)
        if not band:
            return False
        sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1

        def loss(value: float) -> float:
            return math.inf if math.isnan(value) else sign * value

        step = steps[band - 1]
        at_band = {
            each.number: loss(each.intermediate_values[step])
            for each in (*study.get_trials(deepcopy=False), trial)
            if step in each.intermediate_values
        }
        threshold = sorted(at_band.values())[int(len(at_band) / self._eta)]
        judged = at_band[trial.number] if self._strict else min(map(loss, values))
        return judged > threshold


T = TypeVar("T")


@dataclass(frozen=True)
class Choice:
    """A sampler or a pruner by name, with the options that the user gave it."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

    def to_plain(self) -> str | dict[str, Any]:
        return {"name": self.name, **self.options} if self.options else self.name


class _Algorithm(Generic[T]):
    """The class of a sampler or a pruner, with a reader for each of its options."""

    def __init__(self, constructor: Callable[..., T], **options: Reader[Any]) -> None:
        self.constructor = constructor
        self.options = options

    def build(self, options: Mapping[str, Any]) -> T:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ExperimentalWarning)
            return self.constructor(**options)


_SAMPLERS: dict[str, _Algorithm[BaseSampler]] = {
    "tpe": _Algorithm(
        samplers.TPESampler,
        n_startup_trials=whole(),
        n_ei_candidates=whole(1),
        multivariate=boolean,
        group=boolean,
        constant_liar=boolean,
    ),
    "random": _Algorithm(samplers.RandomSampler),
    # The coordinator hands out the points. This draws only what an objective suggests besides.
    "grid": _Algorithm(samplers.RandomSampler),
    "gp": _Algorithm(
        samplers.GPSampler,
        n_startup_trials=whole(),
        deterministic_objective=boolean,
        warn_independent_sampling=boolean,
    ),
    "cmaes": _Algorithm(
        samplers.CmaEsSampler,
        n_startup_trials=whole(),
        popsize=whole(2),
        consider_pruned_trials=boolean,
        use_separable_cma=boolean,
        with_margin=boolean,
        lr_adapt=boolean,
        warn_independent_sampling=boolean,
    ),
    "qmc": _Algorithm(
        samplers.QMCSampler,
        qmc_type=word("sobol", "halton"),
        scramble=boolean,
        warn_independent_sampling=boolean,
    ),
    "nsga2": _Algorithm(
        samplers.NSGAIISampler,
        population_size=whole(2),
        mutation_prob=real(0, 1),
        crossover_prob=real(0, 1),
        swapping_prob=real(0, 1),
    ),
}

_SCHEDULE = {"n_warmup_steps": whole(), "interval_steps": whole(1)}
_RANKING = {**_SCHEDULE, "n_startup_trials": whole(), "n_min_trials": whole(1)}
_HALVING = {"reduction_factor": whole(2), "bootstrap_count": whole()}
_PRUNERS: dict[str, _Algorithm[BasePruner]] = {
    "median": _Algorithm(pruners.MedianPruner, **_RANKING),
    "none": _Algorithm(pruners.NopPruner),
    "hyperband": _Algorithm(
        pruners.HyperbandPruner,
        min_resource=whole(1),
        max_resource=either("auto", whole(1)),
        **_HALVING,
    ),
    "asha": _Algorithm(
        pruners.SuccessiveHalvingPruner,
        min_resource=either("auto", whole(1)),
        min_early_stopping_rate=whole(),
        **_HALVING,
    ),
    "percentile": _Algorithm(pruners.PercentilePruner, percentile=real(0, 100), **_RANKING),
    "threshold": _Algorithm(pruners.ThresholdPruner, lower=real(), upper=real(), **_SCHEDULE),
    WANDB_HYPERBAND: _Algorithm(WandbHyperband, **WANDB_HYPERBAND_OPTIONS),
}

_ALIASES = {
    "cma-es": "cmaes",
    "nsgaii": "nsga2",
    "nsga-ii": "nsga2",
    "nop": "none",
    "successivehalving": "asha",
}
_HINTS = {"seed": "set `seed` at the top level", "search_space": "declare it under `space`"}


def make_sampler(
    choice: Choice | BaseSampler, *, seed: int | None, run: int, objectives: int
) -> BaseSampler:
    """`run` is 0 on a study's first run. A later one does not replay the draws of those before."""
    if isinstance(choice, BaseSampler):
        if run:
            choice.reseed_rng()
        return choice
    options: dict[str, Any] = {"seed": _seed_of_run(seed, run)}
    if choice.name == "tpe":
        # Without groups, one trial that ends before its last suggestion shrinks the joint space.
        options["group"] = objectives == 1 and choice.options.get("multivariate", True)
    if choice.name == "qmc":
        # This seed fixes the sequence, and the study remembers how far along it is.
        options = {"seed": seed or 0, "independent_sampler": samplers.RandomSampler(**options)}
    return _SAMPLERS[choice.name].build(options | choice.options)


def innermost_sampler(sampler: object) -> object:
    """The sampler that does the drawing, where a `PartialFixedSampler` wraps one."""
    while isinstance(sampler, samplers.PartialFixedSampler):
        sampler = sampler._base_sampler
    return sampler


def ends_by_itself(sampler: object) -> bool:
    """Whether a sampler object has a finite list of points, and stops the study after the last."""
    return isinstance(innermost_sampler(sampler), samplers.GridSampler | samplers.BruteForceSampler)


def random_start(sampler: Choice | BaseSampler) -> int:
    """How many random trials the user has asked a sampler to begin with."""
    if not isinstance(sampler, Choice):
        return 0
    if sampler.name == "nsga2":
        return int(sampler.options.get("population_size", 50))
    return int(sampler.options.get("n_startup_trials", 0))


def lacks_seed(sampler: BaseSampler) -> bool:
    """Whether one of Optuna's samplers was made without a seed, and has not drawn yet."""
    generator = getattr(innermost_sampler(sampler), "_rng", None)
    return getattr(generator, "_rng", True) is None


def make_pruner(choice: Choice | BasePruner) -> BasePruner:
    if isinstance(choice, BasePruner):
        return choice
    defaults = {"percentile": 25.0} if choice.name == "percentile" else {}
    return _PRUNERS[choice.name].build(defaults | choice.options)


def _seed_of_run(seed: int | None, run: int) -> int | None:
    if seed is None or run == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {run}".encode()).digest()[:4], "big")


def read_sampler(value: object) -> Choice | BaseSampler:
    if isinstance(value, BaseSampler):
        return value
    choice = _read_choice(value, _SAMPLERS)
    _try_out(lambda: make_sampler(choice, seed=0, run=0, objectives=1))
    return choice


def read_pruner(value: object) -> Choice | BasePruner:
    if isinstance(value, BasePruner):
        return value
    choice = _read_choice("none" if value is False else value, _PRUNERS)
    if choice.name == "threshold" and not choice.options.keys() & {"lower", "upper"}:
        raise Invalid("needs `lower` or `upper`, as in {name: threshold, upper: 10}")
    most = choice.options.get("max_resource", "auto")
    if most != "auto" and most < choice.options.get("min_resource", 1):
        raise Invalid("`min_resource` must not be above `max_resource`; swap them")
    _try_out(lambda: make_pruner(choice))
    return choice


def _read_choice(value: object, known: Mapping[str, _Algorithm[Any]]) -> Choice:
    options = dict(readers.named(value))
    public = [name for name in known if name != WANDB_HYPERBAND]
    if (name := options.pop("name", None)) is None:
        raise Invalid(f"`name` is missing; add one of {', '.join(public)}")
    if not (isinstance(name, str) and name in known):
        aliases = {alias: target for alias, target in _ALIASES.items() if target in known}
        name = word(*public, aliases=aliases)(name)
    return Choice(name, readers.fields(options, known[name].options, hints=_HINTS))


def _try_out(build: Callable[[], object]) -> None:
    """Build the sampler or pruner once, because only Optuna knows which options conflict."""
    try:
        build()
    except ValueError as error:
        raise Invalid(f"Optuna refuses these options: {error}") from None
