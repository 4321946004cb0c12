"""Finds a framework that trains on one fixed seed, which would make a confirmation worthless.

A script may work its seed out from the trial's in any way. So a seed counts as fixed only when
trials with different seeds of their own have all trained on it.
"""

from __future__ import annotations

from sweeper_workers.protocol.messages import SetSystemAttr
from sweeper_workers.trial.client import Client

_RECENT_SEEDS = "sweeper_framework_seeds"
_USUAL_SEED = 42
"""The default of transformers, and most scripts' choice. It needs no second trial as evidence."""


def doubt_fixed_seed(client: Client, seed: int, fix: str) -> None:
    assignment = client.assignment
    if not assignment.confirms or seed == assignment.seed:
        return
    params = client.read("params")
    if any(type(value) is int and value == seed for value in params.values()):
        return  # The seed is a parameter, to which a confirmation gives its fresh seeds.
    sources = [assignment.seed, *(value for name, value in params.items() if "seed" in name)]
    recent = client.read("study_system_attrs").get(_RECENT_SEEDS, [])
    # A trial that shares one of the sources may have the same seed for that reason.
    others = [
        other
        for other in recent
        if all(ours != theirs for ours, theirs in zip(sources, other["sources"], strict=False))
    ]
    is_usual = seed == _USUAL_SEED and len(sources) == 1
    if (others or is_usual) and all(other["seed"] == seed for other in others):
        client.doubt(
            f"training is seeded with {seed}, not with the trial's seed\n"
            "  The confirmation would repeat one run, and take the copies for fresh seeds.\n"
            f"  {fix}"
        )
    kept = [*others[-1:], {"seed": seed, "sources": sources}]
    client.connection.ask(SetSystemAttr(of="study", key=_RECENT_SEEDS, value=kept))
