"""Puts a run together: the one place for a sweep, a confirmation and a single trial."""

from __future__ import annotations

import json
import shlex
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from optuna.pruners import NopPruner

from sweeper.access.opening import OpenStudy
from sweeper.access.snapshot import StudySnapshot
from sweeper.coordinator.control import ControlChannel
from sweeper.coordinator.coordinator import Coordinator
from sweeper.coordinator.event_bus import EventBus
from sweeper.coordinator.rpc_server import RpcServer
from sweeper.coordinator.tasks import Tasks
from sweeper.coordinator.trial_store import Hooks, TrialStore
from sweeper.errors import Doubt, SweeperError
from sweeper.launchers.base import LaunchContext, Launcher, ResourceRequest
from sweeper.launchers.local import LocalLauncher, check_limits
from sweeper.objective.source import Source
from sweeper.running.program import Program
from sweeper.running.recording import Recording
from sweeper.scheduler.checks.edits import EditedCode
from sweeper.scheduler.checks.outside_state import OutsideState
from sweeper.scheduler.checks.shared_files import SharedFiles
from sweeper.scheduler.checks.unused_settings import UnusedSettings
from sweeper.scheduler.policies.freezing import FreezingChecks
from sweeper.scheduler.policies.gpu_health import GpuHealth
from sweeper.scheduler.policies.gpu_sharing import GpuSharing
from sweeper.scheduler.policies.pruning import MinStep
from sweeper.scheduler.policies.retries import Retries
from sweeper.scheduler.policy import Policy
from sweeper.scheduler.run_state import SchedulerSettings
from sweeper.scheduler.scheduler import Scheduler
from sweeper.storage import internals
from sweeper.study.layout import shown, write_atomically
from sweeper.views.events import View
from sweeper_workers.command.placeholders import names_in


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
        requires_gpus="gpus_per_trial" in settings.given,
    )
    if settings.ray:
        from sweeper.launchers.ray_launcher import RayLauncher

        return RayLauncher(settings.ray, needs)
    if settings.slurm is not None:
        from sweeper.launchers.slurm_launcher import SlurmLauncher

        return SlurmLauncher(settings.slurm, needs)
    check_limits(settings.limits)
    return LocalLauncher(needs)


class Run:
    """One launcher and one scheduler, for all the studies of a folder. Close it in the end."""

    def __init__(
        self, program: Program, opened: OpenStudy, launcher: Launcher, display: View
    ) -> None:
        settings = opened.settings
        self.program, self.opened, self.launcher = program, opened, launcher
        self.held = ExitStack()
        self.bus = self.held.enter_context(closing(EventBus(display)))
        self.tasks = Tasks(opened.folder)
        self.gpus = GpuHealth()
        self.source = _source_of(program, opened)
        self.scheduler = Scheduler(
            SchedulerSettings(
                limits=settings.limits,
                command=settings.command is not None,
                ranks=settings.ranks_per_trial,
                objectives=len(opened.study.directions),
                max_step=settings.plain_max_step,
                folder=shown(opened.folder.path),
            )
        )

    def add_study(
        self, name: str, opened: OpenStudy, hooks: Hooks, views: Iterable[View] = ()
    ) -> TrialStore:
        self.held.enter_context(internals.stoppable(opened.study))
        self.bus.views[name] = list(views)
        store = TrialStore(name, opened, partial(self.bus.show, name), hooks)
        self.tasks.stores[name] = store
        return store

    def execute(
        self,
        study: StudySnapshot,
        policies: Sequence[Policy],
        *,
        on_begun: Callable[[], None] = lambda: None,
        steerable: bool = True,
        **job_changes: Any,
    ) -> None:
        """Returns when no process of the run is left. `scheduler.shutdown` then says why it ended.

        `study` is the folder's own, as this run found it.
        """
        program, opened, settings = self.program, self.opened, self.opened.settings
        if settings.gpus_per_trial == "auto":
            peaks = (trial.record.peak_gpu_memory for trial in study.trials if trial.values)
            self.scheduler.policies.append(GpuSharing(self.gpus, filter(None, peaks)))
        version = self.source.version()
        checks = SharedFiles(settings, study.trials, time.time()), EditedCode(study.trials, version)
        # A frozen trial's copy of carried globals would grow stale, and so would a fixed file.
        carries = any(store.hooks.carried for store in self.tasks.stores.values())
        may_freeze = not (carries or any(m.file and not names_in(m.file) for m in settings.metric))
        freezing = FreezingChecks(study.trials, settings.plain_max_step, may_freeze=may_freeze)
        retries = Retries(settings.retries, settings.command is not None)
        min_step = MinStep(settings.min_step or 0)
        self.scheduler.policies += [self.gpus, freezing, retries, min_step, *checks, *policies]
        self.scheduler.policies += [
            OutsideState(is_command=settings.command is not None),
            UnusedSettings(settings, has_pruner=not isinstance(opened.study.pruner, NopPruner)),
        ]
        identity, scratch = f"{opened.cwd} {program.identity}", str(opened.folder.scratch)
        context = LaunchContext(identity, version, scratch)
        with ExitStack() as stack:
            server = stack.enter_context(closing(RpcServer(self.launcher.host)))
            control = stack.enter_context(closing(ControlChannel(opened))) if steerable else None
            if steerable:  # Only `sweep try` is not, and its folder is thrown away.
                recording = stack.enter_context(closing(Recording(program, opened, version)))
                job_changes["run"] = recording.name
            job_changes["private_folder"] = server.private_folder
            job = program.job(opened, server.endpoint).model_copy(update=job_changes)
            parts = self.scheduler, self.tasks, server, self.launcher, self.bus
            Coordinator(*parts, settings, self.source, control).run(job, context, on_begun)

    def withdraw_doubted(self, doubt: Doubt, then: str = "") -> str:
        """Take back the values that the doubt concerns. Returns what to tell the user."""
        told, kept = str(doubt), False
        for name, store in self.tasks.stores.items():
            numbers = {number for study, number in doubt.trials if study == name}
            kept |= not store.withdraw(numbers, doubt.headline)
        manifest = self.opened.manifest.but(doubt=told, doubts_direction=doubt.is_of_direction)
        self.opened.store_manifest(manifest)
        if kept:
            return f"{told}\nThis storage cannot take those values back, so mend it in a new study."
        return f"{told}\nOnce that is mended, {self._how_to_go_on()}{then}. Sound trials are kept."

    def close(self) -> None:
        self.held.close()

    def _how_to_go_on(self) -> str:
        """`sweep resume` would not see an edit of the config."""
        config = None if self.program.in_python else self.program.origin.config
        return f"run `sweep start {shlex.quote(shown(config))}` again" if config else "run it again"


def _source_of(program: Program, opened: OpenStudy) -> Source:
    """A folder remembers the user's modules, so that an edit between two runs is noticed too."""
    file, modules = opened.folder.modules, {}
    with suppress(OSError, ValueError):
        modules = json.loads(file.read_bytes())

    def remember(modules: Mapping[str, str]) -> None:
        with suppress(OSError, SweeperError):  # The loop notices a full disk or a lost folder.
            write_atomically(file, json.dumps(modules, indent=1).encode())

    source = Source(program.objective, opened.cwd, modules)
    source.on_learned = remember
    return source
