"""What a slot takes of a Ray cluster, and how many slots a sweep asks for. There is no I/O here."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sweeper.formatting import counted
from sweeper.launchers.base import ResourceRequest

Resources = Mapping[str, float]

_SPARE_SLOTS = 16


@dataclass(frozen=True)
class SlotShape:
    """What one slot takes of the cluster."""

    cpus: int
    gpus: float

    @classmethod
    def of(cls, needs: ResourceRequest, nodes: Iterable[Resources]) -> SlotShape:
        """As on one machine, `gpus: auto` means the CPU if no GPU is there or required."""
        has_gpus = any(node.get("GPU") for node in nodes)
        on_gpus = needs.gpus != "none" and (needs.requires_gpus or has_gpus)
        return cls(needs.ranks, needs.gpus_per_trial if on_gpus else 0)

    def __str__(self) -> str:
        gpus = f"{self.gpus:g} GPU{'s' * (self.gpus != 1)}" if self.gpus else "no GPU"
        return f"{counted(self.cpus, 'CPU')} and {gpus}"

    def fits(self, resources: Resources) -> int:
        """How many slots the resources hold. No fraction is pieced together from two GPUs."""
        by_cpu = int(resources.get("CPU", 0) // self.cpus)
        if not self.gpus:
            return by_cpu
        gpus = resources.get("GPU", 0)
        whole, part = divmod(gpus, 1) if self.gpus < 1 else (0, gpus)
        return min(by_cpu, int(whole) * self._within(1) + self._within(part))

    def cores(self, node: Resources) -> int:
        """A slot's share of a node that is full of such slots."""
        return max(self.cpus, int(node.get("CPU", 0)) // max(1, self.fits(node)))

    def _within(self, gpus: float) -> int:
        return math.floor(round(gpus / self.gpus, 9))


def slots_to_hold(*, capacity: int, free: int, placed: int, used: int) -> int:
    """For `n_jobs: auto`, how many slots to ask for: the free ones, while the sweep uses them.

    A request that must wait makes an autoscaler add a node, so the sweep makes such a request only
    while it has no slot.
    """
    return max(1, min(capacity, placed + free, 2 * used + _SPARE_SLOTS))
