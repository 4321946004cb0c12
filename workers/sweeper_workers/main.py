"""Where a new interpreter begins, as a fork server, a supervisor or a trial."""

from __future__ import annotations

import os
import sys

from sweeper_workers.protocol.orders import WorkerSetup
from sweeper_workers.protocol.wire import Channel
from sweeper_workers.supervisor.forkserver import ForkServer
from sweeper_workers.supervisor.supervisor import Supervisor
from sweeper_workers.system import interpreters
from sweeper_workers.trial.runner import Runner

_ROLES: dict[str, type[ForkServer | Supervisor | Runner]] = {
    "forkserver": ForkServer,
    "supervisor": Supervisor,
    "trial": Runner,
}


def main(role: str, descriptor: str) -> None:
    channel = Channel(interpreters.inherited_socket(int(descriptor)))
    setup = channel.receive()
    if not isinstance(setup, WorkerSetup):
        return
    job = setup.job
    os.chdir(job.cwd)
    sys.argv[:] = job.argv
    sys.path[:] = job.sys_path or sys.path
    _ROLES[role](channel, setup).run()
