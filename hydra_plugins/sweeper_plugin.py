"""Registers Sweeper with Hydra, as `hydra/sweeper=sweeper`.

Hydra imports this module at the start of every application, so it imports nothing of Sweeper until
a sweep begins. The folder has no `__init__.py`, because all of Hydra's plugins share it.
"""

from __future__ import annotations

from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.plugins import sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

_SAMPLER_GROUP = "hydra/sweeper/sampler"
_SAMPLERS_OF_OPTUNA_PLUGIN = ("tpe", "random", "cmaes", "nsgaii", "motpe", "grid", "gp", "qmc")


class SweeperPlugin(sweeper.Sweeper):
    """Hands a multirun to Sweeper, which runs each trial in a fresh process."""

    def __init__(self, **settings: Any) -> None:
        """Hydra passes the keys of `hydra.sweeper`. They are read from the whole config instead."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._multirun = (config, hydra_context.config_loader, task_function)

    def sweep(self, arguments: list[str]) -> None:
        from sweeper.cli.hydra_sweeper import run_multirun

        run_multirun(*self._multirun)


def _register(store: ConfigStore) -> None:
    keys = {
        "defaults": [{"sampler": None}, "_self_"],
        "_target_": f"{__name__}.{SweeperPlugin.__name__}",
        "_recursive_": False,
    }
    # The node takes any key without a `+`, and Sweeper itself refuses those that are no setting.
    node = DictConfig(keys, flags={"struct": False})
    store.store(group="hydra/sweeper", name="sweeper", node=node, provider="sweeper")
    # Files written for Hydra's Optuna plugin choose their sampler from this group. If that plugin
    # is installed, its entries must stay as they are.
    for name in _SAMPLERS_OF_OPTUNA_PLUGIN:
        if store.get_type(f"{_SAMPLER_GROUP}/{name}.yaml") is ObjectType.NOT_FOUND:
            store.store(group=_SAMPLER_GROUP, name=name, node={"name": name}, provider="sweeper")


_register(ConfigStore.instance())
