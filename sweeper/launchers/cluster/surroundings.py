"""A trial's variables and import path: the user's come along, and the machine's stay. Pure."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from sweeper_workers.libraries import is_library_file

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
# With these, a trial that uses Ray itself would pass for the actor that it descends from.
_OF_THE_ACTOR = ("RAY_JOB_ID", "RAY_RAYLET_PID", "RAY_WORKER_ID", "SPT_NOENV")


def portable(variables: Mapping[str, str]) -> dict[str, str]:
    """Those of the coordinator's variables that mean the same on another machine."""
    return {
        name: value
        for name, value in variables.items()
        if not any(fnmatchcase(name, pattern) for pattern in _OF_THE_MACHINE)
    }


def environment_on_node(actors: Mapping[str, str], brought: Mapping[str, str]) -> dict[str, str]:
    return {name: actors[name] for name in actors if name not in _OF_THE_ACTOR} | dict(brought)


def path_on_node(brought: Sequence[str], nodes: Sequence[str]) -> tuple[str, ...]:
    """For a node whose Python is elsewhere: the user's folders, then the node's own libraries."""
    own = [entry for entry in brought if not is_library_file(entry + os.sep)]
    return tuple(dict.fromkeys([*own, *nodes])) if brought else ()
