"""The objective that runs a Hydra application.

The application's script runs from its top as `__main__`, with the trial's parameters as overrides,
exactly as it would for a single run from a shell. `@hydra.main` discards what the function returns,
so a Hydra callback catches that.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import CompactHydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf
from optuna import TrialPruned

from sweeper_workers.command.hydra_refusal import explain_refusal
from sweeper_workers.command.placeholders import hydra_value
from sweeper_workers.command.script import run_as_main
from sweeper_workers.protocol.job import HYDRA_CONFIG, Reference
from sweeper_workers.trial.client import Client, current_client, rank
from sweeper_workers.trial.trial import current_trial

_CONFIG_ATTRIBUTE = "sweeper:hydra_config"


@dataclass(frozen=True)
class _JobEnd:
    result: object
    """What the application's function returned, or the exception that it raised."""
    traceback: TracebackType | None
    """The exception's frames from that function inwards, without Hydra's."""


_job_end: _JobEnd | None = None


def run_application(
    reference: Reference, trial: Any, arguments: Sequence[str] = (), script: str | None = None
) -> object:
    """Runs the application once, and returns what its function returned.

    `arguments` are the flags and overrides that all trials share. `script` is the file to run, if
    that is not the reference's: an installed command, for example.
    """
    client = current_client()
    assert client
    file = script or reference.file
    program = [file] if file else ["-m", reference.module]
    # Hydra would otherwise print an exception and exit, and the trial would lose its cause.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        run_as_main([*program, *arguments, *_overrides(reference.parameters, client)])
    except SystemExit as leaving:
        if leaving.code or not _job_end:
            raise
    except Exception as error:
        if not _job_end and isinstance(error, CompactHydraException):
            if refusal := explain_refusal(str(error)):
                client.doubt(refusal)
            # The config could not be composed. The message says why, and Hydra's frames do not.
            cause = error.__cause__ and error.__cause__.with_traceback(None)
            raise error.with_traceback(None) from cause
        if not (_job_end and error is _job_end.result):
            raise
    if not _job_end:
        raise RuntimeError(f"{program[-1]} ended without calling its @hydra.main function")
    if isinstance(_job_end.result, BaseException):
        raise _job_end.result.with_traceback(_job_end.traceback)
    if _job_end.result is None and not rank():
        raise TypeError("the @hydra.main function returned None; return the value to optimise")
    return _job_end.result


def _overrides(parameters: Sequence[str], client: Client) -> list[str]:
    assignment = client.assignment
    # A later attempt's parameters include those that the application suggested for itself.
    values = {name: assignment.params[name] for name in parameters if name in assignment.params}
    values |= {
        "hydra.mode": "RUN",
        "hydra.run.dir": str(client.files).replace("${", r"\${"),
        "hydra.job.num": assignment.number,
        "hydra.job.id": str(assignment.number),
        "++hydra.callbacks.sweeper._target_": f"{__name__}.{JobWatcher.__name__}",
        # Hydra saves its own config in the trial's folder, and these two may hold secrets.
        "++hydra.sweeper.storage": None,
        "++hydra.sweeper.env": None,
    }
    if rank():
        values["hydra.output_subdir"] = None  # The ranks share the folder, so rank 0 writes it.
    return [f"{name}={hydra_value(value)}" for name, value in values.items()]


class JobWatcher(Callback):
    """Checks the config that the job starts with, and keeps what the job returns."""

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        if not rank() and (client := current_client()):
            _warn_of_edited_config(config, client)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        global _job_end
        result = job_return._return_value  # The public `return_value` would raise an exception.
        frames = result.__traceback__ if isinstance(result, BaseException) else None
        _job_end = _JobEnd(result, frames and frames.tb_next)
        if isinstance(result, TrialPruned):
            # Hydra and the application's own callbacks would call a pruned job a failure.
            job_return.status, job_return.return_value = JobStatus.COMPLETED, None


def _warn_of_edited_config(config: DictConfig, client: Client) -> None:
    """Each trial reads the config files anew, so an edit would silently change later results.

    The study keeps a digest of each top-level key, without the swept values. Trials are compared
    only if they have the same parameters and the same options of config groups.
    """
    trial = current_trial()
    assert trial
    swept = sorted(name.lstrip("+") for name in client.assignment.params)
    options = {k: v for k, v in config.hydra.runtime.choices.items() if not k.startswith("hydra/")}
    whole: Any = OmegaConf.to_container(config, enum_to_str=True)
    unswept = OmegaConf.create({key: value for key, value in whole.items() if key != "hydra"})
    for name in swept:
        if name not in options:
            OmegaConf.update(unswept, name, None)
    plain: Any = OmegaConf.to_container(unswept)
    now = {str(key): _digest(value) for key, value in plain.items()}
    attribute = f"{_CONFIG_ATTRIBUTE}:{_digest([swept, options])}"
    trial.set_user_attr(HYDRA_CONFIG, {attribute: _digest(now)})
    if (before := trial.study.user_attrs.get(attribute)) == now:
        return
    trial.study.set_user_attr(attribute, now)
    if before is not None:
        keys = ", ".join(f"`{key}`" for key in sorted(dict(before.items() ^ now.items())))
        client.warn(
            f"the application's config has changed under {keys} since earlier trials, so results"
            " may not be comparable"
        )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:8]
