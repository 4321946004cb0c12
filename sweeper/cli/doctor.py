"""`sweep doctor`: shows the machine as Sweeper sees it, and tries the promises in real sweeps."""

from __future__ import annotations

import contextlib
import importlib.metadata
import io
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from sweeper.access.reading import read_study
from sweeper.access.snapshot import TrialSnapshot
from sweeper.config.loading import settings_from
from sweeper.config.readers import show_size
from sweeper.errors import SweeperError, SweepFailed
from sweeper.formatting import counted, one_line
from sweeper.resources import nvml
from sweeper.resources.gpus import MASK, Gpu, find_gpus
from sweeper.running.program import Program
from sweeper.running.sweep import Options, run_sweep
from sweeper.study.manifest import Origin
from sweeper.study.record import Outcome
from sweeper.views import events
from sweeper_workers.system import CAN_FORK, LINUX, cgroups, cuda_checkpoint, memory

_PACKAGES = ("sweeper-hpo", "optuna", "torch")
_LEAST_SHARED_MEMORY = 512 * 2**20
_HOST_LIMIT = 128 * 2**20
_LEAST_LEAK = 128 * 2**20
"""Half of what the leaking trial takes of its GPU."""
_TIMED = 4
_TIMEOUT = 120
_REPORT_IT = "if plain torch works here, this is a fault in Sweeper: report it with this output"


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str | None = None


def doctor(*, as_json: bool) -> None:
    """Exits with 1 if a check has failed."""
    gpus = find_gpus("auto", os.environ)
    machine, checks = _describe_machine(gpus), []
    if not as_json:
        print(*_machine_lines(machine), "", sep="\n", flush=True)
    with tempfile.TemporaryDirectory(prefix="sweep-doctor-") as folder:
        sweeps = SweepChecks(Path(folder), has_torch=bool(machine["versions"]["torch"]))
        for check in sweeps.checks(machine, gpus):
            checks.append(check)
            if not as_json:
                fix = f"\n{'':9}fix: {check.fix}" if check.fix else ""
                print(f"{check.status:9}{check.name}: {one_line(check.detail)}{fix}", flush=True)
    is_well = all(check.status != "failed" for check in checks)
    if as_json:
        found = {"ok": is_well, "machine": machine, "checks": [asdict(each) for each in checks]}
        print(json.dumps(found, indent=2))
    if not is_well:
        sys.exit(1)


def _describe_machine(gpus: Sequence[Gpu]) -> dict[str, Any]:
    driver, cards = nvml.read_driver(), nvml.read_cards() or ()
    models = {device.id: card.model for card in cards for device in card.devices}
    has_shm = os.path.isdir("/dev/shm")
    return {
        "system": platform.platform(),
        "versions": {
            "python": platform.python_version(),
            **{name.removesuffix("-hpo"): _version_of(name) for name in _PACKAGES},
            "driver": driver.version if driver else None,
        },
        "cores": cgroups.usable_cores(),
        "machine_cores": os.cpu_count(),
        "memory": cgroups.usable_memory(),
        "shared_memory": shutil.disk_usage("/dev/shm").total if has_shm else None,
        "mask": os.environ.get(MASK),
        "gpus": [asdict(gpu) | {"model": models.get(gpu.id)} for gpu in gpus],
        "silent_gpus": driver.cards - len(cards) if driver else 0,
    }


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _machine_lines(machine: dict[str, Any]) -> Iterator[str]:
    versions = (f"{name} {version or 'none'}" for name, version in machine["versions"].items())
    yield f"system   {machine['system']}"
    yield f"versions {', '.join(versions)}"
    yield f"cores    {machine['cores']} usable, of {machine['machine_cores']}"
    yield f"memory   {show_size(machine['memory'])} usable"
    for gpu in machine["gpus"]:
        size = gpu["memory"] and show_size(gpu["memory"])
        facts = (gpu["id"], gpu["model"], size, "busy" if gpu["busy"] else "idle")
        yield f"GPU      {one_line(', '.join(filter(None, facts)))}"
    if not machine["gpus"]:
        yield "GPU      none"


class SweepChecks:
    """Runs the doctor's sweeps in a folder, and judges their trials."""

    def __init__(self, folder: Path, *, has_torch: bool) -> None:
        self._folder = folder
        self._has_torch = has_torch
        self._notices: list[str] = []
        shutil.copy(Path(__file__).with_name("doctor_trials.py"), folder)

    def show(self, event: events.Event) -> None:
        if isinstance(event, events.Notice):
            self._notices.append(event.text)

    def close(self) -> None:
        """With `show`, this lets the object be a view of its own sweeps."""

    def checks(self, machine: dict[str, Any], gpus: Sequence[Gpu]) -> Iterator[Check]:
        yield from _check_machine(machine)
        idle = [gpu.id for gpu in gpus if not gpu.busy]
        if idle:
            yield check_pausing(idle[0])
        try:
            working = []
            if idle and not self._has_torch:
                yield Check("GPUs", "failed", "torch is not installed", "install torch for CUDA")
            elif idle:
                trials = self._sweep("gpus", ["fp16"] * len(idle), idle)
                for gpu in idle:
                    trial = next((each for each in trials if gpu in each.record.gpus), None)
                    yield (check := _check_fp16(f"an fp16 step on {gpu}", trial))
                    working += [gpu] * (check.status == "ok")
            if not working:
                detail = "no idle GPU that works; the checks below run on the CPU"
                yield Check("a device-side assert, and all else on a GPU", "skipped", detail)
            yield from self._check_promises(working[:1])
        except SweeperError as error:
            yield Check("a sweep", "failed", str(error).strip().splitlines()[-1], _REPORT_IT)

    def _check_promises(self, gpus: Sequence[str]) -> Iterator[Check]:
        first = ["fp16"] if self._has_torch and not gpus else []
        can_run_out = bool(gpus) or memory.is_measurable()
        large = "too large" if can_run_out else "healthy"
        probes = [*first, "leak", "after leak", large, "fault", *["healthy"] * (1 + _TIMED)]
        trials = self._sweep("promises", probes, gpus)
        if len(trials) < len(probes):
            raise SweeperError(f"it ended after {counted(len(trials), 'trial')}")
        leak, after_leak, too_large, fault, *healthy = trials[len(first) :]
        yield self._check_start_method(healthy[-1])
        if first:
            yield _check_fp16("an fp16 step on the CPU", trials[0])
        elif not gpus:
            yield Check("an fp16 step", "skipped", "torch is not installed")
        yield _check_leak(leak, after_leak)
        out_of_memory = Outcome.GPU_OOM if gpus else Outcome.HOST_OOM
        if can_run_out:
            yield _expect("running out of memory is named", (too_large, out_of_memory))
        kind, outcome = (
            ("device-side assert", Outcome.DEVICE_FAULT) if gpus else ("segfault", Outcome.CRASH)
        )
        yield _expect(
            f"a healthy trial after a {kind}", (fault, outcome), (healthy[0], Outcome.COMPLETE)
        )
        yield _check_cost(healthy, on_gpu=bool(gpus))

    def _check_start_method(self, trial: TrialSnapshot) -> Check:
        name = "start method"
        if not CAN_FORK:
            return Check(name, "ok", "spawn, because only Linux can fork safely")
        unsafe = (text for text in self._notices if "`spawn`" in text or "not preloaded" in text)
        if why := next(unsafe, None):
            fix = "trials work, but start slowly; look for a `.pth` file or a `sitecustomize`"
            return Check(name, "warning", why, fix)
        holds = ", from a server that holds torch" if trial.user_attrs.get("preloaded") else ""
        return Check(name, "ok", f"fork{holds}; nothing has started CUDA or a thread there")

    def _sweep(self, name: str, probes: Sequence[str], gpus: Sequence[str]) -> list[TrialSnapshot]:
        """Run the probes in order, with a trial on each of the GPUs at once."""
        jobs = max(1, len(gpus))
        values = {
            "objective": f"{self._folder / 'doctor_trials.py'}:objective",
            "objective_args": {"device": "cuda" if gpus else "cpu", "jobs": jobs},
            "dir": str(self._folder / name),
            "space": {"probe": list(dict.fromkeys(probes))},
            "enqueue": [{"probe": probe} for probe in probes],
            "sampler": "random",
            "n_trials": len(probes),
            "n_jobs": jobs,
            "gpus": list(gpus) or "none",
            "preload": ["torch"] if self._has_torch and CAN_FORK else "auto",
            "trial_memory": _HOST_LIMIT if memory.is_measurable() and not gpus else None,
            "trial_timeout": _TIMEOUT,
            "max_failures": 0,
            "quiet": True,
        }
        program = Program(settings_from(values), Origin())
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            contextlib.suppress(SweepFailed),
        ):
            run_sweep(program, Options(views=[self]))
        return list(read_study(self._folder / name).trials)


def _check_machine(machine: dict[str, Any]) -> Iterator[Check]:
    if (shared := machine["shared_memory"]) is not None:
        if shared >= _LEAST_SHARED_MEMORY:
            yield Check("shared memory", "ok", show_size(shared))
        else:
            detail = f"{show_size(shared)} is little for data loaders and NCCL"
            fix = "enlarge /dev/shm, as with `docker run --shm-size=8g`"
            yield Check("shared memory", "warning", detail, fix)
    if not memory.is_measurable():
        detail = "the kernel does not tell what memory processes share, as in a gVisor sandbox"
        yield Check("trial_memory", "warning", detail, "leave it out, as it is refused here")
    if silent := machine["silent_gpus"]:
        fix = "see `nvidia-smi` and `dmesg`; a lost GPU needs a reset"
        yield Check("GPUs", "warning", f"NVML cannot reach {counted(silent, 'GPU')}", fix)
    for gpu in machine["gpus"]:
        if gpu["busy"]:
            yield Check(gpu["id"], "skipped", "another program is using it")
    if not machine["gpus"]:
        if not machine["versions"]["driver"]:
            yield Check("GPUs", "skipped", "there is no NVIDIA driver")
        elif machine["mask"] is not None:
            yield Check("GPUs", "skipped", f"{MASK}={machine['mask']!r} shows none")


def check_pausing(gpu: str) -> Check:
    name = "a pause keeps a GPU trial"
    why: str | None = "it needs Linux"
    if LINUX:
        command, limit = cuda_checkpoint.command("probe"), cuda_checkpoint.time_limit()
        env = os.environ | {MASK: gpu}
        try:
            probe = subprocess.run(command, env=env, capture_output=True, text=True, timeout=limit)
            why = cuda_checkpoint.why_failed(probe.returncode, probe.stdout or probe.stderr)
        except subprocess.TimeoutExpired:
            why = cuda_checkpoint.why_failed(None, "")
    if not why:
        return Check(name, "ok", "GPU memory went to the host, and came back the same")
    fix = "save with `trial.checkpoint()`, or a trial that a `budget` pauses will start over"
    return Check(name, "warning", f"not here: {why}", fix)


def _check_fp16(name: str, trial: TrialSnapshot | None) -> Check:
    if trial is None:
        return Check(name, "failed", "no trial got to its end there", "see `nvidia-smi`")
    error = trial.user_attrs.get("error") if trial.values else _describe_end(trial)
    if not error:
        return Check(name, "ok", "the loss fell")
    if not trial.record.gpus:
        return Check(name, "failed", error, "install torch 2.3 or newer")
    if trial.user_attrs.get("built_for_cuda") is False:
        return Check(name, "failed", error, "this torch is for the CPU; install one for CUDA")
    fix = (
        "if every GPU fails, install a torch whose CUDA version the driver supports (see "
        "`nvidia-smi`); otherwise reset this GPU, or leave it out of `gpus`"
    )
    return Check(name, "failed", error, fix)


def _check_leak(leak: TrialSnapshot, after: TrialSnapshot) -> Check:
    name = "a leak is gone in the next trial"
    check = _expect(name, (leak, Outcome.COMPLETE), (after, Outcome.COMPLETE))
    if check.status == "failed":
        return check
    if after.user_attrs["inherited"]:
        return Check(name, "failed", "the next trial still had the object", _REPORT_IT)
    if "free" not in after.user_attrs:
        return Check(name, "ok", "the next trial did not have the object")
    before, now = leak.user_attrs["free"], after.user_attrs["free"]
    detail = f"{show_size(before)} was free before it, and {show_size(now)} after"
    if before - now < _LEAST_LEAK:
        return Check(name, "ok", detail)
    return Check(name, "failed", detail, "run this again while no other program uses the GPU")


def _check_cost(trials: Sequence[TrialSnapshot], *, on_gpu: bool) -> Check:
    name = f"the cost of a fresh process{' with its CUDA context' * on_gpu}"
    check = _expect(name, *((trial, Outcome.COMPLETE) for trial in trials))
    if check.status == "failed":
        return check
    ends = (trial.ended.timestamp() for trial in trials if trial.ended)
    seconds = statistics.median(after - before for before, after in pairwise(ends))
    return Check(name, "ok", f"{1000 * seconds:.0f} ms a trial, the median of {_TIMED}")


def _expect(name: str, *expected: tuple[TrialSnapshot, Outcome]) -> Check:
    for trial, outcome in expected:
        if trial.outcome is not outcome:
            return Check(
                name, "failed", f"expected {outcome}, and got {_describe_end(trial)}", _REPORT_IT
            )
    return Check(name, "ok", _describe_end(expected[0][0]))


def _describe_end(trial: TrialSnapshot) -> str:
    return ": ".join(filter(None, (str(trial.outcome), trial.record.reason)))
