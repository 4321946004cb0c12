"""What will not fit in memory, going by earlier failures and peaks. Pure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Real
from typing import Any

from optuna.distributions import FloatDistribution
from optuna.trial import FrozenTrial

from sweeper.config.readers import show_size
from sweeper.resources.ladders import is_same_ladder, needs_as_much, next_rung
from sweeper.resources.memory_model import FEWEST_PEAKS, MemoryModel, Sizes
from sweeper.storage.internals import fixed_params
from sweeper.study.record import Ladder, Misfit, Outcome, Record, Rung, record_of

_SURE = 0.9
_SURE_OF_FIXED = 0.99
"""Skipping an enqueued trial or a grid's point takes more certainty, as no draw replaces it."""
_GPU_SLACK = 1.1
"""A GPU peak includes cached blocks that torch would give back, so somewhat more may still fit."""
_FITTED = (Outcome.COMPLETE, Outcome.PRUNED, Outcome.PAUSED)
_MOST_PEAKS = 40
_FEWEST_POOLED = 8
_POOLED_ERROR = 0.05


@dataclass(frozen=True)
class MemoryLimits:
    """The bytes that an attempt may use. None is unknown for the GPU, and no limit for the host."""

    gpu: int | None
    host: int | None


@dataclass(frozen=True)
class _Failure:
    """One time that a trial ran out of memory."""

    number: int
    source: str | None
    shape: Mapping[str, Any]
    misfit: Misfit


@dataclass(frozen=True)
class _Peak:
    """What a trial that fitted has used."""

    source: str | None
    shape: Mapping[str, Any]
    rung: Rung
    gpu: int | None
    host: int | None


class OomHistory:
    """Learns from failures and peaks which trials and fallbacks will not fit in memory."""

    def __init__(self, grows_with: Sequence[str]) -> None:
        self._grows_with = tuple(grows_with)
        self._failures: dict[int, list[_Failure]] = {}
        self._peaks: dict[int, _Peak] = {}

    def learn(self, trial: FrozenTrial, record: Record) -> None:
        """Take note of the rungs on which the trial ran out of memory, and of its peaks."""
        # A trial that went on after running out has a leak, and its peak says nothing of its size.
        has_fitted = record.outcome in _FITTED and not record.continuations
        if not (self._grows_with and (record.misfits or has_fitted)):
            return
        shape = self._shape(trial, record)
        if has_fitted:
            peaks = record.peak_gpu_memory, record.peak_host_memory
            self._peaks[trial.number] = _Peak(record.source, shape, record.rung, *peaks)
        # Otherwise a misspelt name would let one trial rule out all that differ only in floats.
        if record.misfits and any(name in shape for name in self._grows_with):
            self._failures[trial.number] = [
                _Failure(trial.number, record.source, shape, misfit) for misfit in record.misfits
            ]

    def rules_out(self, trial: FrozenTrial, room: MemoryLimits) -> str | None:
        """Why the trial cannot fit on any rung, going by the parameters drawn so far."""
        for failure in self._failures_for(trial, room):
            if next_rung(failure.misfit.rung) is None:
                return self._reason(failure)
        # Where trials have ladders, `choose_rung` decides, and the lowest rung is always tried.
        has_ladders = any(peak.rung for peak in self._peaks.values())
        return None if has_ladders else self._predict_misfit(trial, (), room)

    def choose_rung(
        self, trial: FrozenTrial, rung: Rung, ladder: Ladder, room: MemoryLimits
    ) -> Rung:
        """The rung with `ladder` in it: where it already is, or as high as may fit."""
        if any(is_same_ladder(ladder, held) for held in rung):
            return rung
        too_high = [failure.misfit.rung for failure in self._failures_for(trial, room)]
        rungs = [(*rung, ladder.but(position=position)) for position in range(len(ladder.options))]
        hopeful = (one for one in rungs if not any(needs_as_much(one, bad) for bad in too_high))
        return next((r for r in hopeful if not self._predict_misfit(trial, r, room)), rungs[-1])

    def _predict_misfit(self, trial: FrozenTrial, rung: Rung, room: MemoryLimits) -> str | None:
        """Why the trial is very unlikely to fit on this rung, going by the peaks of others."""
        record = record_of(trial) if self._peaks else None
        if not record or record.replaces is not None or (record.is_defaults or record.added):
            return None
        shape = self._shape(trial, record)
        if not (sizes := self._sizes(shape, rung)):
            return None
        sure = _SURE_OF_FIXED if fixed_params(trial) else _SURE

        def compares(source: str | None, other: Mapping[str, Any], its_rung: Rung) -> bool:
            edited = _differ(source, record.source)
            if edited or other.keys() != shape.keys() or not _saves_alike(rung, its_rung):
                return False
            return len(self._sizes(other, its_rung[: len(rung)])) == len(sizes)

        peaks = [p for p in self._peaks.values() if compares(p.source, p.shape, p.rung)]
        for kind, limit in ("GPU", room.gpu), ("host", room.host):
            if not limit or not (model := self._model(shape, rung, peaks, on_gpu=kind == "GPU")):
                continue
            failed = [
                self._sizes(failure.shape, failure.misfit.rung[: len(rung)])
                for failure in chain(*self._failures.values())
                if failure.misfit.on_gpu == (kind == "GPU")
                and _is_no_larger(room, failure.misfit)
                and compares(failure.source, failure.shape, failure.misfit.rung)
            ]
            if model.chance_over(sizes, limit * _GPU_SLACK ** (kind == "GPU"), failed) >= sure:
                need, has = show_size(model.predict(sizes)), show_size(limit)
                return f"predicted to need {need} of {kind} memory, and there is {has}"
        return None

    def _model(
        self, shape: Mapping[str, Any], rung: Rung, peaks: Sequence[_Peak], *, on_gpu: bool
    ) -> MemoryModel | None:
        """Fit all peaks if the other parameters do not matter, or else those of similar trials."""

        def fit(chosen: Sequence[_Peak]) -> MemoryModel:
            sizes = [self._sizes(peak.shape, peak.rung[: len(rung)]) for peak in chosen]
            return MemoryModel(sizes, [(p.gpu if on_gpu else p.host) or 0 for p in chosen])

        peaks = [peak for peak in peaks if (peak.gpu if on_gpu else peak.host)]
        others = {n: v for n, v in shape.items() if not (n in self._grows_with and _is_size(v))}
        alike = [peak for peak in peaks if all(peak.shape[n] == v for n, v in others.items())]
        latest = peaks[-_MOST_PEAKS:]
        if (
            len(alike) < len(peaks)
            and len(latest) >= _FEWEST_POOLED
            and all(_is_among(v, [peak.shape[n] for peak in latest]) for n, v in others.items())
            and (pooled := fit(latest)).worst_error < _POOLED_ERROR
        ):
            return pooled
        return fit(alike[-_MOST_PEAKS:]) if len(alike) >= FEWEST_PEAKS else None

    def _sizes(self, shape: Mapping[str, Any], rung: Rung) -> Sizes:
        """The numbers that memory grows with. A micro-batch takes the place of its batch size."""
        sizes = [float(shape[name]) for name in self._grows_with if _is_size(shape.get(name))]
        for ladder in rung:
            if ladder.kind == "micro_batch":
                if ladder.options[0] in sizes:
                    sizes.remove(ladder.options[0])
                sizes.append(float(ladder.value))
        return tuple(sizes)

    def _failures_for(self, trial: FrozenTrial, room: MemoryLimits) -> Iterator[_Failure]:
        """The misfits of trials that were no larger than this one and had no less room."""
        if not self._failures:
            return
        record = record_of(trial)
        if record and record.replaces is not None:  # The user has asked for it to be run again.
            return
        shape = self._shape(trial, record)
        for failure in chain(*self._failures.values()):
            # An edit may be the very fix, such as a first call of `micro_batch`.
            is_edited = record and _differ(record.source, failure.source)
            if (
                not is_edited
                and _is_no_larger(room, failure.misfit)
                and self._covers(shape, failure)
            ):
                yield failure

    def _shape(self, trial: FrozenTrial, record: Record | None) -> dict[str, Any]:
        """The parameters that may bear on memory."""
        drawn = {
            name: value
            for name, value in trial.params.items()
            if name in self._grows_with
            or not isinstance(trial.distributions[name], FloatDistribution)
        }
        return drawn | {
            name: value
            for name, value in (record.real_values if record else {}).items()
            if name in drawn or not isinstance(value, float)
        }

    def _covers(self, shape: Mapping[str, Any], failure: _Failure) -> bool:
        return shape.keys() == failure.shape.keys() and all(
            shape[name] == known or (name in self._grows_with and _exceeds(shape[name], known))
            for name, known in failure.shape.items()
        )

    def _reason(self, failure: _Failure) -> str:
        sizes = [f"{n}={failure.shape[n]}" for n in self._grows_with if n in failure.shape]
        return (
            f"at least as large as trial {failure.number} ({', '.join(sizes)}), "
            f"which ran out of {'GPU' if failure.misfit.on_gpu else 'host'} memory"
        )


def _differ(source: str | None, other: str | None) -> bool:
    return bool(source and other and source != other)


def _saves_alike(rung: Rung, other: Rung) -> bool:
    """Whether `other` has the same fallbacks as far as `rung` goes, and saves nothing beyond."""
    return (
        len(other) >= len(rung)
        and all(a == b or a.kind == b.kind == "micro_batch" for a, b in zip(rung, other))  # noqa: B905
        and not any(ladder.position for ladder in other[len(rung) :])
    )


def _is_size(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e18


def _is_among(value: Any, seen: Sequence[Any]) -> bool:
    is_within = any(_exceeds(value, s) for s in seen) and any(_exceeds(s, value) for s in seen)
    return is_within or value in seen


def _exceeds(value: Any, known: Any) -> bool:
    """Only numbers have a size: "small" sorts after "large"."""
    return isinstance(value, Real) and isinstance(known, Real) and known < value


def _is_no_larger(room: MemoryLimits, misfit: Misfit) -> bool:
    allowed = room.gpu if misfit.on_gpu else room.host
    if misfit.capacity is None:
        return allowed is None or not misfit.on_gpu
    return allowed is not None and allowed <= misfit.capacity
