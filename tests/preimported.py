"""Runs `python -m sweeper ...` in a fork of a process that has already imported Sweeper.

Those imports are half the cost of a small sweep, and the tests run hundreds of sweeps. A test that
gives the command its own input, limits or variables for Python gets a new interpreter instead.
"""

import contextlib
import functools
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile


def _read_at_start(environment):
    """The environment variables that a new interpreter would heed, and a fork would not."""
    prefixes = ("PYTHON", "LD_", "LC_", "LANG", "TZ")
    heeded = (name for name in environment if name.startswith(prefixes) and name != "PYTHONPATH")
    return {name: environment[name] for name in heeded}


_ENVIRONMENT = dict(os.environ)


def can_run(arguments, options):
    return (
        sys.platform == "linux"
        and arguments[:2] == ["-m", "sweeper"]
        and options.keys() <= {"env", "cwd"}
        and _read_at_start(options.get("env", os.environ)) == _read_at_start(_ENVIRONMENT)
    )


class Process:
    """Like `subprocess.Popen` in a new session, with files for its output."""

    def __init__(self, arguments, stdout, stderr, env=os.environ, cwd="."):
        self.args, self.returncode = arguments, None
        self._news, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        request = json.dumps([arguments[2:], os.path.abspath(cwd), dict(env)]).encode()
        with theirs:
            socket.send_fds(_server(), [request], [f.fileno() for f in (theirs, stdout, stderr)])
        self.pid = int(self._news.recv(32))

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._news], [], [], timeout)[0]:
            with self._news:
                self.returncode = int(self._news.recv(32))
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _server():
    """It ends when its input does, which is when the tests do."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    streams = {"stdin": theirs, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with theirs:
        command = [sys.executable, __file__]
        subprocess.Popen(command, env=_ENVIRONMENT, cwd="/", start_new_session=True, **streams)
    return ours


def _serve():
    import sweeper.cli.inspect_commands
    import sweeper.cli.run_commands  # noqa: F401

    gc.freeze()
    requests = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (received := socket.recv_fds(requests, 2**20, 3))[0]:
        request, descriptors, *_ = received
        if not os.fork():
            requests.close()
            _wait_for_a_copy(descriptors[0])
            return _become_the_command(*json.loads(request), *descriptors[1:])
        for descriptor in descriptors:
            os.close(descriptor)
    return None


def _wait_for_a_copy(news):
    """Returns only in the copy. This process sends the copy's id, and later its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        with contextlib.suppress(OSError):
            os.write(news, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    os.write(news, b"%d" % os.getpid())
    os.close(news)


def _become_the_command(arguments, cwd, environment, out, err):
    for number, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), out, err]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.path[0], sys.argv[1:] = cwd, arguments
    sys.path[1:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.orig_argv = [sys.executable, "-m", "sweeper", *arguments]
    runpy.run_module("sweeper", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    sys.path[0] = ""  # The folder of the tests has names that would hide libraries.
    _serve()
