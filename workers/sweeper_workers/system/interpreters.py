"""Starts a new Python for the workers."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# The working directory leaves the path first, so that a user's random.py cannot shadow ours.
# Looking for garbage would take a fifth of the time of the import.
_BOOT = """\
import gc, sys
gc.disable()
sys.path[:] = path = [entry for entry in sys.path if entry]
sys.path.append(sys.argv[1])
from sweeper_workers.main import main
sys.path.pop()
gc.freeze()
gc.enable()
main(*sys.argv[2:])
"""


def start(
    role: str, env: Mapping[str, str] | None = None, **options: Any
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Start it as a fork server, a supervisor or a trial, in a session of its own."""
    ours, theirs = socket.socketpair()
    root = str(Path(__file__).parents[2])
    arguments = [sys.executable, "-c", _BOOT, root, role, str(theirs.fileno())]
    with theirs:
        if sys.platform == "win32":
            # A virtual environment's python.exe only starts the real one, so the socket would be
            # shared with the wrong process. This variable tells the real one where it belongs.
            arguments[0] = getattr(sys, "_base_executable", sys.executable)
            env = {**(os.environ if env is None else env), "__PYVENV_LAUNCHER__": sys.executable}
            options.update(stdin=subprocess.PIPE, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP)
            popen = subprocess.Popen(arguments, env=env, **options)
            popen.stdin.write(theirs.share(popen.pid))
            popen.stdin.close()
        else:
            options.update(pass_fds=[theirs.fileno()], start_new_session=True)
            popen = subprocess.Popen(arguments, env=env, **options)
    return popen, ours


def inherited_socket(descriptor: int) -> socket.socket:
    """The other end of the socket that `start` returned."""
    if sys.platform == "win32":
        return socket.fromshare(sys.stdin.buffer.read())
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor)
