"""Runs trials in Slurm jobs: keeps as many jobs as there is work for, and replaces lost ones.

A job runs an agent (slurm_job.py) that connects to this launcher and then runs trial after trial.
That connection is what tells that a job has started or gone. Slurm is asked only why.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import re
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, Literal

import psutil
import zmq

from sweeper.errors import ConfigError, SweeperError
from sweeper.launchers.agent import SILENCE, RequiredFiles, installed_sweeper
from sweeper.launchers.base import (
    Crowded,
    LaunchContext,
    LauncherEvent,
    LauncherFailed,
    LauncherNotice,
    Lost,
    QueueChanged,
    ResourceRequest,
)
from sweeper.launchers.remote import (
    AgentSetup,
    Dispatch,
    Relayed,
    RemoteLauncher,
    Slot,
    bind_encrypted,
)
from sweeper.launchers.slurm_commands import JobInfo, SlurmCommands, SlurmError
from sweeper.launchers.slurm_job import (
    Addresses,
    JobConnected,
    JobEnding,
    JobSetup,
    Ping,
    batch_script,
)
from sweeper_workers.protocol.job import Endpoint, Job
from sweeper_workers.protocol.orders import Ended, Exit, NowFrozen, Start, Thaw
from sweeper_workers.protocol.wire import Message, decode, encode

_SHORTEST_POLL, _LONGEST_POLL = 2.0, 30.0
"""Slurm is asked soon after a change, and ever more rarely while nothing changes."""
_TIME_IDLE = 5.0
"""A job is given back after this long without work, so that a pause costs no place in the queue."""
_TIME_TO_LEARN_CAUSE = 10.0
_TIME_TO_EXIT = 10.0
_PATIENCE_WITH_SBATCH = 600.0
_SHORTEST_USEFUL_TIME = 30.0
_NEARLY_ALL = 0.75
_JOB_TRIES = 3
_OVER_MEMORY = re.compile(r"error: .*exceeded .*memory limit", re.IGNORECASE)
"""What Slurm prints where it polls a job's memory, and does not leave that to the kernel."""
_TAKEN_BACK = ("CANCELLED", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL")

_Then = Callable[[Future[Any]], None]


class JobState(Enum):
    SUBMITTED = auto()
    """In the queue, or running its `setup`."""
    CONNECTED = auto()
    ENDING = auto()
    """It takes no more trials, and is stopping those that it has."""
    GONE = auto()
    """Its connection has ended, and Slurm has yet to say why."""


@dataclass(eq=False)
class SlurmJob:
    """What the launcher knows of one job that it has submitted."""

    key: str
    """Sweeper's own name for the job, which may connect before `sbatch` has printed its id."""
    log: Path
    state: JobState = JobState.SUBMITTED
    id: str | None = None
    is_listed: bool = False
    """`sbatch` has returned, so any later `squeue` knows the job."""
    info: JobInfo | None = None
    node: str | None = None
    peer: bytes | None = None
    has_served: bool = False
    starts: int = 0
    was_signalled: bool = False
    ends_at: float = math.inf
    gone_at: float = math.inf
    attempts: dict[str, float] = field(default_factory=dict)
    """For the token of each attempt that has one of its slots, when it got that."""

    def __str__(self) -> str:
        return f"job {self.id} on {self.node}" if self.node else f"job {self.id}"

    def output(self) -> str:
        with contextlib.suppress(OSError), self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - 4000))
            return file.read().decode(errors="replace").strip()
        return ""


def time_worth_starting(durations: Iterable[float], limit: float) -> float:
    """How long a job must have left to be given a trial, going by how long attempts have taken.

    It is at most half the job's time limit, because a longer trial must use checkpoints anyway.
    """
    return min(limit / 2, max([_SHORTEST_USEFUL_TIME, *durations]))


class SlurmLauncher(RemoteLauncher):
    """Submits and cancels jobs, and gives attempts to the agents in those that run."""

    host: str | None = "0.0.0.0"  # Each job finds out which of this machine's addresses it reaches.

    def __init__(self, options: Mapping[str, Any], needs: ResourceRequest) -> None:
        super().__init__(needs)
        self.resize(needs.jobs)
        self._slurm = SlurmCommands(options, needs)
        self._setup_lines: tuple[str, ...] = options.get("setup", ())
        self._sweeper = installed_sweeper()
        self._all: dict[str, SlurmJob] = {}
        self._keys = map(str, itertools.count(1))
        self._calls: deque[tuple[Future[Any], _Then]] = deque()
        self._cleanup = contextlib.ExitStack()
        self._expected = self._failures = 0
        self._durations: deque[float] = deque(maxlen=20)
        self._queue = QueueChanged((), all_pending=False)
        self._surplus_since = self._refused_since = math.inf
        self._polled_at = self._submit_at = self._ping_at = -math.inf
        self._poll_interval = _SHORTEST_POLL
        self._has_failed = False

    def open(self, job: Job, context: LaunchContext) -> None:
        self._setup = AgentSetup(
            job=job, context=context, needs=self._needs, variables={}, python=sys.executable
        )
        stack = self._cleanup
        self._wake_reader, self._wake_writer = map(stack.enter_context, socket.socketpair())
        self._folder = Path(context.scratch, "slurm")
        self._folder.mkdir(mode=0o700)
        addresses = self._folder / "addresses"
        addresses.touch(mode=0o600)
        addresses.write_bytes(encode(_addresses_of(self._listen())))
        self._script = batch_script(self._setup_lines, addresses)
        stack.enter_context(self._slurm.owning_jobs(Path(context.scratch).parent, job.cwd))
        self._thread = ThreadPoolExecutor(1, "sweeper-slurm")
        stack.callback(self._thread.shutdown, cancel_futures=True)
        self._call(self._slurm.cancel_earlier_runs)

    def expect(self, attempts: int) -> None:
        self._expected = attempts

    def resize(self, jobs: int | Literal["auto"]) -> None:
        if jobs == "auto":
            raise ConfigError("n_jobs: with `slurm`, give the number of trials to run at once")
        super().resize(jobs)

    def descriptors(self) -> Iterable[Any]:
        return [self._socket, self._wake_reader.fileno()]

    def take(self, readable: Container[int]) -> list[LauncherEvent]:
        now = time.monotonic()
        if self._wake_reader.fileno() in readable:
            self._wake_reader.recv(4096)
        try:
            self._receive(now)
            while self._calls and self._calls[0][0].done():
                future, then = self._calls.popleft()
                then(future)
            self._watch_jobs(now)
            self._match_jobs_to_work(now)
        except OSError as error:
            self._fail(SweeperError(f"slurm: {error}"))
        self._poll_if_due(now)
        self._report_queue()
        return self._take_events()

    def close(self) -> None:
        with self._cleanup:
            for job in self._all.values():
                self._send(job, Exit())
            deadline = time.monotonic() + _TIME_TO_EXIT
            while time.monotonic() < deadline:
                if not any(self._send(job, Ping()) for job in self._all.values()):
                    break
                time.sleep(0.02)
                while self._socket.poll(0):
                    self._socket.recv_multipart()

    # The connections to the jobs.

    def _listen(self) -> Endpoint:
        context = self._cleanup.enter_context(zmq.Context())
        self._socket = router = self._cleanup.enter_context(context.socket(zmq.ROUTER))
        router.linger = router.sndhwm = 0
        router.router_mandatory = True  # Sending to a job whose connection has ended then fails.
        router.heartbeat_ivl = 1000
        router.heartbeat_timeout = int(1000 * SILENCE)
        return bind_encrypted(router, "0.0.0.0", self._cleanup)

    def _send(self, job: SlurmJob, message: Message) -> bool:
        """Returns whether the job is connected."""
        return job.peer is not None and self._send_to(job.peer, message)

    def _send_to(self, peer: bytes, message: Message) -> bool:
        try:
            self._socket.send_multipart([peer, encode(message)], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def _dispatch(self, dispatch: Dispatch) -> None:
        job = self._all[dispatch.slot.agent]
        order = dispatch.order
        if isinstance(order, Start) or (isinstance(order, Thaw) and order.takes_slot):
            self._expected = max(0, self._expected - isinstance(order, Start))
            job.starts += 1
            job.attempts[order.token] = time.monotonic()
        self._send(job, dispatch)

    def _receive(self, now: float) -> None:
        while self._socket.poll(0):
            peer, *frames = self._socket.recv_multipart()
            job = next((job for job in self._all.values() if job.peer == peer), None)
            try:
                message = decode(b"".join(frames), Message)
            except ValueError as error:
                self._warn(f"{job or 'a job'} sent a message that cannot be read: {error}")
                self._send_to(peer, Exit())
                continue
            if isinstance(message, JobConnected):
                self._on_connected(peer, message)
            elif job:
                self._on_job_message(job, message, now)

    def _on_connected(self, peer: bytes, hello: JobConnected) -> None:
        job = self._all.get(hello.key)
        if not job or job.state is not JobState.SUBMITTED:
            self._send_to(peer, Exit())
            return
        job.state, job.peer, job.id, job.node = JobState.CONNECTED, peer, hello.id, hello.node
        shared = RequiredFiles.set_up(self._setup.job, self._setup.context.scratch)
        setup = JobSetup(
            agent=self._setup,
            shared=shared,
            sweeper=self._sweeper,
            slots=self._slurm.slots_per_job,
            on_gpus=self._slurm.on_gpus,
        )
        self._send(job, setup)
        if job.info is None or job.info.is_pending:  # Its time limit has only now begun to run.
            self._poll_interval = _SHORTEST_POLL

    def _on_job_message(self, job: SlurmJob, message: Message, now: float) -> None:
        match message:
            case Slot():
                job.has_served, self._failures = True, 0
                allocation = replace(message.allocation, place=str(job))
                message = message.model_copy(update={"allocation": allocation})
            case JobEnding():
                job.state, job.was_signalled = JobState.ENDING, True
            case Ended(token=token) | NowFrozen(token=token) | Relayed(event=Lost(token=token)) if (
                token in job.attempts
            ):
                self._durations.append(now - job.attempts.pop(token))
        self._on_agent_message(message)
        if job.state is not JobState.CONNECTED:
            self._withhold_slots(job)

    def _withhold_slots(self, job: SlurmJob) -> None:
        self._free = [slot for slot in self._free if slot.agent != job.key]

    # Jobs that end.

    def _watch_jobs(self, now: float) -> None:
        must_ping = now >= self._ping_at
        if must_ping:
            self._ping_at = now + 0.5
        for job in list(self._all.values()):
            if job.peer and must_ping and not self._send(job, Ping()):
                self._receive(now)  # Its last messages may have come a moment ago.
                self._on_gone(job, now)
            elif job.state is JobState.GONE and now > job.gone_at + _TIME_TO_LEARN_CAUSE:
                self._cancel(job.id)
                self._conclude(job)
            elif job.state is JobState.CONNECTED and self._is_near_its_limit(job, now):
                job.state = JobState.ENDING
                self._withhold_slots(job)
            elif job.state is JobState.ENDING and not job.attempts:
                self._give_back(job)

    def _is_near_its_limit(self, job: SlurmJob, now: float) -> bool:
        """Whether the job has too little time left for another trial.

        A job always gets its first trial, or jobs with a slow `setup` would never run any.
        """
        if not (job.info and job.starts):
            return False
        return job.ends_at - now < time_worth_starting(self._durations, job.info.time_limit)

    def _on_gone(self, job: SlurmJob, now: float) -> None:
        frozen = (token for token in self._remove_slots(job.key) if token not in job.attempts)
        self._events += (Lost(token, f"{job} ended", routine=True) for token in frozen)
        self._send(job, Exit())
        job.state, job.peer, job.gone_at = JobState.GONE, None, min(job.gone_at, now)
        self._poll_interval = _SHORTEST_POLL

    def _conclude(self, job: SlurmJob) -> None:
        """The job has ended. Say what became of its attempts, or why it never ran any."""
        del self._all[job.key]
        state = job.info.state if job.info and job.info.has_ended else "unreachable"
        output = job.output()
        why = f"{job} ended ({state})"
        if not job.has_served:
            if state not in _TAKEN_BACK:
                self._on_failed_job(why, output)
            return
        # Slurm marks a job OUT_OF_MEMORY if it ever killed a trial of it, however it then ended.
        lacked_memory = bool(_OVER_MEMORY.search(output)) or (
            state == "OUT_OF_MEMORY" and not job.was_signalled
        )
        is_routine = not lacked_memory and (job.was_signalled or state != "FAILED")
        if lacked_memory and len(job.attempts) == 1:
            self._events += (Ended(token=token, stop="job_memory") for token in job.attempts)
            return
        limit = job.info.time_limit if job.info else math.inf
        for token, began in job.attempts.items():
            self._warn(f"{why} while it ran a trial")
            told = why if is_routine else f"{why}\n{output}".strip()
            had_all = job.starts == len(job.attempts) or job.gone_at - began > _NEARLY_ALL * limit
            outlasted = state == "TIMEOUT" and had_all
            self._events.append(Lost(token, told, routine=is_routine, outlasted=outlasted))

    def _on_failed_job(self, why: str, output: str) -> None:
        study = self._folder.parents[1]
        output = output or f"It printed nothing. Can that node write to the study folder, {study}?"
        self._failures += 1
        if self._failures < _JOB_TRIES:
            return
        if any(other.has_served for other in self._all.values()):
            self._warn(f"{why} before it ran a trial; going on with the jobs that run\n{output}")
        else:
            self._fail(ConfigError(f"slurm: {why} before it ran a trial\n{output}"))

    def _frozen_in(self, job: SlurmJob) -> tuple[str, ...]:
        return tuple(token for token, slot in self._slotless.items() if slot.agent == job.key)

    def _give_back(self, job: SlurmJob) -> None:
        """Its frozen trials get to save first. This is called again until they have."""
        if frozen := self._frozen_in(job):
            self._events.append(Crowded(frozen))
            return
        self._withhold_slots(job)
        if not self._send(job, Exit()):
            self._cancel(job.id)
        del self._all[job.key]

    # The queue.

    def _jobs_in(self, *states: JobState) -> list[SlurmJob]:
        return [job for job in self._all.values() if job.state in states]

    def _match_jobs_to_work(self, now: float) -> None:
        live = self._jobs_in(JobState.SUBMITTED, JobState.CONNECTED)
        busy = sum(len(job.attempts) for job in live)
        slots = 0 if self._has_failed else min(self.jobs, len(self._busy) + self._expected)
        # A job that is ending still counts while its trials run.
        wanted = math.ceil((slots - len(self._busy) + busy) / self._slurm.slots_per_job)
        self._surplus_since = min(self._surplus_since, now) if len(live) > wanted else math.inf
        if now > self._surplus_since + _TIME_IDLE:
            idle = [job for job in live if job.id and not job.attempts]
            idle.sort(key=lambda job: (job.has_served, len(self._frozen_in(job))))
            for job in idle[: len(live) - wanted]:
                self._give_back(job)
        keeps_failing = self._failures >= _JOB_TRIES and bool(live)
        if len(live) < wanted and not keeps_failing and self._may_submit(now):
            self._submit()

    def _may_submit(self, now: float) -> bool:
        """False until Slurm has answered every call, and said why each job with no trial ended."""
        is_unexplained = any(not job.has_served for job in self._jobs_in(JobState.GONE))
        return now >= self._submit_at and not (self._calls or is_unexplained)

    def _submit(self) -> None:
        key = next(self._keys)
        job = self._all[key] = SlurmJob(key, self._folder / f"{key}.log")

        def on_answer(answer: Future[str]) -> None:
            try:
                job.id, job.is_listed = answer.result(), True
            except SlurmError as error:
                if job.state is JobState.SUBMITTED:
                    self._all.pop(key, None)
                self._on_refusal(error)
            else:
                self._refused_since, self._poll_interval = math.inf, _SHORTEST_POLL
                self._polled_at = max(self._polled_at, time.monotonic() - _SHORTEST_POLL / 2)

        self._call(lambda: self._slurm.submit(self._script, key, job.log), on_answer)

    def _on_refusal(self, error: SlurmError) -> None:
        """The controller may be down for a while, or the user may have as many jobs as allowed."""
        now = time.monotonic()
        self._refused_since = min(self._refused_since, now)
        waited = now - self._refused_since
        self._submit_at = now + min(max(waited, _SHORTEST_POLL), 2 * _LONGEST_POLL)
        if waited > _PATIENCE_WITH_SBATCH and not self._all:
            self._fail(SweeperError(f"slurm: no job can be submitted: {error}"))
        else:
            self._warn(f"a job could not be submitted, and is tried again: {error}")

    def _poll_if_due(self, now: float) -> None:
        if self._all and not self._calls and now >= self._polled_at + self._poll_interval:
            self._polled_at = now
            self._poll_interval = min(_LONGEST_POLL, 1.5 * self._poll_interval)
            self._call(self._slurm.list_jobs, self._on_listing)

    def _on_listing(self, answer: Future[dict[str, JobInfo]]) -> None:
        try:
            listed = answer.result()
        except SlurmError as error:
            self._warn(f"the queue cannot be read for now: {error}")
            return
        now = time.monotonic()
        # A call to `sbatch` that timed out may have made a job after all.
        known = {job.id for job in self._all.values()}
        self._cancel(*(id for id, info in listed.items() if info.is_pending and id not in known))
        for job in [job for job in self._all.values() if job.is_listed]:
            job.info = info = listed.get(job.id or "") or JobInfo("FORGOTTEN")
            job.node, job.ends_at = job.node or info.node, now + info.time_left
            if info.has_ended and not (job.peer and info.state == "FORGOTTEN"):
                self._on_gone(job, now)
                self._conclude(job)
            elif info.can_never_start(self._slurm.time_limits):
                self._fail(ConfigError(f"slurm: {job} can never start: {info.reason}"))

    def _report_queue(self) -> None:
        waiting = self._jobs_in(JobState.SUBMITTED)
        lines = tuple(f"{job}: {job.info.describe()}" for job in waiting if job.info)
        is_waiting = not (self._free or self._busy) and (bool(self._all) or self._expected > 0)
        if (queue := QueueChanged(lines, is_waiting)) != self._queue:
            self._queue = queue
            self._events.append(queue)
        infos = [job.info for job in waiting if job.info and job.info.is_pending]
        if is_waiting and (reasons := sorted({info.reason for info in infos} - {"None"})):
            text = f"slurm: waiting in the queue ({', '.join(reasons)})"
            self._say(LauncherNotice(text, warning=False))

    def _cancel(self, *ids: str | None) -> None:
        if known := [id for id in ids if id]:
            self._call(lambda: self._slurm.cancel(known))

    def _call(self, command: Callable[[], Any], then: _Then = lambda _: None) -> None:
        """Run a command of Slurm's in the background. `take` passes its result on, in order."""
        future = self._thread.submit(command)
        self._calls.append((future, then))
        future.add_done_callback(lambda _: self._wake_writer.send(b"!"))

    def _fail(self, error: SweeperError) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._events.append(LauncherFailed(error))

    def _warn(self, text: str) -> None:
        self._say(LauncherNotice(f"slurm: {text}"))


def _addresses_of(endpoint: Endpoint) -> Addresses:
    """A login node often has several addresses, and its name may resolve to loopback."""
    found = (
        address.address
        for addresses in psutil.net_if_addrs().values()
        for address in addresses
        if address.family == socket.AF_INET
    )
    return Addresses(endpoint=endpoint, hosts=tuple(found), machine=socket.gethostname())
