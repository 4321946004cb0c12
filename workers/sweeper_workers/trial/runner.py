"""The life of a trial's process: wait, load the objective, run it once, deliver, exit."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NoReturn

from sweeper_workers.command import script
from sweeper_workers.command.objective import CommandRun
from sweeper_workers.command.scores import Pruned
from sweeper_workers.command.site import sweeper_clock, sweeper_watch
from sweeper_workers.protocol.job import MASKS, TRIAL_VARIABLE, Command, Pickled
from sweeper_workers.protocol.messages import Result
from sweeper_workers.protocol.orders import (
    Delivered,
    GpuPeak,
    ObjectiveStarted,
    StaleImport,
    Start,
    WorkerSetup,
)
from sweeper_workers.protocol.wire import Channel, Message, encode
from sweeper_workers.system import files, memory, processes, signals
from sweeper_workers.trial import failures, launch_notes, loading, plain, shutdown, switches
from sweeper_workers.trial.client import Client, Credentials, set_current
from sweeper_workers.trial.connection import Connection, Dismissed
from sweeper_workers.trial.findings import Findings
from sweeper_workers.trial.imports import ImportWatch

_TIME_TO_LEAVE_FINALIZER = 0.1


class Terminated(BaseException):
    """Raised in the objective by a stop signal, so that its `finally` blocks run."""


class Runner:
    """The main program of a trial's process, or of one of its ranks."""

    def __init__(self, channel: Channel, setup: WorkerSetup) -> None:
        self._supervisor = channel
        self._supervisor_lock = threading.RLock()
        self._job = setup.job
        self._watch = ImportWatch(setup, self._tell)
        self._connection = Connection(self._job.endpoint, may_run_ahead=True)
        self._pid = self._reporting_pid = os.getpid()
        self._interruptible = False
        self._client: Client | None = None
        self._loaded: loading.Loaded | None = None

    def run(self) -> NoReturn:
        self._prepare()
        order = self._supervisor.receive()
        if not isinstance(order, Start):
            os._exit(0)
        self._enter(order)
        result = self._attempt()
        if os.getpid() != self._pid:
            os._exit(1 if result.failure else 0)  # The objective forked, and its child returned.
        self._deliver(result)
        self._leave(1 if result.failure else 0)

    def _prepare(self) -> None:
        """All that can be done ahead, while the slot's previous trial still runs."""
        processes.leave_process_group()
        processes.die_with_parent()
        memory.volunteer_for_oom_killer()
        signals.restore_defaults()
        signals.handle_stops(self._on_stop)
        self._signals = signals.Wakeup()
        processes.in_forked_children(self._in_forked_child)
        self._connection.open()
        switches.seed_ahead()
        shutdown.disown_inherited()
        self._last_inherited = next(reversed(sys.modules))
        self._gauge = memory.Gauge(self._pid)

    def _enter(self, order: Start) -> None:
        job = self._job = self._job.model_copy(update={"limits": order.limits or self._job.limits})
        self._order = order
        self._connection.token = order.token
        self._connection.wait_port = order.wait_port
        self._log = files.open_to_append(order.log)
        if not job.foreground:
            os.dup2(self._log, 1)
            os.dup2(self._log, 2)
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
        signals.dump_stacks_on_request(self._log)
        credentials = Credentials(
            endpoint=job.endpoint,
            token=order.token,
            stall=job.limits.stall,
            wait_port=order.wait_port,
        )
        os.environ.update(order.env, **{TRIAL_VARIABLE: encode(credentials).decode()})
        if isinstance(job.objective, Pickled):
            os.environ[loading.PICKLE_VARIABLE] = job.objective.path
        if tempfile.tempdir and not os.path.isdir(tempfile.tempdir):
            tempfile.tempdir = None  # The folder that the fork server chose has been cleaned away.
        self._rank = int(order.env.get("RANK", 0))
        self._environment = dict(os.environ)
        self._watch.install()
        sweeper_clock.install()

    def _attempt(self) -> Result:
        try:
            try:
                self._interruptible = True
                switches.apply(
                    self._job.switches, self._order.seed, self._order.gpu_share, self._watch
                )
                return Result(values=self._run_objective())
            finally:
                self._interruptible = False
        except Dismissed:
            return Result(pruned=True)
        except BaseException as error:
            pruned = isinstance(error, Pruned) or _is_optunas_pruning(error)
            return Result(pruned=True) if pruned and self._client else self._explain(error)

    def _run_objective(self) -> tuple[float, ...] | None:
        job = self._job
        findings = Findings(job.scratch, self._rank)
        self._watch.set_environment(findings.variables)
        if isinstance(job.objective, Command):
            script.check(job.objective.arguments)
            host = script.Host(
                self._watch,
                self._log,
                job.debug,
                self._report_from_child,
                self._end_script,
                job.explain,
                job.may_pause,
            )
            return CommandRun(job.objective, self._begin(), host, job.limits.grace, findings).run()
        sweeper_watch.install()
        self._loaded = loading.load(job.objective)
        # This imports NumPy, so it waits until the user's module has set its environment.
        from sweeper_workers.trial.trial import current_trial

        self._watch.share()
        assignment = (client := self._begin()).assignment
        self._loaded.namespace.update(assignment.carried)
        try:
            returned = self._loaded.call(current_trial())
        finally:
            if os.getpid() == self._pid:
                findings.send(client)
        return None if self._rank else plain.objective_values(returned, len(assignment.directions))

    def _begin(self) -> Client:
        self._client = Client(self._connection, self._job.limits.stall)
        self._client.gauge = self._gauge
        set_current(self._client)
        if not self._rank:
            launch_notes.note_launch(self._job, self._client.assignment, self._environment)
        if self._job.tracks_wandb:
            launch_notes.watch_for_wandb_runs(self._job, self._client.assignment, self._watch)
        self._tell(ObjectiveStarted())
        self._warn_if_mask_changed()
        return self._client

    def _warn_if_mask_changed(self) -> None:
        """Warn if the user's code chooses its own GPU, which would put all the trials on it."""
        for name in MASKS:
            given, own = self._order.env.get(name), os.environ.get(name)
            is_within = own == "" or (own and set(own.split(",")) <= set(str(given).split(",")))
            if self._client and given and not is_within:
                did = f"unsets {name}" if own is None else f"sets {name} to {own!r}"
                fix = "remove that line, and choose GPUs with the setting `gpus`"
                risk = "trials may then run on the same GPU"
                self._client.warn(f"{did}, but was given {given!r}; {risk}: {fix}", key=name)

    def _explain(self, error: BaseException) -> Result:
        failure = failures.describe(error)
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        # A stop reaches a command's trial in our own wait for it, which tells the user nothing.
        if not (isinstance(error, Terminated) and isinstance(self._job.objective, Command)):
            with contextlib.suppress(OSError):
                os.write(self._log, failure.traceback.encode())
        if self._job.debug:
            failures.debug(error)
        return Result(failure=failure)

    def _deliver(self, result: Result) -> None:
        details: dict[str, Any] = {"rank": self._rank}
        with contextlib.suppress(Exception):
            details["peak_gpu_memory"] = memory.gpu_peak()
            self._warn_if_mask_changed()
        details["signals"] = tuple(n for n in self._signals.take() if n in signals.STOPS)
        with contextlib.suppress(Dismissed):
            try:
                carried = {"carried": self._carried()}
                self._connection.call(result.model_copy(update=details | carried))
            except (TypeError, ValueError) as error:
                result = self._explain(error)
                self._connection.call(result.model_copy(update=details))
        self._watch.share()
        failed, signalled = result.failure is not None, bool(details["signals"])
        self._tell(Delivered(failed=failed, signalled=signalled, peak_memory=self._gauge.host()))

    def _carried(self) -> dict[str, Any]:
        if not (self._client and self._loaded):
            return {}
        return {
            name: plain.plain(self._loaded.namespace.get(name), f"the carried global `{name}`")
            for name in self._client.assignment.carried
        }

    def _end_script(self, status: int) -> NoReturn:
        """Called in the child that has run a command's script."""
        with contextlib.suppress(Exception, Dismissed):
            if peak := memory.gpu_peak():
                self._tell(GpuPeak(memory=peak))
            self._warn_if_mask_changed()
        self._leave(status)

    def _leave(self, status: int) -> NoReturn:
        self._loaded = None
        shutdown.leave(status, self._job.limits.grace / 2, self._last_inherited)

    def _tell(self, note: Message) -> None:
        if os.getpid() != self._reporting_pid:
            return
        with self._supervisor_lock:
            self._supervisor.send(note)
        if isinstance(note, StaleImport):
            os._exit(1)

    def _report_from_child(self) -> None:
        """Called in the child that runs a script, whose imports are the ones that matter."""
        self._reporting_pid = os.getpid()

    def _on_stop(self, number: int, frame: FrameType | None) -> None:
        # Once only: a scheduler's signal and then the supervisor's must not cut a `finally` short.
        if self._interruptible:
            self._interruptible = False
            sys.unraisablehook = partial(self._on_dropped_error, number, sys.unraisablehook)
            raise Terminated(signals.name_of(number))

    def _on_dropped_error(
        self, number: int, previous: Callable[[Any], object], dropped: sys.UnraisableHookArgs
    ) -> None:
        """Stop again if the stop was raised where Python drops errors, such as in a `__del__`."""
        if dropped.exc_type is not Terminated:
            previous(dropped)
            return
        threading.Thread(target=self._stop_again, args=[number], daemon=True).start()
        self._interruptible = True

    def _stop_again(self, number: int) -> None:
        time.sleep(_TIME_TO_LEAVE_FINALIZER)
        while not self._interruptible:  # On a busy machine, the hook above may not have ended yet.
            time.sleep(_TIME_TO_LEAVE_FINALIZER)
        signals.signal_main_thread(number)

    def _in_forked_child(self) -> None:
        """Pools end their workers with SIGTERM, and expect them to die of it."""
        if signal.getsignal(signal.SIGTERM) == self._on_stop:
            signals.restore_defaults()
        signal.set_wakeup_fd(-1)


def _is_optunas_pruning(error: BaseException) -> bool:
    optuna = sys.modules.get("optuna")
    return isinstance(error, getattr(optuna, "TrialPruned", ()))
