"""Gives each attempt in a Slurm job a job id of its own.

Scripts take a job for one training. They name their checkpoints after its id and go on from what
they find there, so with the real id one trial would continue another's training.
"""

from __future__ import annotations

import itertools
import os
import secrets
import shlex
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

_NAMES = ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_ARRAY_JOB_ID")
_ABOVE_SLURMS_IDS = 2**26
_SPAN = 2**31 - 2**27
"""Leaves room to count up within 31 bits, because some scripts use the id as a seed."""

# srun needs the real id, and gives it to its tasks. What a task prolog prints replaces it there.
_SRUN = """\
#!/bin/sh
[ -n "$SLURM_TASK_PROLOG" ] || export SLURM_TASK_PROLOG={prolog}
export SWEEPER_ATTEMPT_ID="$SLURM_JOB_ID"
exec env {real_ids} {srun} "$@"
"""
_TASK_PROLOG = """\
#!/bin/sh
[ -z "$SWEEPER_ATTEMPT_ID" ] || printf "export %s=$SWEEPER_ATTEMPT_ID\\n" {names}
"""


class AttemptJobIds:
    """Outside a job it changes nothing. Variables that the `env` setting names are left alone."""

    def __init__(self, inherited: Mapping[str, str], env: Mapping[str, str], scratch: str) -> None:
        self._real = {n: inherited[n] for n in _NAMES if n in inherited and n not in env}
        self._ids = itertools.count(_ABOVE_SLURMS_IDS + secrets.randbelow(_SPAN))
        self.shared: dict[str, str] = {}
        """The variables that all attempts need."""
        path = env.get("PATH") or inherited.get("PATH", os.defpath)
        if "SLURM_JOB_ID" in self._real and (srun := shutil.which("srun", path=path)):
            folder = Path(tempfile.mkdtemp(prefix="bin-", dir=scratch))
            self._wrap_srun(srun, folder)
            self.shared = {"PATH": f"{folder}{os.pathsep}{path}"}

    def for_next_attempt(self) -> dict[str, str]:
        return dict.fromkeys(self._real, str(next(self._ids)))

    def _wrap_srun(self, srun: str, folder: Path) -> None:
        prolog = folder / "sweeper-task-prolog"
        wrapper = _SRUN.format(
            prolog=shlex.quote(str(prolog)),
            real_ids=shlex.join(f"{name}={id}" for name, id in self._real.items()),
            srun=shlex.quote(srun),
        )
        texts = {folder / "srun": wrapper, prolog: _TASK_PROLOG.format(names=" ".join(self._real))}
        for file, text in texts.items():
            file.write_bytes(os.fsencode(text))
            file.chmod(0o700)
