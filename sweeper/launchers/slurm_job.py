"""What runs inside a Slurm job: the batch script, and the loop around the agent.

What goes wrong before the first trial is printed, and the launcher quotes it from the job's output.
"""

from __future__ import annotations

import contextlib
import math
import os
import shlex
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from sweeper.errors import ConfigError
from sweeper.launchers.agent import (
    Agent,
    CoordinatorLink,
    RequiredFiles,
    allocation_of,
    appears,
    installed_sweeper,
)
from sweeper.launchers.remote import AgentSetup, Dispatch, Relayed, Slot
from sweeper.resources.gpus import MASK
from sweeper_workers.protocol.job import Endpoint
from sweeper_workers.protocol.orders import Ended, Exit, Start, Thaw
from sweeper_workers.protocol.wire import Message, decode, encode
from sweeper_workers.system import signals

_TIME_TO_CONNECT = 15.0
_SIGNAL_DELAY = 1.0
"""Slurm signals a job's processes one by one, so a trial may end this long before we hear it."""

# The working directory leaves the path first, so that a user's random.py cannot shadow ours.
_BOOT = """\
import sys
sys.path[:] = [entry for entry in sys.path if entry]
try:
    from sweeper.launchers.slurm_job import main
except ImportError as error:
    sys.exit(f"{sys.executable} has no Sweeper on this node ({error}): install it there")
main(*sys.argv[1:])
"""

# The trap also fires within sourced files, such as conda's and Lmod's, where commands may fail.
_ON_ERROR = """\
sweeper_status=$?
if [ ${#BASH_SOURCE[@]} -le 1 ]; then
    echo "setup failed with status $sweeper_status: $BASH_COMMAND" >&2
    exit 1
fi"""


class Addresses(Message):
    """How a job finds the launcher. It holds keys, so only its owner may read the file."""

    endpoint: Endpoint
    hosts: tuple[str, ...]
    machine: str


class JobConnected(Message):
    key: str
    id: str
    node: str


class JobSetup(Message):
    """The answer to `JobConnected`. The job checks its node, and then offers each `Slot`."""

    agent: AgentSetup
    shared: RequiredFiles
    sweeper: str
    slots: int
    on_gpus: bool


class JobEnding(Message):
    """Slurm has signalled the job. Its attempts are not to blame, so their ends are not sent."""


class Ping(Message):
    """It needs no answer: that it can be sent shows that the job is connected."""


def batch_script(setup: Sequence[str], addresses: Path) -> str:
    """The script takes the job's key as its argument. Only `setup` is not quoted."""
    python = shlex.quote(sys.executable)
    lines = [
        "#!/bin/bash",
        "sweeper_key=$1; shift",  # A file that `setup` sources would take it for its own argument.
        f"trap {shlex.quote(_ON_ERROR)} ERR",
        *setup,
        "trap - ERR",
        f"sweeper_python=$(command -v {python} || echo python3)",
        f'exec "$sweeper_python" -c {shlex.join([_BOOT, str(addresses)])} "$sweeper_key"',
    ]
    return "\n".join(lines) + "\n"


def main(addresses: str, key: str) -> None:
    try:
        with contextlib.closing(_connect(Path(addresses))) as link:
            JobAgent(link, key).run()
    except ConfigError as error:
        sys.exit(f"this node {error}")


def _connect(path: Path) -> CoordinatorLink:
    if not appears(path):
        raise ConfigError(
            f"does not see {path}: the study folder is not shared, or the run is over"
        )
    addresses = decode(path.read_bytes(), Addresses)
    is_same_machine = addresses.machine == socket.gethostname()
    hosts = [host for host in addresses.hosts if is_same_machine or not host.startswith("127.")]
    return _reach([_at(host, addresses.endpoint) for host in hosts])


def _reach(endpoints: Sequence[Endpoint]) -> CoordinatorLink:
    if link := CoordinatorLink.first_up(endpoints, _TIME_TO_CONNECT):
        return link
    tried = ", ".join(endpoint.address for endpoint in endpoints) or "any address"
    raise ConfigError(
        f"cannot reach the coordinator at {tried}: let nodes connect to any TCP port of that "
        "machine, or start the sweep inside a job"
    )


def _at(host: str, endpoint: Endpoint) -> Endpoint:
    port = endpoint.address.rpartition(":")[2]
    return endpoint.model_copy(update={"address": f"tcp://{host}:{port}"})


class JobAgent:
    """Connects an agent to the launcher, until either the launcher or Slurm ends the job."""

    def __init__(self, link: CoordinatorLink, key: str) -> None:
        self._link = link
        self._key = key
        self._is_ending = False
        self._held: list[tuple[float, Message]] = []

    def run(self) -> None:
        job, node = os.environ["SLURM_JOB_ID"], os.environ["SLURMD_NODENAME"]
        self._send(JobConnected(key=self._key, id=job, node=node))
        if not (setup := self._await_setup()):
            return
        with contextlib.closing(self._open_agent(setup)) as agent:
            signals.handle_stops(signals.ignore)
            self._signals = signals.Wakeup()
            gpus = self._gpus(setup)
            allocation = allocation_of(gpus, setup.agent.needs.gpus_per_trial, os.environ)
            for number in range(setup.slots):
                self._send(Slot(agent=self._key, number=number, allocation=allocation))
            while self._run_once(agent):
                pass

    def _await_setup(self) -> JobSetup | None:
        while not self._link.events.poll(0):
            if self._link.socket.poll(500):
                try:
                    message = decode(self._link.socket.recv(), Message)
                except ValueError:
                    raise ConfigError("has another Sweeper: install the same one there") from None
                return message if isinstance(message, JobSetup) else None
        return None

    def _open_agent(self, setup: JobSetup) -> Agent:
        if (ours := installed_sweeper()) != setup.sweeper:
            raise ConfigError(
                f"has Sweeper {ours}, and the coordinator has {setup.sweeper}: install the same one"
            )
        setup.shared.check()
        host = self._link.endpoint.address.removeprefix("tcp://").rpartition(":")[0]
        job = setup.agent.job
        job = job.model_copy(update={"endpoint": _at(host, job.endpoint)})
        _reach([job.endpoint]).close()  # Trials use another port, and would wait there for ever.
        cpus = int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
        return Agent(
            setup.agent.model_copy(update={"job": job}),
            setup.shared,
            os.environ,
            cores=max(1, cpus // setup.slots),
            on_gpus=setup.on_gpus,
            path=sys.path,
        )

    def _gpus(self, setup: JobSetup) -> tuple[str, ...]:
        if not setup.on_gpus:
            return ()
        gpus = tuple(filter(None, os.environ.get(MASK, "").split(",")))
        if len(gpus) < (needed := math.ceil(setup.agent.needs.gpus_per_trial)):
            raise ConfigError(
                f"has {MASK}={','.join(gpus)!r} in this job, and a trial takes {needed}: ask for "
                "as many GPUs under `slurm`, or lower `gpus_per_trial`"
            )
        return gpus

    def _run_once(self, agent: Agent) -> bool:
        """Wait a moment, and pass on events and orders. Returns whether to go on."""
        link = self._link
        readable, messages = agent.wait([link.socket, link.events, self._signals.fileno()])
        if self._signals.take() and not self._is_ending:
            self._is_ending = True
            self._send(JobEnding())
            agent.stop_all()
        now = time.monotonic()
        for message in messages:
            if _may_be_slurms_doing(message):
                self._held.append((now + _SIGNAL_DELAY, message))
            elif not (self._is_ending and isinstance(message, Ended | Relayed)):
                self._send(message)
        while self._held and self._held[0][0] <= now and not self._is_ending:
            self._send(self._held.pop(0)[1])
        while link.socket.poll(0):
            match decode(link.socket.recv(), Message):
                case Dispatch(order=Start() | Thaw()) if self._is_ending:
                    pass
                case Dispatch() as dispatch:
                    agent.handle_order(dispatch)
                case Exit():
                    return False
        return link.events not in readable and (bool(agent.running) or not self._is_ending)

    def _send(self, message: Message) -> None:
        self._link.socket.send(encode(message))


def _may_be_slurms_doing(message: Message) -> bool:
    if not isinstance(message, Ended) or message.stop not in (None, "peer"):
        return False
    return message.signalled or any(message.statuses)
