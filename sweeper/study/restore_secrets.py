"""Finds the secrets again that study.json leaves out."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sweeper.config.loading import read_values
from sweeper.config.secrets import HIDDEN, hide_password
from sweeper.errors import ConfigError
from sweeper.study.layout import shown
from sweeper.study.manifest import Manifest

STORAGE_VARIABLE = "SWEEPER_STORAGE"


def storage_url(manifest: Manifest, cwd: Path) -> str:
    stored = manifest.storage.address or ""
    if not has_secret(stored):
        return stored
    variable = os.environ.get(STORAGE_VARIABLE)
    for url in (variable, _configured(manifest, cwd).get("storage")):
        if isinstance(url, str) and hide_password(url.strip()) == stored:
            return url.strip()
    if variable:
        return variable  # The database may have moved.
    raise ConfigError(
        f"the password of {stored} is not kept in the study folder; set {STORAGE_VARIABLE} to the"
        " whole URL"
    )


def restored(manifest: Manifest, cwd: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the user gave, with their secrets, but for those now overridden."""
    values = {key: manifest.settings[key] for key in manifest.given if key not in overrides}
    if values.get("storage"):
        values["storage"] = storage_url(manifest, cwd)
    configured = _configured(manifest, cwd)
    if names := values.get("env"):
        env = configured.get("env")
        values["env"] = {
            name: _again(f"env.{name}", env if isinstance(env, dict) else {}, manifest, cwd)
            for name in names
            if f"env.{name}" not in overrides
        }
    if (slurm := values.get("slurm")) and slurm.get("setup") == HIDDEN:
        values["slurm"] = slurm = {key: value for key, value in slurm.items() if key != "setup"}
        if "slurm.setup" not in overrides:
            options = configured.get("slurm")
            options = options if isinstance(options, dict) else {}
            slurm["setup"] = _again("slurm.setup", options, manifest, cwd)
    for key in values.keys() - {"storage", "env"}:
        if has_secret(values[key]):
            values[key] = _again(key, configured, manifest, cwd)
    return values


def _again(key: str, configured: Mapping[str, Any], manifest: Manifest, cwd: Path) -> Any:
    name = key.split(".", 1)[-1]
    was_set = any(
        f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.")
        for other in manifest.origin.overrides
    )
    if name in configured and not (was_set and manifest.origin.config):
        return configured[name]
    if not manifest.origin.config:
        raise ConfigError(
            f"`{key}` may hold a secret, so the study folder does not keep it; "
            + (f"set {name} in the environment" if name != key else "run the Hydra command again")
        )
    config = shown(cwd / manifest.origin.config)
    why = "it was given with `--set`" if was_set else f"it cannot be read from {config}"
    raise ConfigError(
        f"`{key}` may hold a secret, so the study folder does not keep it, and {why};"
        f" give it again with `--set {key}=...`"
    )


def _configured(manifest: Manifest, cwd: Path) -> Mapping[str, Any]:
    if not manifest.origin.config:
        return {"env": dict(os.environ)}  # Only a Hydra application itself can compose its config.
    with suppress(ConfigError):
        return read_values(cwd / manifest.origin.config)
    return {}


def has_secret(value: Any) -> bool:
    """Whether a stored value holds a URL whose password was left out."""
    return any("://" in text and HIDDEN in text for text in texts_in(value))


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
