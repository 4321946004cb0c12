"""Process-wide settings: read in the user's script, and set again in each trial."""

from __future__ import annotations

import functools
import logging
import os
import random
import sys
from typing import Any

from sweeper_workers.command.site import sitecustomize
from sweeper_workers.protocol.job import Switches
from sweeper_workers.system import cgroups
from sweeper_workers.system.memory import CUDA_CONTEXT_SIZE
from sweeper_workers.trial.imports import ImportWatch

_TORCH_FLAGS = (
    "backends.cudnn.enabled",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
)
# Once a script has used these newer names for TF32, torch refuses to read out the older ones.
_TORCH_PRECISIONS = (
    "backends.fp32_precision",
    "backends.cudnn.fp32_precision",
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
)


def read() -> Switches:
    """The switches of this process."""
    loggers = logging.root.manager.loggerDict.items()
    levels = {name: log.level for name, log in loggers if isinstance(log, logging.Logger)}
    formatters = [h.formatter for h in logging.root.handlers if type(h) is logging.StreamHandler]
    torch = sys.modules.get("torch")
    return Switches(
        log_levels={"": logging.root.level} | {name: at for name, at in levels.items() if at},
        log_format=next((_format_of(formatter) for formatter in formatters), None),
        torch=_read_torch(torch) if torch else {},
    )


def apply(switches: Switches, seed: int, gpu_share: float | None, watch: ImportWatch) -> None:
    _apply_logging(switches, watch)
    random.seed(seed)
    watch.when_imported("numpy.random", lambda module: module.seed(seed))
    watch.when_imported("torch", lambda torch: _apply_torch(torch, switches.torch, seed))
    if gpu_share:
        # The limit must also hold in each Python that the trial starts.
        share = {sitecustomize.SHARE_VARIABLE: f"{gpu_share} {CUDA_CONTEXT_SIZE}"}
        watch.set_environment(share | sitecustomize.on_search_path())
        watch.when_imported("torch", sitecustomize.hold_to_share)


def seed_ahead() -> None:
    """Make the real seeding quick. The first in a process has torch read its own source files."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


def _format_of(formatter: logging.Formatter | None) -> str:
    text = formatter._fmt if formatter else "%(message)s"
    return text if text and "%(" in text else logging.BASIC_FORMAT


def _apply_logging(switches: Switches, watch: ImportWatch) -> None:
    def set_levels(package: str, _: object = None) -> None:
        for name, level in switches.log_levels.items():
            if name.partition(".")[0] == package and logging.getLogger(name).level != level:
                logging.getLogger(name).setLevel(level)

    if switches.log_format or switches.log_levels.get("", logging.WARNING) != logging.WARNING:
        logging.basicConfig(format=switches.log_format or logging.BASIC_FORMAT)
    for package in {name.partition(".")[0] for name in switches.log_levels}:
        set_levels(package)
        if package and package not in sys.modules:  # Its import may set a level of its own.
            watch.when_imported(package, functools.partial(set_levels, package))


def _read_torch(torch: Any) -> dict[str, Any]:
    values: dict[str, Any] = {
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "threads": _lowered_threads(torch.get_num_threads()),
    }
    try:
        values["matmul_precision"] = torch.get_float32_matmul_precision()
        flags = {"backends.cudnn.allow_tf32": torch.backends.cudnn.allow_tf32}
    except RuntimeError:
        flags = {path: getattr(*_locate(torch, path)) for path in _TORCH_PRECISIONS}
    return values | {"flags": flags | {p: getattr(*_locate(torch, p)) for p in _TORCH_FLAGS}}


def _lowered_threads(threads: int) -> int | None:
    """None if torch chose the count itself, from the environment or the physical cores."""
    by_environment = (os.getenv("OMP_NUM_THREADS"), os.getenv("MKL_NUM_THREADS"))
    is_default = threads >= cgroups.physical_cores() or str(threads) in by_environment
    return None if is_default else threads


def _apply_torch(torch: Any, values: dict[str, Any], seed: int) -> None:
    torch.manual_seed(seed)
    if not values:
        return
    torch.set_default_dtype(getattr(torch, values["dtype"]))
    if values["deterministic"]:
        torch.use_deterministic_algorithms(True, warn_only=values["warn_only"])
    if values["threads"]:
        torch.set_num_threads(values["threads"])
    if values.get("matmul_precision", "highest") != "highest":
        torch.set_float32_matmul_precision(values["matmul_precision"])
    for path, value in values["flags"].items():
        if getattr(*_locate(torch, path)) != value:
            setattr(*_locate(torch, path), value)


def _locate(root: Any, path: str) -> tuple[Any, str]:
    *parents, name = path.split(".")
    return functools.reduce(getattr, parents, root), name
