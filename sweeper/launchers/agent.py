"""The agent that runs trials on a node of a cluster, whether Ray or Slurm has put it there.

It checks that the node is like the coordinator's machine, and then runs a local launcher.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from sweeper.errors import ConfigError
from sweeper.launchers import base, remote
from sweeper.launchers.base import Crowded, GpuAllocation, LauncherFailed, LauncherNotice, Lost
from sweeper.launchers.local import LocalLauncher, check_limits
from sweeper.launchers.remote import AgentSetup, Dispatch, Relayed
from sweeper.resources.gpus import MASK, find_gpus
from sweeper_workers import protocol
from sweeper_workers.libraries import is_library_file
from sweeper_workers.protocol.job import Command, Endpoint, Job, Reference
from sweeper_workers.protocol.orders import Ended, Start, Stop
from sweeper_workers.protocol.wire import Message
from sweeper_workers.trial.connection import connect

SILENCE = 30.0
"""An agent that has not heard from the coordinator's machine for this long is cut off."""

_TIME_TO_APPEAR = 5.0
_ADVICE = "put it on storage that every node mounts at that same path"


class RequiredFiles(Message):
    """Files of the coordinator's that a node must see as well."""

    folder: str
    """The agent's scratch folder. It is new, so a mere copy of the study folder cannot have it."""
    cwd: str
    code: dict[str, str]
    """A digest for each path."""

    @classmethod
    def set_up(cls, job: Job, scratch: str) -> RequiredFiles:
        folder = tempfile.mkdtemp(prefix="node-", dir=scratch)
        os.chmod(folder, os.stat(scratch).st_mode)
        code = {path: digest for path in _users_code(job) if (digest := _digest(path))}
        return cls(folder=folder, cwd=job.cwd, code=code)

    def check(self) -> None:
        """On the node: raises a `ConfigError` that says what it lacks."""
        study = Path(self.folder).parents[1]
        if not appears(Path(self.folder)):
            raise ConfigError(f"does not share the study folder {study}: {_ADVICE}")
        try:
            Path(self.folder, "written").touch()
        except OSError as error:
            fix = "trials must run there as the same user"
            raise ConfigError(f"cannot write to {study} ({error.strerror}): {fix}") from None
        if not os.path.isdir(self.cwd):
            raise ConfigError(f"does not have the working directory {self.cwd}: {_ADVICE}")
        for path, digest in self.code.items():
            if (found := _digest(path)) != digest:
                has = "has another" if found else "does not have"
                raise ConfigError(f"{has} {path}: {_ADVICE}")


class CoordinatorLink:
    """An agent's encrypted connection to the coordinator's machine, and whether it still holds.

    ZeroMQ's own thread answers the pings, so a busy coordinator is not taken for a dead one.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._context = zmq.Context()
        self.socket = self._context.socket(zmq.DEALER)
        self.socket.heartbeat_ivl = 1000
        self.socket.heartbeat_timeout = int(1000 * SILENCE)
        self.events = self.socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        """Once the link is up, this is readable only when it has broken."""
        connect(endpoint, self.socket)

    @classmethod
    def first_up(cls, endpoints: Iterable[Endpoint], seconds: float) -> CoordinatorLink | None:
        """Try all the endpoints at once, and keep the first at which the coordinator answers."""
        links = {link.events: link for link in map(cls, endpoints)}
        deadline = time.monotonic() + seconds
        try:
            while (left := deadline - time.monotonic()) > 0:
                for events in zmq.select(list(links), [], [], left)[0]:
                    if recv_monitor_message(events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                        return links.pop(events)
            return None
        finally:
            for link in links.values():
                link.close()

    def close(self) -> None:
        self._context.destroy(linger=200)


class Agent:
    """Carries out a remote launcher's orders. The cluster has chosen the slots and their GPUs."""

    def __init__(
        self,
        setup: AgentSetup,
        shared: RequiredFiles,
        environ: Mapping[str, str],
        *,
        cores: int,
        on_gpus: bool,
        path: Sequence[str],
    ) -> None:
        """`cores` is one slot's share, and `path` is where this node's Python has its libraries."""
        job = setup.job
        check_limits(job.limits, machine="")
        if setup.python != sys.executable:
            job = job.model_copy(update={"sys_path": path_on_node(job.sys_path, path)})
        needs = replace(setup.needs, jobs=1, gpus=() if on_gpus else "none")
        self._launcher = LocalLauncher(needs, cores, {**environ, **setup.variables})
        self._launcher.open(job, replace(setup.context, scratch=shared.folder))
        self.running: set[str] = set()

    def handle_order(self, dispatch: Dispatch) -> None:
        if isinstance(dispatch.order, Start):
            if dispatch.order.limits:  # `sweep set` may have changed them.
                check_limits(dispatch.order.limits, machine="")
            self.running.add(dispatch.order.token)
            self._launcher.start(dispatch.order, dispatch.slot.allocation)
        else:
            self._launcher.send(dispatch.order)

    def stop_all(self) -> None:
        for token in self.running:
            self._launcher.send(Stop(token=token))

    def wait(self, sources: Iterable[Any]) -> tuple[set[Any], list[Message]]:
        """Wait a moment for the trials or for `sources`. Returns the readable, and what to send.

        Raises a `ConfigError` if no trial can be started here.
        """
        events, readable = self._launcher.take(()), set()
        if not events:
            poller = zmq.Poller()
            for source in (*sources, *self._launcher.descriptors()):
                poller.register(source, zmq.POLLIN)
            readable = {source for source, _ in poller.poll(250)}
            events = self._launcher.take(readable)
        messages: list[Message] = []
        for event in events:
            if isinstance(event, Ended | Lost):
                self.running.discard(event.token)
            if isinstance(event, LauncherFailed):
                raise ConfigError(str(event.error))
            if isinstance(event, Lost | Crowded | LauncherNotice):
                messages.append(Relayed(event=event))
            elif isinstance(event, Message):
                messages.append(event)
        return readable, messages

    def close(self) -> None:
        self._launcher.close()


def allocation_of(
    ids: tuple[str, ...], per_trial: float, environ: Mapping[str, str]
) -> GpuAllocation:
    """The GPUs of this node that have those ids, with their memory if it can be read."""
    unmasked = {name: value for name, value in environ.items() if name != MASK}
    try:
        return GpuAllocation.on(find_gpus(ids, unmasked), per_trial) if ids else GpuAllocation()
    except ConfigError:  # If a GPU has gone, its trial will say so.
        return GpuAllocation(ids)


def installed_sweeper() -> str:
    """The version, with a digest of the messages, because two checkouts may have one version."""
    files = sorted(Path(protocol.__file__).parent.glob("*.py"))
    files += map(Path, (base.__file__, remote.__file__, __file__))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files))
    return f"{importlib.metadata.version('sweeper-hpo')} ({digest.hexdigest()[:8]})"


def path_on_node(brought: Sequence[str], nodes: Sequence[str]) -> tuple[str, ...]:
    """For a node whose Python is elsewhere: the user's folders, then the node's own libraries."""
    own = [entry for entry in brought if not is_library_file(entry + os.sep)]
    return tuple(dict.fromkeys([*own, *nodes])) if brought else ()


def _users_code(job: Job) -> Iterator[str]:
    """The files with which loading the objective begins."""
    objective = job.objective
    if isinstance(objective, Reference) and objective.file:
        yield objective.file
    elif isinstance(objective, Command):
        scripts = (word for word in objective.arguments if word.endswith((".py", ".sh")))
        yield from (os.path.join(job.cwd, script) for script in scripts)
    for package in job.own_packages:
        spec = PathFinder.find_spec(package, job.sys_path or [job.cwd])
        if spec and spec.origin and not is_library_file(spec.origin):
            yield spec.origin


def _digest(path: str) -> str | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except (OSError, ValueError):
        return None


def appears(path: Path) -> bool:
    """Whether the path exists, given the time that a network file system takes to show it."""
    deadline = time.monotonic() + _TIME_TO_APPEAR
    while not os.path.exists(path):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
        # NFS remembers that a name was missing until the folder above it is opened again.
        for folder in reversed(path.parents):
            with contextlib.suppress(OSError):
                os.close(os.open(folder, os.O_RDONLY))
    return True
