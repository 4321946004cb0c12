"""The command line of a command or a Hydra application, with the files and variables it needs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sweeper.errors import ConfigError
from sweeper.study.layout import TrialFolder, shown
from sweeper.views.repeat.subject import Subject
from sweeper_workers.command import wandb_agent
from sweeper_workers.command.arguments import filled_arguments, passed_together
from sweeper_workers.command.config_file import read_config_file
from sweeper_workers.command.placeholders import hydra_value, json_text
from sweeper_workers.protocol.job import Command


class WithVariables(str):
    """An argument whose `${envvar:NAME}` are left to the shell, as they may be secrets."""


@dataclass
class Invocation:
    arguments: list[str]
    files: dict[Path, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)


def invocation(subject: Subject, folder: TrialFolder, moved: Mapping[str, Any]) -> Invocation:
    """In the trial's own folder and with nothing `moved`, it is what the trial ran."""
    params = {**subject.params, **moved}
    if not (command := subject.command):
        return Invocation(_hydra_arguments(subject, folder, params))
    try:
        values = subject.own_values(folder) | params | _fallbacks(subject, command)
        together, found, macros = passed_together(command, params, values), Invocation([]), None
        if command.base_config:
            path = config_file_in(folder, command)
            text = _config_text(subject, {n: v for n, v in together.items() if n in moved})
            values["config_file"], found.files[path] = str(path), text
        if command.wandb:
            passed = {name: values[name] for name in (*params, *command.fallbacks)}
            config = wandb_agent.grouped(passed, command.wandb.nested)
            json_file = _add_agents_files(found, subject, folder, config)

            def macros(part: str) -> list[str]:
                if part in wandb_agent.ARGUMENT_MACROS:
                    return wandb_agent.expand(part, config, str(json_file))
                return [WithVariables(part)]

        found.arguments = filled_arguments(command, values, together, macros)
    except KeyError as missing:
        raise ConfigError(
            f"trial {subject.trial.number} has no value for {missing}, which the command needs; it"
            " never ran, or ran another command that was not recorded"
        ) from None
    return found


def config_file_in(folder: TrialFolder, command: Command) -> Path:
    return folder.path / f"config{Path(command.base_config or '').suffix}"


def _fallbacks(subject: Subject, command: Command) -> dict[str, Any]:
    """As in the trial's last attempt. One that never ran has the first of each."""
    values = {name: choices[0] for name, choices in command.fallbacks.items()}
    values |= {ladder.name: ladder.value for ladder in subject.trial.record.rung}
    if (of := command.micro_batch_of) is not None:
        batch_size = subject.params[of] if isinstance(of, str) else of
        values["grad_accum"] = batch_size // values.setdefault("micro_batch", batch_size)
    return values


def _config_text(subject: Subject, moved: Mapping[str, Any]) -> str:
    """The trial's own copy is the one to go by, since `base_config` may have been edited."""
    assert subject.command
    path = config_file_in(subject.folder, subject.command)
    try:
        config = read_config_file(path)
        for name in sorted(moved, key=len):
            config.set(name, moved[name])
    except ValueError as error:
        raise ConfigError(f"{shown(path)}, the trial's config file, {error}") from None
    return config.text() if moved else path.read_text(encoding="utf-8")


def _add_agents_files(
    found: Invocation, subject: Subject, folder: TrialFolder, config: Mapping[str, Any]
) -> Path:
    """The run gets no id, so that it does not find what the trial saved under its own."""
    json_file, yaml_file = folder.path / "wandb.json", folder.path / "wandb.yaml"
    if subject.command and "${args_json_file}" in subject.command.arguments:
        found.files[json_file] = json_text(config)
    found.files[yaml_file] = wandb_agent.config_yaml(config)
    found.env = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DIR": str(folder.files),
        "WANDB_SWEEP_ID": re.sub(r"\W", "-", subject.study.study.study_name, flags=re.ASCII),
        "WANDB_SWEEP_PARAM_PATH": str(yaml_file),
    }
    return json_file


def _hydra_arguments(subject: Subject, folder: TrialFolder, params: Mapping[str, Any]) -> list[str]:
    reference, shared = subject.reference, subject.setting("objective_args") or {}
    assert reference
    file = shared.get("script") or reference.file
    names = (*(subject.setting("space") or ()), *(subject.setting("derived") or ()))
    values = {name: params[name] for name in names if name in params} | {
        "hydra.mode": "RUN",
        "hydra.run.dir": str(folder.files.resolve()).replace("${", r"\${"),
        "hydra.job.num": subject.trial.number,
        "hydra.job.id": str(subject.trial.number),
    }
    return [
        subject.run.executable or "python",
        *([subject.relative(file)] if file else ["-m", reference.module]),
        *shared.get("arguments", ()),
        *(f"{name}={hydra_value(value)}" for name, value in values.items()),
    ]
