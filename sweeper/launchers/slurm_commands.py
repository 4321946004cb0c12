"""Calls `sbatch`, `squeue`, `scancel` and `sinfo` for one run of a sweep. These calls wait.

The jobs of a run share a name, NAME-STUDY-RUN, where STUDY is a digest of the study folder's path.
Only jobs that have this study's digest and belong to this user are ever listed or cancelled.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sweeper.errors import ConfigError
from sweeper.launchers.base import ResourceRequest
from sweeper.launchers.forkserver import close_in_forks
from sweeper.resources.gpus import trials_per_gpu
from sweeper_workers.protocol.wire import Channel

_TIME_TO_ANSWER = 120.0
_TIME_TO_COME_BACK = 60.0
_TIME_TO_CANCEL = 20.0
_PASSING_TROUBLE = re.compile(r"Unable to contact|timed out|temporarily|Zero Bytes|try again", re.I)
_NO_NODE = re.compile(r"node.* (not available|busy)", re.I)
_NEVER_STARTS = re.compile(r"NeverSatisfied|InvalidAccount|ReservationDeleted")
_NEVER_IN_THIS_PARTITION = re.compile(
    r"BadConstraints|Partition(Config|NodeLimit|TimeLimit)|use this partition|InvalidQOS"
    r"|(Account|QOS)NotAllowed|Max\w+Per(Job|Node|Limit)|QOSMin"
)
"""Limits on one job. Those on a user or a group pass when other jobs end."""
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "TIMEOUT", "FORGOTTEN"),  # The last is ours, for a job that is no longer listed.
)
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
_READ_BY_US = (*_GPU_OPTIONS, "gres", "cpus-per-gpu", "partition", "job-name")
"""The request depends on these options, so also on the `SBATCH_*` variables that give them."""
_EMPTY_JOB = ("--parsable", "--begin=now+600", "--output=/dev/null", "--wrap=true")

# A job inherits the environment. These describe an enclosing job or this machine, would change
# what the commands do or print, or hold a password that trials have no use for.
_NOT_PASSED_ON = (
    *("SLURM_*", "SLURMD_*", "SRUN_*", "PMI*", "SQUEUE_*", "SCANCEL_*", "SINFO_*"),
    *("SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_CLUSTERS", "SBATCH_ERROR"),
    *("*_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "SWEEPER_STORAGE"),
)
_NEEDED_BY_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_HINT")

# `read` returns when the coordinator has closed its end or has died.
_CANCEL_AT_END = """read -r _
for wait in 1 2 4 8 15 30 60 120 300; do scancel "$@" && exit; sleep $wait; done"""


class SlurmError(Exception):
    """A command has failed. The text is Slurm's own."""


@dataclass(frozen=True)
class JobInfo:
    """What `squeue` says of a job. Times are in seconds."""

    state: str
    reason: str = ""
    node: str | None = None
    time_left: float = math.inf
    time_limit: float = math.inf
    partitions: str = ""
    """Their names, with commas between."""

    @property
    def is_pending(self) -> bool:
        return self.state == "PENDING"

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    def can_never_start(self, time_limits: Mapping[str, float]) -> bool:
        """Slurm gives the reason for only one of a job's partitions, and another may run it."""
        limits = [time_limits.get(name, math.inf) for name in self.partitions.split(",")]
        has_no_other = len(limits) == 1 or self.time_limit > max(limits)
        is_shut_out = has_no_other and _NEVER_IN_THIS_PARTITION.search(self.reason)
        return self.is_pending and bool(is_shut_out or _NEVER_STARTS.search(self.reason))

    def describe(self) -> str:
        return f"pending ({self.reason})" if self.is_pending else "starting"


class SlurmCommands:
    """Makes the sweep's settings into a request, has Slurm check it, and manages the jobs."""

    def __init__(self, options: Mapping[str, Any], needs: ResourceRequest) -> None:
        for program in ("sbatch", "squeue", "scancel"):
            if not shutil.which(program):
                raise ConfigError(
                    f"slurm: there is no `{program}` on the PATH; start the sweep on a login node "
                    "of the cluster, or remove `slurm` to run trials on this machine"
                )
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if name in _NEEDED_BY_SLURM or not any(fnmatchcase(name, p) for p in _NOT_PASSED_ON)
        } | _chosen_cluster()
        variables = {option: f"SBATCH_{option.upper().replace('-', '_')}" for option in _READ_BY_US}
        given = {option: self._environment.pop(name, "") for option, name in variables.items()}
        options = {option: value for option, value in given.items() if value} | dict(options)
        self._user = f"--user={os.getuid()}"
        self._held: list[int] = []
        self._prefix = str(options.get("job-name", "sweep"))
        options = {key: value for key, value in options.items() if key not in ("setup", "job-name")}
        listing = self._ask_at_start("sinfo", "--noheader", "--all", "--format=%P|%l|%G")
        partitions = [line.split("|") for line in listing.splitlines() if line.count("|") == 2]
        self.time_limits = {name.rstrip("*"): seconds_in(limit) for name, limit, _ in partitions}
        """By partition, in seconds."""
        with_gpus = sorted({name for name, _, resources in partitions if _lists_gpus(resources)})
        has_gpus = _names_gpus(options) or any(_is_used(name, options) for name in with_gpus)
        self.on_gpus = needs.gpus != "none" and (has_gpus or needs.requires_gpus)
        self.slots_per_job = trials_per_gpu(needs.gpus_per_trial) if self.on_gpus else 1
        gpus = math.ceil(needs.gpus_per_trial) if self.on_gpus else 0
        self._request = sbatch_arguments(options, cpus=needs.ranks * self.slots_per_job, gpus=gpus)
        try:
            self._check_request()
        except ConfigError as error:
            if has_gpus or not self.on_gpus:
                raise
            those = ", ".join(name.rstrip("*") for name in with_gpus) or "there are none"
            raise ConfigError(
                f"{error}\n`gpus_per_trial` is set, and the partition has no GPUs: set `partition` "
                f"to one that has ({those}), or set `gpus: none` to run on the CPU"
            ) from None

    @contextlib.contextmanager
    def owning_jobs(self, study: Path, cwd: str) -> Iterator[None]:
        """Jobs may be submitted in this block. All are cancelled after it, even after `kill -9`."""
        self._cwd = cwd
        self._study = hashlib.sha256(os.fsencode(study.resolve())).hexdigest()[:10]
        self._name = f"{self._prefix}-{self._study}-{secrets.token_hex(3)}"
        ours, theirs = socket.socketpair()
        with theirs:
            watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _CANCEL_AT_END, "sh", self._user, f"--name={self._name}"],
                env=self._environment,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        # Each command inherits the socket too, so the watchdog also cancels a job that is just
        # being submitted.
        self._held = [ours.fileno()]
        try:
            with contextlib.closing(close_in_forks(Channel(ours))):
                yield
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                watchdog.wait(_TIME_TO_CANCEL)

    def submit(self, script: str, key: str, log: Path) -> str:
        """Returns the job's id. The script gets `key` as its argument."""
        ours = (
            *("--parsable", f"--job-name={self._name}", f"--chdir={self._cwd}"),
            f"--output={str(log).replace('%', '%%')}",
        )
        answer = self._run("sbatch", *self._request, *ours, "/dev/stdin", key, text=script)
        return _job_id_in(answer)

    def list_jobs(self) -> dict[str, JobInfo]:
        """This run's jobs by id, with those that have ended in the last minutes."""
        query = (f"--name={self._name}", "--states=all", "--format=%i|%T|%N|%L|%l|%P|%r")
        rows = (line.split("|", 6) for line in self._squeue(*query) if line.count("|") >= 6)
        return {
            id: JobInfo(state, reason, node or None, seconds_in(left), seconds_in(limit), queues)
            for id, state, node, left, limit, queues, reason in rows
        }

    def cancel(self, ids: Sequence[str]) -> None:
        self._run("scancel", self._user, *ids)

    def cancel_earlier_runs(self) -> None:
        """A coordinator whose whole machine went down has left its jobs in the queue."""
        rows = (line.partition("|") for line in self._squeue("--format=%i|%j"))
        ours = re.compile(rf".*-{self._study}-[0-9a-f]{{6}}")
        if ids := [id for id, _, name in rows if ours.fullmatch(name) and name != self._name]:
            self.cancel(ids)

    def _check_request(self) -> None:
        try:
            self._ask_at_start("sbatch", "--test-only", *self._request, "--wrap=true")
        except ConfigError as error:
            if not _NO_NODE.search(str(error)):
                raise
            # That test also fails while the fitting nodes are down or drained. A real submission
            # fails only if there are none, but Slurm does not look at the nodes for a held job.
            request = [word for word in self._request if word != "--hold"]
            with contextlib.suppress(SlurmError):  # If this job is left, it ends by itself.
                self.cancel([_job_id_in(self._ask_at_start("sbatch", *request, *_EMPTY_JOB))])

    def _ask_at_start(self, *command: str) -> str:
        deadline = time.monotonic() + _TIME_TO_COME_BACK
        while True:
            try:
                return self._run(*command)
            except SlurmError as error:
                if time.monotonic() > deadline or not _PASSING_TROUBLE.search(str(error)):
                    asked = " ".join(word for word in command if word not in _EMPTY_JOB)
                    raise ConfigError(f"slurm: {error}\nThe command was: {asked}") from None
            time.sleep(3)

    def _squeue(self, *query: str) -> list[str]:
        return self._run("squeue", "--noheader", "--all", self._user, *query).splitlines()

    def _run(self, *command: str, text: str = "") -> str:
        try:
            done = subprocess.run(
                command,
                input=os.fsencode(text),
                capture_output=True,
                env=self._environment,
                timeout=_TIME_TO_ANSWER,
                pass_fds=self._held,
                start_new_session=True,  # Ctrl-C is for the coordinator.
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SlurmError(str(error)) from None
        if done.returncode:
            told = (done.stderr or done.stdout).decode(errors="replace").strip()
            raise SlurmError(told or f"{command[0]} ended with status {done.returncode}")
        return done.stdout.decode(errors="replace")


def sbatch_arguments(options: Mapping[str, Any], *, cpus: int, gpus: int) -> list[str]:
    """Each option is one argument, which no shell sees. What the user asked for is kept."""
    asked = dict(options)
    if "cpus-per-gpu" not in asked:
        asked.setdefault("cpus-per-task", cpus)
    if gpus and not _names_gpus(asked):
        asked["gres"] = ",".join(filter(None, [asked.get("gres"), f"gpu:{gpus}"]))
    # One task is the default, and some sites refuse the option. Only this one cannot do without.
    if asked.get("gpus-per-task"):
        asked.setdefault("ntasks", 1)
    # A lost job is replaced by a new one, so Slurm must not bring the old one back as well.
    asked |= {"nodes": 1, "no-requeue": True}
    return [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in asked.items()
        if value is not False
    ]


def seconds_in(text: str) -> float:
    """Reads `squeue`'s [[DAYS-]HOURS:]MINUTES:SECONDS. Anything else means no known limit."""
    if not (found := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text)):
        return math.inf
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _job_id_in(answer: str) -> str:
    """A site's wrapper may print a greeting first."""
    if not (ids := re.findall(r"^(\d+)(?:;.*)?$", answer, re.MULTILINE)):
        raise SlurmError(f"sbatch gave no job id: {answer}")
    return str(ids[-1])


def _chosen_cluster() -> dict[str, str]:
    """The variable with which every command goes to the cluster that `sbatch` would go to."""
    for name in ("SLURM_CLUSTERS", "SBATCH_CLUSTERS"):
        if cluster := os.environ.get(name):
            if "," in cluster or cluster.lower() == "all":
                raise ConfigError(
                    f"slurm: {name} is {cluster!r}, and job ids are unique only within a cluster; "
                    "set it to one cluster"
                )
            return {"SLURM_CLUSTERS": cluster}
    return {}


def _is_used(partition: str, options: Mapping[str, Any]) -> bool:
    """`sinfo` marks the default partition with a star."""
    named = options.get("partition")
    return partition.rstrip("*") in str(named).split(",") if named else partition.endswith("*")


def _names_gpus(options: Mapping[str, Any]) -> bool:
    return any(map(options.get, _GPU_OPTIONS)) or _lists_gpus(str(options.get("gres", "")))


def _lists_gpus(resources: str) -> bool:
    return bool(re.search(r"(^|[,:/])gpu\b", resources))
