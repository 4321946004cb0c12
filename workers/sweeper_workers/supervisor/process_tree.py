"""One attempt as its supervisor sees it, from its start until its whole process tree is gone."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from sweeper_workers.protocol.orders import (
    Delivered,
    Ended,
    GpuPeak,
    Imported,
    Importing,
    Imports,
    NowFrozen,
    ObjectiveStarted,
    StaleImport,
    Start,
    StopReason,
    Usage,
    Waited,
    WorkerSetup,
)
from sweeper_workers.protocol.wire import Channel, decode
from sweeper_workers.supervisor.freezing import Freezer, FreezingFailed
from sweeper_workers.supervisor.limits import USAGE_INTERVAL, LimitWatch, must_leave_container
from sweeper_workers.system import cgroups, files, memory, processes, signals

_TIME_TO_DUMP_STACKS = 0.25
_SHORT_GRACE = 2.0
"""The grace period of processes with no work to save: a failed rank's peers, and leftovers."""
_RETRY_INTERVAL = 0.05
MAX_LOG_SIZE = 2**30
_KEPT_AT_EACH_END = 32 * 2**20
_SENT_WHOLE = 256 * 2**10
_CHUNK = 8 * 2**20
_BEFORE_CLUE = 256
_AFTER_CLUE = 16 * 2**10
_FINDS_AT_EACH_END = 2

_container = cache(cgroups.KilledTogether.find)


@dataclass
class Rank:
    """One of the processes that a supervisor starts for an attempt."""

    process: processes.Child
    channel: Channel
    done: Delivered | None = None

    @property
    def failed(self) -> bool:
        return self.done.failed if self.done else self.process.status is not None


class ProcessTree:
    """Starts an attempt's ranks, holds them to the limits, and ends all that they started."""

    def __init__(
        self, order: Start, setup: WorkerSetup, launcher: Channel, members: Callable[[], set[int]]
    ) -> None:
        self.token = order.token
        self.ranks: list[Rank] = []
        self._order = order
        self._job = setup.job.model_copy(update={"limits": order.limits or setup.job.limits})
        self._shares_data = setup.shares_data
        self._launcher = launcher
        self._members = members
        self._output = LogFile(order.log)
        self.freezer = Freezer(self._job, order.env, members, self._measure_frozen, launcher.send)
        self._waits: socket.socket | None = None
        self._exited: list[Rank] = []
        self._reason: StopReason | None = None
        self._gpu_peak: int | None = None
        self.is_stopping = self._clearing = False
        self._terminate_at = self._kill_at = self._check_at = self._send_usage_at = math.inf

    def may_begin(self) -> bool:
        """False while an orphan of the same trial, whose coordinator was killed, is still dying."""
        return not self.ranks and not self.is_stopping and self._output.claim()

    def begin(self, ranks: list[Rank], now: float) -> None:
        self.ranks = ranks
        self._oom_kills = memory.oom_kills()
        environments = _torchrun_environments(len(ranks)) if len(ranks) > 1 else [{}]
        port = self._listen_for_waits()
        for rank, env in zip(ranks, environments, strict=True):
            changes = {"env": self._order.env | self.freezer.variables | env, "wait_port": port}
            rank.channel.send(self._order.model_copy(update=changes))
        self._cpu_time = time.process_time()
        self._watch = LimitWatch(self._job.limits, now, guards_container=bool(_container()))
        self._check_at = self._send_usage_at = now + self._watch.interval
        # Forked ranks share one copy of what the supervisor holds; spawned ones have their own.
        self._baseline = memory.anonymous(os.getpid()) * (1 if self._job.fork else len(ranks))

    def descriptors(self) -> list[int]:
        channels = [rank.channel.fileno() for rank in self.ranks if not rank.channel.closed]
        return [*channels, self._waits.fileno()] if self._waits else channels

    def patience(self, now: float) -> float | None:
        """How long the supervisor may sleep if nothing happens."""
        if self._is_frozen:
            return max(0.0, call.deadline - now) if (call := self.freezer.call) else None
        if not self.ranks or self._clearing or signals.CHILD is None:
            return _RETRY_INTERVAL
        kill_at = self._kill_at if self._kill_at > now else now + _RETRY_INTERVAL
        return max(0.0, min(self._check_at, self._terminate_at, kill_at) - now)

    def listen(self, now: float) -> None:
        if self.ranks:
            self._tick(now)
        for rank in self.ranks:
            for note in rank.channel.take():
                match note:
                    case ObjectiveStarted():
                        self._watch.begin(now)
                    case Importing():
                        self._watch.start_import(now)
                    case Imported():
                        self._watch.end_import(now, note.memory)
                    case GpuPeak():
                        self._gpu_peak = max(self._gpu_peak or 0, note.memory)
                    case Imports():
                        self._launcher.send(note)
                    case StaleImport():
                        self._launcher.send(note)
                        self.stop("stale", now, kill=True)
                    case Delivered():
                        rank.done = note
            if rank.process.status is not None and rank not in self._exited:
                self._exited.append(rank)
        if len(self.ranks) > 1 and any(rank.failed for rank in self.ranks):
            self.stop("peer", now)
        if self.ranks and self.ranks[0].done:
            self._kill_at = min(self._kill_at, now + max(self._job.limits.grace, _SHORT_GRACE))

    def stop(self, reason: StopReason, now: float, *, kill: bool = False) -> None:
        if self.freezer.cancel() or kill:
            self._kill_at = now
        if self.is_stopping:
            return
        self.is_stopping = True
        if not (self.ranks and self.ranks[0].done):
            self._reason = reason
        if reason in ("timeout", "stall"):
            self._signal_ranks(signals.DUMP_STACKS)
            now += _TIME_TO_DUMP_STACKS
        grace = self._job.limits.grace
        self._terminate_at = now
        self._kill_at = min(self._kill_at, now + (_SHORT_GRACE if reason == "peer" else grace))

    def supervise(self, now: float) -> Ended | None:
        """Do whatever is due. Returns the evidence once nothing of the attempt is left."""
        if not self.ranks:
            return self._conclude() if self.is_stopping else None
        if len(self._exited) == len(self.ranks):
            if not (leftovers := self._members()):
                return self._conclude()
            self._clear(leftovers, now)
        elif now >= self._check_at and not self._is_frozen:
            self._check_limits(now)
        if now >= self._terminate_at:
            # Only the ranks get SIGTERM, so their `finally` blocks still find their workers alive.
            self._terminate_at = math.inf
            self._signal_ranks(signal.SIGTERM)
        if now < self._kill_at and not self._clearing:
            try:
                self.freezer.advance(now)
            except FreezingFailed as why:
                self._output.note(f"the trial's GPU memory could not be moved: {why}")
                self.stop("freezing", now, kill=True)
        if now >= self._kill_at:
            processes.send_signal(self._members(), signals.KILL)
        return None

    def close(self) -> None:
        self._output.close()
        self.freezer.close()
        if self._waits:
            self._waits.close()
        for rank in self.ranks:
            rank.channel.close()

    @property
    def _is_frozen(self) -> bool:
        return self.freezer.is_frozen and not (self.is_stopping or self._clearing)

    def _held(self, members: set[int]) -> int:
        return memory.of_tree(members, self._baseline, counts_copies=self._shares_data)

    def _measure_frozen(self) -> NowFrozen:
        held = max(0, self._held(members := self._members()))
        peak = max(self._watch.peak_memory, held + sum(map(memory.given_back, members)))
        return NowFrozen(token=self.token, memory=held, peak_memory=peak)

    def _listen_for_waits(self) -> int | None:
        """The port at which the attempt's processes say how long the coordinator kept them."""
        if not (self._job.limits.timeout or self._job.limits.stall):
            return None
        self._waits = socket.socket(type=socket.SOCK_DGRAM)
        self._waits.setblocking(False)
        try:
            self._waits.bind(("127.0.0.1", 0))
        except OSError:  # A sandbox may have no loopback.
            return None
        return int(self._waits.getsockname()[1])

    def _tick(self, now: float) -> None:
        waits = []
        with contextlib.suppress(OSError, ValueError):
            while self._waits:
                waited = decode(self._waits.recv(512), Waited)
                if waited.token == self.token:
                    waits.append((waited.start, waited.end))
        before, self._cpu_time = self._cpu_time, time.process_time()
        self._watch.tick(now, busy=self._cpu_time - before, is_frozen=self._is_frozen, waits=waits)

    def _check_limits(self, now: float) -> None:
        self._tick(now)
        self._check_at = now + self._watch.interval
        if self._output.has_changed():
            self._watch.note_activity(now)
        held = self._held(self._members())
        if (group := _container()) and must_leave_container(held, group.free(), group.limit):
            self.stop("container_memory", now, kill=True)
        used = self._watch.charge(held, now)
        if used is not None and now >= self._send_usage_at:
            self._send_usage_at = now + USAGE_INTERVAL
            self._launcher.offer(Usage(token=self.token, memory=used))
        if not self.ranks[0].done and (reason := self._watch.broken(now)):
            self.stop(reason, now)

    def _clear(self, leftovers: set[int], now: float) -> None:
        if not self._clearing:
            self._clearing = True
            self._kill_at = min(self._kill_at, now + _SHORT_GRACE)
            processes.send_signal(leftovers, signal.SIGTERM)
            processes.send_signal(leftovers, signals.CONTINUE)

    def _signal_ranks(self, number: int | None) -> None:
        alive = (rank.process.pid for rank in self.ranks if rank.process.status is None)
        processes.send_signal(alive, number)
        # A suspended process would not handle the signal.
        processes.send_signal(self._members(), signals.CONTINUE)

    def _conclude(self) -> Ended:
        with contextlib.closing(self):
            if not self.ranks:
                return Ended(token=self.token, stop=self._reason)
            clean = not self._reason and not any(rank.failed for rank in self.ranks)
            peaks = (rank.done.peak_memory for rank in self.ranks if rank.done)
            return Ended(
                token=self.token,
                statuses=tuple(rank.process.status or 0 for rank in self._exited),
                stop=self._reason,
                peak_gpu_memory=self._gpu_peak,
                oom_killed=not clean and memory.oom_kills() > self._oom_kills,
                log="" if clean else self._output.excerpt(self._job.clues),
                peak_memory=max([self._watch.peak_memory, *peaks]),
                import_seconds=self._watch.import_seconds,
                signalled=any(rank.done.signalled for rank in self.ranks if rank.done),
            )


def _torchrun_environments(count: int) -> list[dict[str, str]]:
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(processes.free_port()),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(count)),
    }
    return [
        shared | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
        for rank in range(count)
    ]


class LogFile:
    """An attempt's log file, as its supervisor watches it, bounds it and quotes from it."""

    def __init__(self, path: str) -> None:
        self._descriptor = files.open_to_append(path)
        self._start = 0
        self._seen = (0, 0)

    def claim(self) -> bool:
        """Take the trial's lock, which is this file's. The attempt's output starts here."""
        self._start = os.fstat(self._descriptor).st_size
        return files.try_lock(self._descriptor)

    def has_changed(self) -> bool:
        """A trial with nothing to print shows that it is alive by touching the file."""
        status = os.fstat(self._descriptor)
        seen, self._seen = self._seen, (status.st_size, status.st_mtime_ns)
        if status.st_size > MAX_LOG_SIZE:
            with contextlib.suppress(OSError):
                self._cut_middle(status.st_size)
        return seen != self._seen

    def note(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._descriptor, f"\n[sweeper: {text}]\n".encode())

    def excerpt(self, clues: Sequence[str]) -> str:
        """The attempt's output; if it is long, its end and the surroundings of the clues."""
        size = os.fstat(self._descriptor).st_size
        spans = [(max(self._start, size - _SENT_WHOLE), size)]
        if size - self._start > _SENT_WHOLE:
            finds = self._find([clue.encode() for clue in clues], size)
            spans += [(max(self._start, at - _BEFORE_CLUE), at + _AFTER_CLUE) for at in finds]
        text, position = b"", self._start
        for begin, end in sorted(spans):
            if begin > position:
                text += b"\n[...]\n"
            text += self._read(max(begin, position), end)
            position = max(position, end)
        return text.decode(errors="replace")

    def close(self) -> None:
        os.close(self._descriptor)

    def _find(self, clues: Sequence[bytes], size: int) -> set[int]:
        """Where each clue first occurs, and the last few chunks' last occurrences."""
        first: dict[bytes, int] = {}
        last = {clue: deque[int](maxlen=_FINDS_AT_EACH_END) for clue in clues}
        for begin in range(self._start, size, _CHUNK):
            chunk = self._read(begin, begin + _CHUNK + _BEFORE_CLUE)
            for clue in clues:
                if (at := chunk.find(clue)) >= 0:
                    first.setdefault(clue, begin + at)
                    last[clue].append(begin + chunk.rfind(clue))
        return set(first.values()).union(*last.values())

    def _cut_middle(self, size: int) -> None:
        """One trial that prints in a loop must not fill the disk for all the others."""
        end = self._read(size - _KEPT_AT_EACH_END, size)
        os.ftruncate(self._descriptor, _KEPT_AT_EACH_END)
        os.write(
            self._descriptor, b"\n[sweeper: this log passed 1 GiB; its middle was cut]\n" + end
        )
        self._start = min(self._start, _KEPT_AT_EACH_END)

    def _read(self, begin: int, end: int) -> bytes:
        os.lseek(self._descriptor, begin, os.SEEK_SET)
        return os.read(self._descriptor, max(0, end - begin))
