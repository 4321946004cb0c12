"""Recognises Hydra's refusal of an override, which would fail trial after trial."""

from __future__ import annotations

import re

_REFUSAL = re.compile(
    r"Could not (?:override '(?P<key>[^'\n]+)'|find '[^'\n]+'(?=\n+(?:Available opt|Config sea))"
    r"|append to config\. An item is already at '[^'\n]+')"
)


def explain_refusal(output: str) -> str | None:
    """What is wrong and how to mend it, if this output or message holds such a refusal."""
    if not (found := _REFUSAL.search(output)):
        return None
    if key := found["key"]:
        fix = (
            f"Correct the name, or write `+{key}` to add the key.\n"
            "  If only some options of a config group have it, add: when: {GROUP: OPTION}"
        )
    elif "append" in found[0]:
        fix = "Remove the `+` before the name, or write `++`."
    else:
        fix = "Correct the name of that option of the config group."
    return f"Hydra refuses an override: {found[0]}\n  {fix}"
