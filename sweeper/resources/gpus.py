"""Which GPUs a sweep may use, how many trials they hold, and how a trial is shown its own."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import psutil

from sweeper.errors import ConfigError
from sweeper.formatting import counted
from sweeper_workers.protocol.job import MASKS

if TYPE_CHECKING:
    from sweeper.resources.nvml import Card

MASK, _HIP_MASK, _ROCR_MASK = MASKS
_MOST_TRIALS_ON_A_GPU = 8


@dataclass(frozen=True)
class Gpu:
    """What one process can compute on: a whole GPU, or a MIG instance."""

    id: str
    """Its UUID where that is known, and otherwise the id that the user gave."""
    memory: int | None
    busy: bool
    """Whether other programs use it."""


def find_gpus(
    setting: Literal["auto", "none"] | tuple[str, ...], environ: Mapping[str, str]
) -> tuple[Gpu, ...]:
    """The GPUs that the `gpus` setting names, within the mask that `environ` holds."""
    if setting == "none":
        return ()
    from sweeper.resources.nvml import read_cards  # Only a sweep that looks pays for the import.

    cards = read_cards()
    machine = _Machine(cards, environ)
    name = _HIP_MASK if cards is None and _HIP_MASK in environ else MASK
    mask = environ.get(name)
    if setting == "auto":
        return machine.visible(mask) if cards else ()
    visible = machine.visible(mask)
    for id in setting:
        found = machine.find(id)
        if not found:
            there = ", ".join(f"{card.index} ({card.uuid})" for card in cards or ()) or "none"
            raise ConfigError(f"gpus: there is no GPU {id}; this machine has {there}")
        if mask is not None and not set(found) <= set(visible):
            raise ConfigError(
                f"gpus: {id} is outside {name}={mask!r}; list ids from that variable, or unset it"
            )
    return machine.find_all(setting)


def masks_for(ids: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """The variables with which a process that inherits `environ` sees just these GPUs."""
    if any(map(_is_uuid, ids)):
        from sweeper.resources.nvml import read_cards

        # DeepSpeed and vLLM can read only numbers. Those shift when a card is lost, so look now.
        return {MASK: ",".join(_Machine(read_cards(), environ).numbers_for(ids))}
    # ROCm prefers its own two variables. HIP's numbers count within the devices that ROCR's leaves.
    mask = ",".join(ids)
    if _HIP_MASK not in environ and _ROCR_MASK not in environ:
        return {MASK: mask}
    if ids and _ROCR_MASK in environ and environ[_ROCR_MASK] == environ.get(MASK):
        # Slurm gives both the machine's own numbers.
        return {MASK: mask, _ROCR_MASK: mask, _HIP_MASK: ",".join(map(str, range(len(ids))))}
    return {MASK: mask, _HIP_MASK: mask}


def memory_held(ids: Sequence[str], pids: Iterable[int]) -> int:
    """The most that these processes and their descendants hold of one GPU; 0 if NVML hides it."""
    if not all(map(_is_uuid, ids)):
        return 0
    from sweeper.resources.nvml import memory_by_process

    by_gpu = [held for id in ids if (held := memory_by_process(id))]
    family = set(pids if by_gpu else ())
    for pid in family.copy():
        with contextlib.suppress(psutil.Error):
            family.update(child.pid for child in psutil.Process(pid).children(recursive=True))
    return max((sum(held.get(pid, 0) for pid in family) for held in by_gpu), default=0)


def _is_uuid(id: str) -> bool:
    return id.startswith(("GPU-", "MIG-"))


class _Machine:
    """Translates between the ids that CUDA takes and the cards that NVML shows."""

    def __init__(self, cards: Sequence[Card] | None, environ: Mapping[str, str]) -> None:
        self._cards = cards
        # CUDA numbers the fastest model first, where NVML follows the bus.
        self._numbers_agree = (
            environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
            or len({card.model for card in cards or ()}) <= 1
        )

    def visible(self, mask: str | None) -> tuple[Gpu, ...]:
        if mask is None:
            return tuple(device for card in self._cards or () for device in card.devices)
        # Like CUDA, stop at the first id that names nothing, such as -1.
        ids = (id.strip() for id in mask.split(","))
        return self.find_all(list(itertools.takewhile(self._exists, ids)))

    def find_all(self, ids: Sequence[str]) -> tuple[Gpu, ...]:
        return tuple(dict.fromkeys(gpu for id in ids for gpu in self.find(id)))

    def find(self, id: str) -> tuple[Gpu, ...]:
        """What an id stands for: one GPU, the MIG instances of one, or nothing."""
        as_given = (Gpu(id, memory=None, busy=False),)
        if self._cards is None:
            return as_given
        if id.isdecimal():
            cards = [card for card in self._cards if card.index == int(id)]
            if cards and not self._numbers_agree:
                return as_given
        elif id.startswith("GPU-"):
            cards = [card for card in self._cards if card.uuid.startswith(id)]
        elif id.startswith("MIG-"):
            devices = [d for card in self._cards for d in card.devices if d.id.startswith(id)]
            if len(devices) == 1:
                return (devices[0],)
            # The older form, MIG-GPU-uuid/1/0, is still accepted by drivers that do not report it.
            is_older = any(id.startswith(f"MIG-{card.uuid}/") for card in self._cards)
            return as_given if is_older else ()
        else:
            return ()
        return cards[0].devices if len(cards) == 1 else ()

    def numbers_for(self, uuids: Sequence[str]) -> Sequence[str]:
        """CUDA's numbers for these GPUs if they are certain, and otherwise the UUIDs."""
        cards = self._cards or ()
        plain = [card.uuid for card in cards if [d.id for d in card.devices] == [card.uuid]]
        # CUDA does not count a card that does not answer, and it counts MIG instances differently.
        is_certain = self._numbers_agree and [c.index for c in cards] == list(range(len(plain)))
        if is_certain and set(uuids) <= set(plain):
            return [str(plain.index(uuid)) for uuid in uuids]
        return uuids

    def _exists(self, id: str) -> bool:
        # A card that does not answer keeps its number.
        numbers = (card.index for card in self._cards or ())
        return bool(self.find(id)) or (id.isdecimal() and int(id) < max(numbers, default=0))


@dataclass(frozen=True)
class JobPlan:
    jobs: int
    notices: tuple[str, ...] = ()


def plan_jobs(
    n_jobs: int | Literal["auto"], gpus: Sequence[Gpu], per_trial: float, *, cores: int, ranks: int
) -> JobPlan:
    if not gpus:
        return JobPlan(max(1, cores // ranks) if n_jobs == "auto" else n_jobs)
    each = math.ceil(per_trial)
    holds = len(gpus) // each * trials_per_gpu(per_trial)
    if not holds:
        raise ConfigError(
            f"a trial takes {counted(each, 'GPU')}, and this sweep has {len(gpus)}: lower "
            "`gpus_per_trial`, or set `gpus: none` to run on the CPU"
        )
    jobs = holds if n_jobs == "auto" else n_jobs
    if jobs > holds:
        raise ConfigError(_too_many(jobs, holds, len(gpus), per_trial))
    free = sum(not gpu.busy for gpu in gpus)
    spare = free - min(jobs * each, len(gpus))
    if spare >= each:
        return JobPlan(jobs, (f"{counted(spare, 'GPU')} idle: set n_jobs: auto",))
    if spare < 0:
        return JobPlan(jobs, (f"trials will share {counted(-spare, 'GPU')} with other programs",))
    return JobPlan(jobs)


def most_trials_when_sharing(n_jobs: int | Literal["auto"], gpus: int, cores: int) -> int:
    """For `gpus_per_trial: auto`: the most trials that one GPU is ever given."""
    if n_jobs == "auto":
        return min(max(2, cores // gpus), _MOST_TRIALS_ON_A_GPU)
    return math.ceil(n_jobs / gpus)


def placements(
    gpus: Sequence[Gpu], booked: Sequence[tuple[str, ...]], per_trial: float
) -> list[tuple[Gpu, ...]]:
    """Each choice of GPUs for one more attempt, best first. `booked` has the running ones' ids.

    Every attempt of a sweep takes the same amount, so whatever one frees is enough for the next.
    """
    if not gpus:
        return [()]
    load = Counter(id for ids in booked for id in ids)
    vacant = [gpu for gpu in gpus if load[gpu.id] < trials_per_gpu(per_trial)]
    vacant.sort(key=lambda gpu: (gpu.busy, load[gpu.id], -(gpu.memory or 0)))
    return list(itertools.combinations(vacant, math.ceil(per_trial)))


def trials_per_gpu(per_trial: float) -> int:
    """How many trials use one GPU at once."""
    return max(1, math.floor(round(1 / per_trial, 9)))


def _too_many(jobs: int, holds: int, count: int, per_trial: float) -> str:
    fixes = [f"set `n_jobs: {holds}`", "run on the CPU with `gpus: none`"]
    if per_trial <= 1 and (percent := 100 // math.ceil(jobs / count)):
        fixes.insert(1, f"share with `gpus_per_trial: {percent / 100:g}`")
    return (
        f"`n_jobs` is {jobs}, but with `gpus_per_trial: {per_trial:g}` there is room for {holds} "
        f"on {counted(count, 'GPU')}: {', or '.join(fixes)}"
    )
