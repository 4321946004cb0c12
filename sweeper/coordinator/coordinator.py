"""The coordinator: it brings events to the scheduler, and carries out the scheduler's actions.

It has two threads. The loop has the sockets, the launcher and the scheduler, and never waits.
The caller's thread has the study, and does the tasks that may take long, one at a time and in
order: draws, writes to the storage, and callbacks. The user's commands come to the loop from the
thread of the control channel.
"""

from __future__ import annotations

import contextlib
import math
import os
import queue
import secrets
import shutil
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path

import zmq

from sweeper.config.settings import Settings
from sweeper.coordinator.control import ControlChannel
from sweeper.coordinator.event_bus import EventBus
from sweeper.coordinator.rpc_server import RpcServer
from sweeper.coordinator.signal_queue import SignalQueue
from sweeper.coordinator.tasks import Tasks
from sweeper.coordinator.trial_requests import answer
from sweeper.coordinator.trial_store import CANCELLED, refuse_jobs_with_carried
from sweeper.errors import ConfigError, FolderLost, StorageError
from sweeper.launchers import base
from sweeper.launchers.local import LocalLauncher, check_limits
from sweeper.objective.source import Source
from sweeper.resources.leaks import LeakWatch
from sweeper.scheduler import messages as m
from sweeper.scheduler.scheduler import Scheduler
from sweeper.scheduler.specs import SEARCH, TrialId
from sweeper.study.layout import write_atomically
from sweeper.study.metrics import REPORTED, Measurement, MetricsFile
from sweeper.study.steering import Checked, SteeringCommand
from sweeper.views import events
from sweeper_workers.protocol.job import Job
from sweeper_workers.protocol.messages import TOKEN_SIZE, FilesUsed, Report
from sweeper_workers.protocol.orders import (
    Ended,
    Freeze,
    NotFrozen,
    NowFrozen,
    Start,
    Stop,
    Thaw,
    Usage,
)

_TICK = 0.25
_LONGEST_GAP = 2.0
_SWITCH_INTERVAL = 0.001
"""While a draw computes, the loop waits this long for the interpreter after each system call."""
_MOST_EXPECTED = 256
"""A cluster is asked for no more slots at a time than this."""


def count_slots(launcher: base.Launcher, settings: Settings) -> int | None:
    """How many trials run at once. None on a cluster with `n_jobs: auto`."""
    if isinstance(launcher, LocalLauncher):
        return launcher.jobs
    return None if settings.n_jobs == "auto" else settings.n_jobs


class _AwakeClock:
    """The monotonic clock, less the time for which the sweep was suspended, as by Ctrl-Z.

    The loop reads it at every tick, so a much longer gap between two readings was a suspension.
    """

    def __init__(self) -> None:
        self._last, self._suspended = math.inf, 0.0

    def now(self) -> float:
        now = time.monotonic()
        self._suspended += max(0.0, now - self._last - _LONGEST_GAP)
        self._last = now
        return now - self._suspended


@dataclass
class _AttemptFiles:
    """What the loop keeps for an attempt."""

    first_log: Path | None
    """Where a new trial's output goes until the trial is drawn and has a folder."""
    leaks: LeakWatch
    metrics: MetricsFile | None = None


@dataclass
class Coordinator:
    """Connects the scheduler to the launcher, the trials and the study, for one run."""

    scheduler: Scheduler
    tasks: Tasks
    server: RpcServer
    launcher: base.Launcher
    bus: EventBus
    settings: Settings
    source: Source
    control: ControlChannel | None = None

    def __post_init__(self) -> None:
        self._tasks: queue.SimpleQueue[m.Task | m.AskPruner | None] = queue.SimpleQueue()
        self._new_tasks: list[m.Task | m.AskPruner] = []
        self._posted: deque[list[m.Event]] = deque()
        self._commands: deque[tuple[SteeringCommand, Checked, Future[bool]]] = deque()
        self.folder = self.tasks.folder
        self._has_ended = False
        self._clock = _AwakeClock()
        self._files: dict[str, _AttemptFiles] = {}
        self._next_check = 0.0
        self._all_pending = False
        self._must_poll_launcher = True
        self._is_abandoned = False
        self._crash: BaseException | None = None

    # The caller's thread.

    def run(self, job: Job, context: base.LaunchContext, on_begun: Callable[[], None]) -> None:
        """Returns when the scheduler is done and no process of the run is left.

        `on_begun` is called once the scheduler knows the studies, before any trial starts.
        """
        with contextlib.ExitStack() as stack:
            self._wake_reader, self._wake_writer = map(stack.enter_context, socket.socketpair())
            self._wake_writer.setblocking(False)
            self._signals = SignalQueue(self._wake, lambda: self.tasks.is_drawing)
            stack.callback(self._signals.close)
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(_SWITCH_INTERVAL)
            self._handle(self.tasks.begin())
            on_begun()
            if self.control:
                self.control.open(self.steer)
            loop = threading.Thread(
                target=self._run_loop, args=(job, context), name="sweeper-loop", daemon=True
            )
            loop.start()
            try:
                self._do_tasks()
            finally:
                self._is_abandoned = True  # The loop is still running only after an exception here.
                self._wake()
                loop.join()
        if self._crash:
            raise self._crash

    def _do_tasks(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=_TICK)
            except queue.Empty:
                self.post(self.tasks.catch_up())
                continue
            if task is None:
                return
            self.post(self.tasks.perform(task))

    def post(self, events: list[m.Event]) -> None:
        """Hand events to the loop, from any thread. They are handled with no other between them."""
        if events:
            self._posted.append(events)
            self._wake()

    def steer(self, command: SteeringCommand, checked: Checked) -> bool:
        """Has the loop carry a command out, from any thread. Returns False if it comes too late."""
        outcome: Future[bool] = Future()
        self._commands.append((command, checked, outcome))
        self._wake()
        while not (self._has_ended or outcome.done()):
            wait([outcome], _TICK)
        return outcome.done() and outcome.result()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # The socket is full, or the run is over.
            self._wake_writer.send(b"!")

    # The loop.

    def _run_loop(self, job: Job, context: base.LaunchContext) -> None:
        # Linux ends the fork server with the thread that started it, so this thread both opens
        # and closes the launcher.
        try:
            with contextlib.closing(self.launcher):
                self.launcher.open(job, context)
                self._advance()
                while not (self.scheduler.is_done or self._is_abandoned):
                    self._gather()
                    self._advance()
        except BaseException as error:
            self._crash = self.folder.explain(error) if isinstance(error, OSError) else error
        finally:
            self._has_ended = True
            for token in list(self._files):
                self._close(token)
            self._hand_over_tasks()
            self._tasks.put(None)

    def _hand_over_tasks(self) -> None:
        """Called just before the loop sleeps, so that no task slows the next attempt's start."""
        for task in self._new_tasks:
            self._tasks.put(task)
        self._new_tasks.clear()

    def _gather(self) -> None:
        """Sleep until there are events, and give them to the scheduler."""
        wake, signals = self._wake_reader.fileno(), self._signals.descriptors()
        poller = zmq.Poller()
        for source in (self.server.socket, wake, *signals, *self.launcher.descriptors()):
            poller.register(source, zmq.POLLIN)
        timeout = 0 if self._must_poll_launcher else int(1000 * _TICK)
        self._hand_over_tasks()
        readable = dict(poller.poll(timeout))
        if wake in readable:
            self._wake_reader.recv(4096)
        if wake in readable or not readable.keys().isdisjoint(signals):
            self._handle(map(m.Signalled, self._signals.take()))
        while self._posted:
            self._handle(self._posted.popleft())
        while self._commands:
            command, checked, outcome = self._commands.popleft()
            try:
                outcome.set_result(self._on_command(command, checked))
            except ConfigError as refusal:
                outcome.set_exception(refusal)
        # Requests come first, so that an attempt's last reports are in before its end is.
        for request in self.server.take():
            if isinstance(used := request.message, FilesUsed):
                self.source.learn(used.modules)
            self._handle([request])
        self._must_poll_launcher = False
        for event in self.launcher.take(readable):
            self._on_launcher_event(event)

    def _on_command(self, command: SteeringCommand, checked: Checked) -> bool:
        """Returns whether it takes effect in this run. A `ConfigError` changes nothing."""
        event: m.Event
        search = self.tasks.stores.get(SEARCH)
        if not search and command.kind != "set":
            return False
        if isinstance(number := command.trial, int) and command.kind == "cancel":
            if (id := TrialId(SEARCH, number)) not in self.scheduler.trials:
                if checked.is_repeat:
                    return True
                raise ConfigError(f"trial {number} is not running; it may have just ended")
            event = m.RuledOut(id, CANCELLED)
        else:
            settings, slots = self.settings.but(**checked.settings), None
            if isinstance(self.launcher, LocalLauncher):
                check_limits(settings.limits)
            if settings.n_jobs != self.settings.n_jobs:
                refuse_jobs_with_carried(search and search.hooks.carried, settings)
                self.launcher.resize(settings.n_jobs)
                slots = count_slots(self.launcher, settings)
                self._must_poll_launcher = True
            self.settings = settings
            event = m.Steered(settings, checked.manifest.steering.added, slots)
        for line in checked.said:
            self.bus.display(events.Notice(f"sweep {command.kind}: {line}", warning=False))
        self._handle([event])
        return isinstance(event, m.RuledOut) or not self.scheduler.shutdown.is_draining

    def _on_launcher_event(self, event: base.LauncherEvent) -> None:
        match event:
            case Ended() | base.Lost():
                self._handle([m.Exited(event, self._free_disk())])
            case Usage() if (attempt := self.scheduler.attempts.get(event.token)) and attempt.trial:
                self.bus.display(
                    events.MemoryUsed(attempt.trial.id.number, event.memory), attempt.study
                )
                self._handle([event])
            case NowFrozen() | NotFrozen() | base.Crowded():
                self._handle([event])
            case base.LauncherNotice(text, warning):
                self.bus.display(events.Notice(text, warning))
            case base.LauncherFailed(error):
                self._handle([m.Failed(error)])
            case base.QueueChanged():
                self._all_pending = event.all_pending
                self.bus.display(events.JobsPending(event.pending))
                with contextlib.suppress(OSError, FolderLost):  # It is only for `sweep status`.
                    self.folder.check_not_lost()
                    write_atomically(self.folder.queue, "\n".join(event.pending).encode())

    def _advance(self) -> None:
        """Do what is due without an event: check the folder, tick, and fill the free slots."""
        scheduler, launcher = self.scheduler, self.launcher
        if scheduler.shutdown.is_halting:
            self.tasks.is_halting = True
        is_due = time.monotonic() >= self._next_check
        may_start = launcher.has_room() and scheduler.demand()
        if scheduler.sweep.attempts and not (is_due or may_start):
            return
        self._check_folder_and_socket()
        if is_due:
            self._next_check = time.monotonic() + _TICK
            if scheduler.shutdown.signal:
                self._signals.interrupt_draw()
        declined = 0
        while launcher.has_room() and scheduler.demand() and not declined:
            token, vacancies = secrets.token_hex(TOKEN_SIZE // 2), launcher.vacancies()
            seed = secrets.randbits(32) if self.settings.seed is None else self.settings.seed
            running, thawable = len(scheduler.sweep.attempts), launcher.thawable()
            expects_more = len(vacancies) + running < launcher.jobs and bool(launcher.host)
            self._handle([m.SlotFree(token, seed, vacancies, expects_more, thawable)])
            is_taken = token in scheduler.attempts or len(scheduler.sweep.attempts) > running
            declined = 0 if is_taken else max(1, len(vacancies))
        if launcher.host:
            # A slot with a faulty GPU is kept, or the cluster would give it out again.
            wanted = scheduler.new_slots_wanted(_MOST_EXPECTED)
            launcher.expect(wanted + declined * bool(wanted))

    def _check_folder_and_socket(self) -> None:
        is_stopped = False
        try:
            self.server.repair()
            if not self.scheduler.shutdown.storage_is_lost:
                self.folder.check_not_lost()
                folders = (store.opened.folder for store in list(self.tasks.stores.values()))
                is_stopped = any(each.stop_request.exists() for each in {self.folder, *folders})
        except (OSError, FolderLost) as error:
            self._handle([self._failure(error)])
        self._handle([m.Tick(is_stopped, self._all_pending)])

    def _handle(self, events: Iterable[m.Event]) -> None:
        for event in events:
            follow_ups: list[m.Event] = []
            for action in self.scheduler.handle(event, self._clock.now(), time.time()):
                try:
                    follow_ups += self._carry_out(action)
                except (OSError, StorageError) as error:
                    follow_ups.append(self._failure(error))
                    if isinstance(action, m.StartAttempt):
                        follow_ups.insert(0, m.Exited(base.Lost(action.token, str(error))))
            self._handle(follow_ups)

    def _carry_out(self, action: m.Action) -> list[m.Event]:
        """Returns the events that follow at once."""
        match action:
            case m.Respond(request, reply):
                self.server.reply(request, reply)
            case m.SaveMeasurement():
                self._save(action)
            case m.AskPruner(request, id) if (
                mirror := self.tasks.stores[id.study].mirror
            ).can_judge:
                reply = answer(lambda: mirror.should_prune(id.number))
                return [m.PrunerAnswered(request, reply)]
            case m.Task() | m.AskPruner():
                self._new_tasks.append(action)
            case m.StartAttempt():
                return [self._start(action)]
            case Stop() | Freeze() | Thaw():
                self.launcher.send(action)
                self._must_poll_launcher = True
            case m.CloseAttempt(token):
                self._close(token)
            case events.Notice():
                self.bus.display(action)
        return []

    def _start(self, start: m.StartAttempt) -> m.Launched:
        if start.trial is None:
            log = self.folder.scratch / f"{secrets.token_hex(8)}.log"
        else:
            trial = self.tasks.stores[start.trial.study].opened.folder.trial(start.trial.number)
            trial.files.mkdir(parents=True, exist_ok=True)
            log = trial.log
        log.touch()
        self._files[start.token] = _AttemptFiles(log if start.trial is None else None, LeakWatch())
        source = self.source.version()
        order = Start(
            token=start.token,
            log=str(log),
            seed=start.seed,
            limits=start.limits,
            gpu_share=start.gpu_share,
        )
        self.launcher.start(order, start.allocation)
        self._must_poll_launcher = True
        return m.Launched(start.token, str(log), source, start.allocation)

    def _save(self, save: m.SaveMeasurement) -> None:
        files, number, message = self._files[save.token], save.assignment.number, save.message
        store = self.tasks.stores[save.study]
        measurement = Measurement(
            attempt=save.assignment.attempt,
            step=message.step,
            time=time.time(),
            metrics={REPORTED: message.value} if isinstance(message, Report) else message.metrics,
            host_memory=message.host_memory,
            gpu_memory=message.gpu_memory,
            reported=isinstance(message, Report),
        )
        if not files.metrics:
            self.folder.check_not_lost()
            files.metrics = MetricsFile(store.opened.folder.trial(number).metrics)
        files.metrics.append(measurement)
        if isinstance(message, Report) and self.scheduler.settings.objectives == 1:
            store.mirror.add_report(number, message.step, message.value, save.assignment.attempt)
        self.bus.display(events.Measured(number, measurement), save.study)
        if leak := files.leaks.see(measurement):
            self.bus.warn(f"{TrialId(save.study, number)} {leak}")

    def _close(self, token: str) -> None:
        if files := self._files.pop(token, None):
            with contextlib.suppress(OSError):
                if files.metrics:
                    files.metrics.close()
                if files.first_log:
                    os.unlink(files.first_log)

    def _free_disk(self) -> float:
        try:
            self.folder.check_not_lost()  # A trial that has lost its folder is not to blame.
            return shutil.disk_usage(self.folder.path).free
        except (OSError, FolderLost) as error:
            self._handle([self._failure(error)])
            return float("inf")

    def _failure(self, error: Exception) -> m.Failed:
        return m.Failed(self.folder.explain(error) if isinstance(error, OSError) else error)
