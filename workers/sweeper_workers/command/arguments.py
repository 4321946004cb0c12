"""Works out a trial's command line, for the trial itself and for `sweep show`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from sweeper_workers.command.placeholders import expand, names_used
from sweeper_workers.command.wandb_agent import ARGUMENT_MACROS
from sweeper_workers.protocol.job import Command


def passed_together(
    command: Command, params: Mapping[str, Any], values: Mapping[str, Any]
) -> dict[str, Any]:
    """What `{overrides}` and `{config_file}` hold. `values` are those of all placeholders."""
    # A fallback or derived value with a placeholder of its own reaches the script through that
    # alone.
    used = names_used(command.arguments, values)
    names = [name for name in command.parameters if name in params]
    names += [n for n in (*command.fallbacks, *command.derived) if n in values.keys() - used]
    return {name: values[name] for name in names}


def filled_arguments(
    command: Command,
    values: Mapping[str, Any],
    together: Mapping[str, Any],
    expand_macro: Callable[[str], list[str]] | None,
) -> list[str]:
    """`expand_macro` is for a command from a W&B sweep file."""
    arguments = []
    for part in command.arguments:
        # A value that looks like a macro stays as it is, so the part decides.
        is_macro = part in ARGUMENT_MACROS or "${envvar:" in part
        for filled in expand(part, values, together):
            arguments += expand_macro(filled) if expand_macro and is_macro else [filled]
    return arguments
