"""What NVIDIA's management library says of this machine. Unlike CUDA, it is safe before a fork."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import pynvml

from sweeper.resources.gpus import Gpu

_RESTING_MEMORY = 2**30
"""What the driver and a desktop may hold on a GPU that nobody computes on."""

T = TypeVar("T")


@dataclass(frozen=True)
class Card:
    index: int
    """Its place in the order of the PCI bus."""
    uuid: str
    model: str
    devices: tuple[Gpu, ...]
    """The whole card, or its MIG instances."""


@dataclass(frozen=True)
class Driver:
    version: str
    cards: int
    """How many it knows of, whether they answer or not."""


def read_driver() -> Driver | None:
    try:
        # Never shut down: starting from cold can take seconds, and a further call only counts.
        pynvml.nvmlInit()
        version = _optional(pynvml.nvmlSystemGetDriverVersion) or "unknown"
        return Driver(version, pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return None


def read_cards() -> list[Card] | None:
    """The cards that answer, or None where there is no NVML."""
    if not (driver := read_driver()):
        return None
    cards = []
    for index in range(driver.cards):
        with contextlib.suppress(pynvml.NVMLError):
            cards.append(_card(index))
    return cards


def memory_by_process(uuid: str) -> dict[int, int]:
    """What each process holds of that GPU. Containers and Windows often show none of this."""
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except pynvml.NVMLError:
        return {}
    return {process.pid: process.usedGpuMemory or 0 for process in processes}


def _card(index: int) -> Card:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    devices = tuple(map(_device, _instances(handle)))
    model = _optional(pynvml.nvmlDeviceGetName, handle) or f"unnamed GPU {index}"
    return Card(index, pynvml.nvmlDeviceGetUUID(handle), model, devices)


def _instances(card: Any) -> list[Any]:
    mode = _optional(pynvml.nvmlDeviceGetMigMode, card)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [card]
    places = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card))
    handles = (_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, i) for i in places)
    return [handle for handle in handles if handle is not None]


def _device(handle: Any) -> Gpu:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    if processes := _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle):
        ours = {child.pid for child in psutil.Process().children(recursive=True)}
        busy = any(process.pid not in ours for process in processes)
    else:
        # A container does not see the processes of others, but it sees the memory that they hold.
        busy = memory is not None and memory.used > max(_RESTING_MEMORY, memory.total // 20)
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), memory.total if memory else None, busy)


def _optional(query: Callable[..., T], *arguments: Any) -> T | None:
    """The answer, or None from a driver or a card that does not give it."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None
    except UnicodeDecodeError:  # Some drivers for WSL2 give a name that is not text.
        return None
