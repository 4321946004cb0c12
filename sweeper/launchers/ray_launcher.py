"""Runs trials on a Ray cluster: the coordinator's side, which does not import Ray.

Ray's client takes over signals, prints when it likes, and ends its whole process when the head
node is gone. So it runs in a child process, the driver (ray_driver.py).
"""

from __future__ import annotations

import importlib.util
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Container, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from sweeper.errors import ConfigError, SweeperError
from sweeper.launchers.base import (
    LaunchContext,
    LauncherEvent,
    LauncherFailed,
    Lost,
    ResourceRequest,
)
from sweeper.launchers.remote import AgentSetup, Dispatch, RemoteLauncher, Unusable
from sweeper_workers.protocol.job import Job
from sweeper_workers.protocol.orders import Exit
from sweeper_workers.protocol.wire import Channel, Message, Outbox, wait_readable
from sweeper_workers.system import WINDOWS

_TIME_TO_JOIN = 90.0
_TIME_TO_LEAVE = 20.0
_BOOT = """\
import sys
sys.path[:] = [entry for entry in sys.path if entry] + sys.argv[1:]
from sweeper.launchers.ray_driver import drive
drive()
"""
_ADVICE = "Start Ray on this machine with `ray start`, or remove `ray` to run trials locally."
_OF_THE_MACHINE = (
    *("PATH", "LD_*", "DYLD_*", "LIBRARY_PATH", "CPATH", "CC", "CXX", "LOCPATH", "SSL_CERT_*"),
    *("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "CONDA_*", "LMOD_*", "MODULE*", "BASH_FUNC_*"),
    *("HOME", "USER", "LOGNAME", "SHELL", "HOST", "HOSTNAME", "PWD", "OLDPWD", "_"),
    *("TMPDIR", "TMP", "TEMP", "XDG_*", "DISPLAY", "SSH_*", "DBUS_*", "KRB5CCNAME"),
    *("*_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_HOME", "CUDA_PATH", "CUDA_MPS_*", "NVIDIA_*"),
    *("GPU_DEVICE_ORDINAL", "ROCM_*", "*_SOCKET_IFNAME", "NCCL_IB_HCA"),
    *("SLURM*", "PMI*", "OMPI_*", "KUBERNETES_*", "RAY_*", "PYTHONBREAKPOINT"),
    "SWEEPER_STORAGE",  # It may hold a password, and trials never open the storage.
)


class Join(Message):
    """The first message to the driver."""

    address: str
    runtime_env: dict[str, Any] = {}


class Joined(Message):
    host: str


class Resize(Message):
    jobs: int | Literal["auto"]


class Release(Message):
    """Give this free slot back to Ray."""

    number: int


class SlotsLost(Message):
    """One slot is lost, or with no `number` all the slots of the node.

    A node's slots go in one message, so that no trial is moved from one lost slot to the next.
    """

    node: str
    number: int | None = None
    why: str


class RayLauncher(RemoteLauncher):
    """Passes orders to the driver, and turns what the driver says into events."""

    def __init__(self, address: str, needs: ResourceRequest) -> None:
        if isinstance(needs.gpus, tuple):
            raise ConfigError(
                "gpus: Ray chooses the GPUs, so use `auto` or `none` with `ray`; to keep some of "
                "a node's GPUs out, set CUDA_VISIBLE_DEVICES for its `ray start`"
            )
        super().__init__(needs)
        self._is_open = False
        self._driver = DriverProcess(address)
        self.host: str | None = self._driver.host

    def open(self, job: Job, context: LaunchContext) -> None:
        self._is_open = True
        variables, python = portable(os.environ), sys.executable
        self._driver.outbox.send(
            AgentSetup(
                job=job, context=context, needs=self._needs, variables=variables, python=python
            )
        )

    def expect(self, attempts: int) -> None:
        """Slots are held until the sweep ends."""

    def resize(self, jobs: int | Literal["auto"]) -> None:
        super().resize(jobs)
        if self._is_open:
            self._driver.outbox.send(Resize(jobs=jobs))

    def descriptors(self) -> Iterable[int]:
        return [] if self._driver.channel.closed else [self._driver.channel.fileno()]

    def take(self, readable: Container[int]) -> list[LauncherEvent]:
        if self._driver.channel.fileno() in readable:
            self._listen()
        while self._free and len(self._free) + len(self._busy) > self.jobs:
            self._driver.outbox.send(Release(number=self._free.pop().number))
        return self._take_events()

    def close(self) -> None:
        self._driver.close()

    def _dispatch(self, dispatch: Dispatch) -> None:
        self._driver.outbox.send(dispatch)

    def _listen(self) -> None:
        for message in self._driver.channel.take():
            match message:
                case SlotsLost(node=node, number=number, why=why):
                    self._events += (Lost(token, why) for token in self._remove_slots(node, number))
                case Unusable(why=why):
                    self._events.append(LauncherFailed(ConfigError(f"ray: {why}")))
                case _:
                    self._on_agent_message(message)
        if self._driver.channel.closed:
            lost = "ray: the connection to the cluster is lost; start the sweep again to go on\n"
            output = self._driver.channel.error or self._driver.output()
            self._events.append(LauncherFailed(SweeperError(lost + output)))
            tokens = (*self._busy, *self._slotless)
            self._events += (Lost(token, "the cluster is lost") for token in tokens)
            self._free, self._busy, self._slotless = [], {}, {}


class DriverProcess:
    """Starts the driver, has it join the cluster, and ends it."""

    def __init__(self, address: str) -> None:
        if WINDOWS:
            raise ConfigError("ray: a sweep cannot join a cluster from Windows")
        if not importlib.util.find_spec("ray"):
            raise ConfigError("ray: Ray is not installed; install Sweeper with its `ray` extra")
        request = _request(address)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._start()
        try:
            self.host = self._join(request)
        except BaseException:
            self._process.kill()
            self.close()
            raise

    def output(self) -> str:
        """The end of what Ray has printed."""
        start = max(0, os.fstat(self._log.fileno()).st_size - 2000)
        return os.pread(self._log.fileno(), 2000, start).decode(errors="replace").strip()

    def close(self) -> None:
        try:
            self.outbox.send(Exit())
            while not self.channel.closed and self._is_readable(_TIME_TO_LEAVE):
                self.channel.take()
        finally:
            self._process.kill()
            self._process.wait()
            self.outbox.close()
            self._log.close()

    def _start(self) -> None:
        packages = (sys.modules[name] for name in ("sweeper", "sweeper_workers"))
        roots = [str(Path(package.__path__[0]).parent) for package in packages]
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *roots],
                # Ray puts this folder first on its actors' path, so it must hold no user's code.
                cwd=Path(sys.executable).parent,
                # Under `uv run`, Ray would upload that folder and build an environment from it.
                env={**os.environ, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"},
                stdin=theirs.fileno(),
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )
        self.channel = Channel(ours)
        self.outbox = Outbox(self.channel)

    def _join(self, request: Join) -> str:
        self.outbox.send(request)
        match self.channel.receive() if self._is_readable(_TIME_TO_JOIN) else None:
            case Joined(host=host):
                return host
            case Unusable(why=why):
                pass
            case _:
                why = f"Ray did not answer\n{self.output()}".strip()
        raise ConfigError(f"ray: cannot join `{request.address}`: {why}\n{_ADVICE}")

    def _is_readable(self, patience: float) -> bool:
        return bool(wait_readable([self.channel.fileno()], patience))


def _request(address: str) -> Join:
    """A script that is connected already has chosen the cluster, and its runtime environment."""
    ray, runtime_env = sys.modules.get("ray"), {}
    if ray and ray.is_initialized() and not ray.util.client.ray.is_connected():
        context = ray.get_runtime_context()
        if address in ("auto", context.gcs_address):
            address, runtime_env = context.gcs_address, dict(context.runtime_env)
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    # Given `local`, Ray would start a cluster.
    if not re.fullmatch(r"auto|[^/\s]+:\d+", address):
        raise ConfigError(
            f"ray: cannot join `{address}`; give `auto` or the head node's HOST:PORT, and start "
            "the sweep on a machine of the cluster, where trials can reach it"
        )
    return Join(address=address, runtime_env=runtime_env)


def portable(variables: Mapping[str, str]) -> dict[str, str]:
    """Those of the coordinator's variables that mean the same on another machine."""
    return {
        name: value
        for name, value in variables.items()
        if not any(fnmatchcase(name, pattern) for pattern in _OF_THE_MACHINE)
    }
