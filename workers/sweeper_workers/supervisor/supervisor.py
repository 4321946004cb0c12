"""A supervisor runs one attempt at a time, and all that descends from it belongs to its slot."""

from __future__ import annotations

import contextlib
import shutil
import socket
import time

from sweeper_workers.protocol.orders import Exit, Freeze, Start, Started, Stop, Thaw, WorkerSetup
from sweeper_workers.protocol.wire import Channel
from sweeper_workers.supervisor.process_tree import ProcessTree, Rank
from sweeper_workers.system import interpreters, processes, signals
from sweeper_workers.trial.runner import Runner

_KILL_INTERVAL = 0.05


class Supervisor:
    """Takes a launcher's orders, and has the next attempt's processes ready ahead of them."""

    def __init__(self, channel: Channel, setup: WorkerSetup) -> None:
        self._launcher = channel
        self._setup = setup
        self._job = setup.job
        self._descendants = processes.Descendants()
        self._attempt: ProcessTree | None = None
        self._spares: list[Rank] = []
        """The next attempt's processes: started and connected, but yet to run any user code."""
        self._told_to_exit = False

    def run(self) -> None:
        processes.adopt_orphans()
        self._wakeup = signals.child_wakeup()
        try:
            while not (self._told_to_exit or self._launcher.closed):
                self._run_once()
        finally:
            self._end_everything()
        if not self._told_to_exit and self._job.private_folder:
            # The coordinator died without removing its folder.
            shutil.rmtree(self._job.private_folder, ignore_errors=True)

    def _run_once(self) -> None:
        attempt = self._attempt
        descriptors = attempt.descriptors() if attempt else []
        timeout = attempt.patience(time.monotonic()) if attempt else None
        self._wakeup.wait([self._launcher.fileno(), *descriptors], timeout)
        self._reap()
        if attempt:
            attempt.listen(time.monotonic())
        self._handle_orders()
        self._supervise()

    def _handle_orders(self) -> None:
        for order in self._launcher.take():
            match order:
                case Start():
                    self._attempt = ProcessTree(order, self._setup, self._launcher, self._members)
                case Stop(token=token, kill=kill) if self._attempt and token == self._attempt.token:
                    self._attempt.stop("order", time.monotonic(), kill=kill)
                case Freeze(token=token) if self._attempt and token == self._attempt.token:
                    if not self._attempt.is_stopping:
                        self._attempt.freezer.freeze(order)
                case Thaw(token=token) if self._attempt and token == self._attempt.token:
                    self._attempt.freezer.thaw()
                case Exit():
                    self._told_to_exit = True

    def _supervise(self) -> None:
        if not (attempt := self._attempt):
            return
        if attempt.may_begin():
            self._start_spares()
            # In this order, a launcher that stops the attempt either hears that it has started,
            # or can be sure that it never will.
            self._launcher.send(Started(pids=tuple(spare.process.pid for spare in self._spares)))
            self._handle_orders()
            if not (attempt.is_stopping or self._told_to_exit or self._launcher.closed):
                ranks, self._spares = self._spares, []
                attempt.begin(ranks, time.monotonic())
                self._start_spares()
        if ended := attempt.supervise(time.monotonic()):
            self._attempt = None
            self._launcher.send(ended)

    def _reap(self) -> None:
        attempt = self._attempt
        started = (*attempt.ranks, attempt.freezer.call) if attempt else ()
        processes.reap(each.process for each in (*started, *self._spares) if each)

    def _members(self) -> set[int]:
        return self._descendants.find(but=[spare.process.pid for spare in self._spares])

    def _start_spares(self) -> None:
        for dead in [spare for spare in self._spares if spare.process.status is not None]:
            dead.channel.close()
            self._spares.remove(dead)
        while len(self._spares) < self._job.ranks:
            self._spares.append(self._fork() if self._job.fork else self._spawn())

    def _fork(self) -> Rank:
        ours, theirs = socket.socketpair()

        def become_trial() -> None:
            self._wakeup.close()
            ours.close()
            for channel in (self._launcher, *(spare.channel for spare in self._spares)):
                channel.close()
            if self._attempt:
                self._attempt.close()
            Runner(Channel(theirs), self._setup).run()

        with theirs:
            return Rank(processes.fork(become_trial), Channel(ours))

    def _spawn(self) -> Rank:
        popen, ours = interpreters.start("trial")
        channel = Channel(ours)
        channel.send(self._setup)
        return Rank(processes.Child(popen.pid, popen), channel)

    def _end_everything(self) -> None:
        while self._descendants.kill():
            self._wakeup.wait([], _KILL_INTERVAL)
            self._reap()
        if self._attempt:
            with contextlib.suppress(OSError):
                self._attempt.close()
