"""Which GPUs a sweep may use."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from sweeper.errors import ConfigError

if TYPE_CHECKING:
    from sweeper.resources.nvml import Card, Device

MASK = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Gpu:
    id: str
    """What goes into CUDA_VISIBLE_DEVICES."""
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
    mask = environ.get(MASK)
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
                f"gpus: {id} is outside {MASK}={mask!r}; list ids from that variable, or unset it"
            )
    return machine.find_all(setting)


class _Machine:
    def __init__(self, cards: Sequence[Card] | None, environ: Mapping[str, str]) -> None:
        self._cards = cards
        # CUDA numbers the fastest model first, where NVML follows the bus.
        self._numbers_agree = (
            environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
            or len({card.model for card in cards or ()}) <= 1
        )

    def visible(self, mask: str | None) -> tuple[Gpu, ...]:
        if mask is None:
            return tuple(_gpu(device) for card in self._cards or () for device in card.devices)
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
            devices = [d for card in self._cards for d in card.devices if d.uuid.startswith(id)]
            if len(devices) == 1:
                return (_gpu(devices[0]),)
            # The older form, MIG-GPU-uuid/1/0, is still accepted by drivers that do not report it.
            is_older = any(id.startswith(f"MIG-{card.uuid}/") for card in self._cards)
            return as_given if is_older else ()
        else:
            return ()
        return tuple(map(_gpu, cards[0].devices)) if len(cards) == 1 else ()

    def _exists(self, id: str) -> bool:
        # A card that does not answer keeps its number.
        numbers = (card.index for card in self._cards or ())
        return bool(self.find(id)) or (id.isdecimal() and int(id) < max(numbers, default=0))


def _gpu(device: Device) -> Gpu:
    return Gpu(device.uuid, device.memory, device.busy)
