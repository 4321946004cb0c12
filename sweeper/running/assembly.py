"""Builds a coordinator around an open study, runs it to its end, and takes it apart."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from optuna.pruners import NopPruner

from sweeper.config.settings import Settings
from sweeper.coordinator.control import ControlChannel
from sweeper.coordinator.coordinator import Coordinator
from sweeper.coordinator.event_bus import EventBus
from sweeper.coordinator.rpc_server import RpcServer
from sweeper.coordinator.trial_store import TrialStore
from sweeper.launchers import early_start
from sweeper.launchers.base import LaunchContext, Launcher, ResourceRequest
from sweeper.launchers.local import LocalLauncher
from sweeper.objective.source import Source
from sweeper.running.program import Program
from sweeper.scheduler.budget import Budget
from sweeper.scheduler.policies.budgeted import BudgetedSearch
from sweeper.scheduler.policies.gpu_sharing import GpuSharing
from sweeper.scheduler.scheduler import Scheduler, SchedulerSettings
from sweeper.study.layout import shown
from sweeper.study.opening import OpenStudy
from sweeper.study.record import Outcome
from sweeper.study.snapshot import StudySnapshot


def make_launcher(program: Program) -> Launcher:
    """Starts no process yet, but refuses what this machine or cluster cannot give."""
    settings = program.settings
    needs = ResourceRequest(
        jobs=settings.n_jobs,
        gpus=settings.gpus,
        gpus_per_trial=1 if settings.gpus_per_trial == "auto" else settings.gpus_per_trial,
        ranks=settings.ranks_per_trial,
        preload=settings.preload,
        shares_gpus=settings.gpus_per_trial == "auto",
    )
    if settings.ray or settings.slurm is not None:
        early_start.discard()
    if settings.ray:
        from sweeper.launchers.ray_launcher import RayLauncher

        return RayLauncher(settings.ray, needs)
    if settings.slurm is not None:
        from sweeper.launchers.slurm_launcher import SlurmLauncher

        return SlurmLauncher(settings.slurm, needs)
    return LocalLauncher(needs)


@dataclass
class SourceWatch:
    """Warns once if the objective's source is not what the latest trial ran."""

    source: Source
    known: str | None
    warn: Callable[[str], None]
    _warned: bool = False

    def version(self) -> str | None:
        version = self.source.version()
        if version and self.known not in (None, version) and not self._warned:
            self._warned = True
            self.warn(
                "the objective's source has changed since the latest trial, so results may not "
                "be comparable; each trial records the version it ran, and --fresh starts anew"
            )
        self.known = version or self.known
        return version


def prepare_search(
    settings: Settings, opened: OpenStudy, *, is_users_study: bool
) -> list[dict[str, Any]]:
    """Read `warm_start`, and under a `budget` set the sampler. Returns parameters to try first."""
    if not (settings.warm_start or settings.budget):
        return []
    # These import scipy, which other sweeps need not wait for.
    from sweeper.search.sampler import CurveSampler
    from sweeper.search.warm_start import warm_start_of

    study = opened.study
    warm = warm_start_of(settings, opened.cwd)
    opened.warnings += warm.warnings
    if settings.budget and not is_users_study and "sampler" not in settings.given:
        study.sampler = CurveSampler(settings.seed)
    if settings.budget and not isinstance(study.pruner, NopPruner):
        opened.warnings.append(
            "the study's own pruner is not used, as `budget` stops trials itself"
        )
    return warm.first


def make_scheduler(
    program: Program, store: TrialStore, study: StudySnapshot, slots: int = 1
) -> Scheduler:
    """`study` is as this run found it."""
    settings = program.settings
    rules = SchedulerSettings(
        limits=settings.limits,
        command=settings.command is not None,
        ranks=settings.ranks_per_trial,
        objectives=len(study.directions),
        retries=settings.retries,
        prunes=not isinstance(store.study.pruner, NopPruner),
        began=(began := time.monotonic()),
        deadline=began + (settings.timeout or math.inf),
        folder=shown(study.folder.path),
    )
    has_success = any(trial.values for trial in study.trials)
    budget = Budget(
        settings.n_trials, settings.max_failures, study.spent, has_success, store.supply()
    )
    if size := settings.budget:
        minimize = study.directions[0] == "minimize"
        slots = 1 if settings.gpus_per_trial == "auto" else slots  # It grows as trials start.
        budget.search = BudgetedSearch(size.total, size.unit, settings.max_step, minimize, slots)
        stored = store.study.get_trials(deepcopy=False)
        for trial in study.trials:
            if trial.folder and trial.outcome is not Outcome.DOUBTED:
                budget.replay(trial, stored[trial.number].intermediate_values)
        budget.restore_spending(store.stored_spending())
    scheduler = Scheduler(rules, budget, {n: t.record for n, t in store.unfinished.items()})
    if settings.gpus_per_trial == "auto":
        peaks = (trial.record.peak_gpu_memory for trial in study.trials if trial.values)
        scheduler.gpu_sharing = GpuSharing(filter(None, peaks))
    return scheduler


def run_coordinator(
    program: Program,
    opened: OpenStudy,
    store: TrialStore,
    scheduler: Scheduler,
    launcher: Launcher,
    bus: EventBus,
    control: ControlChannel | None = None,
    **job_changes: Any,
) -> None:
    """Returns when no process of the run is left. `scheduler.shutdown` then says why it ended."""
    folder = opened.folder
    watch = SourceWatch(Source(program.objective, opened.cwd), store.latest_source, bus.warn)
    context = LaunchContext(
        objective=f"{opened.cwd} {program.identity}",
        source=watch.version(),
        scratch=str(folder.scratch),
    )
    with closing(RpcServer(launcher.host)) as server:
        job_changes["private_folder"] = server.private_folder
        job = program.job(opened, server.endpoint).model_copy(update=job_changes)
        seed = program.settings.seed
        coordinator = Coordinator(
            scheduler, store, folder, server, launcher, bus, seed, watch.version, control
        )
        coordinator.run(job, context)
