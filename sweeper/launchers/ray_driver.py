"""The process that is Ray's client, and holds the sweep's slots.

Each slot is an actor that does nothing but hold a trial's CPUs and GPUs. Each node has one further
actor, which runs the agent (ray_nodes.py). When the driver ends, however it ends, Ray ends all
these actors.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from sweeper.errors import ConfigError
from sweeper.formatting import counted
from sweeper.launchers.ray_launcher import Join, Joined, Release, Resize, SlotsLost
from sweeper.launchers.ray_nodes import ACTOR_TRIES, NodeAgents, NodeInfo, list_nodes
from sweeper.launchers.ray_slots import SlotShape, slots_to_hold
from sweeper.launchers.remote import AgentSetup, Dispatch, Slot, Unusable
from sweeper_workers.protocol.orders import Exit, Usage
from sweeper_workers.protocol.wire import Channel, Message
from sweeper_workers.system import processes, signals

_TIME_TO_CONNECT = 10.0
_SURVEY_INTERVAL = 1.0
_TIME_TO_PLACE = 10.0
_TIME_TO_SCALE_UP = 15 * 60.0
_TIME_TO_MISS_NODE = 0.25
"""How long to wait to see if a lost slot's node is lost too. Ray reports actors one by one."""


def drive() -> None:
    processes.die_with_parent()
    launcher = Channel(socket.socket(fileno=sys.stdin.fileno()))
    if not isinstance(request := launcher.receive(), Join):
        return
    try:
        host = _join(request)
    except Exception as error:
        launcher.send(Unusable(why=str(error.__cause__ or error)))
        return
    # A scheduler signals every process of a job; it is for the coordinator to say what follows.
    signals.handle_stops(signals.ignore)
    launcher.send(Joined(host=host))
    if isinstance(setup := launcher.receive(), AgentSetup):
        asyncio.run(_serve(launcher, setup))
    ray.shutdown()
    launcher.close()


def _join(request: Join) -> str:
    if request.address != "auto":  # Ray would go on trying for minutes.
        host, _, port = request.address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), _TIME_TO_CONNECT).close()
    ray.init(
        request.address,
        runtime_env=request.runtime_env or None,
        log_to_driver=False,
        logging_level=logging.ERROR,
    )
    address: str = ray.util.get_node_ip_address()
    return address


async def _serve(launcher: Channel, setup: AgentSetup) -> None:
    def tell(message: Message) -> None:
        (launcher.offer if isinstance(message, Usage) else launcher.send)(message)

    pool = SlotPool(setup, tell)
    running = asyncio.create_task(pool.run())
    handling = asyncio.create_task(_handle_orders(launcher, pool))
    done, _ = await asyncio.wait([running, handling], return_when=asyncio.FIRST_COMPLETED)
    running.cancel()
    try:
        done.pop().result()
    except ConfigError as error:
        launcher.send(Unusable(why=str(error)))
    await pool.agents.close()


async def _handle_orders(launcher: Channel, pool: SlotPool) -> None:
    readable = asyncio.Event()
    asyncio.get_running_loop().add_reader(launcher.fileno(), readable.set)
    try:
        while not launcher.closed:
            for message in launcher.take():
                if isinstance(message, Exit):
                    return
                pool.handle(message)
            await readable.wait()
            readable.clear()
    finally:
        asyncio.get_running_loop().remove_reader(launcher.fileno())


class SlotPool:
    """Asks Ray for slots, offers each to the launcher, and tells it when one is lost."""

    def __init__(self, setup: AgentSetup, tell: Callable[[Message], None]) -> None:
        self._needs = setup.needs
        self._tell = tell
        self._nodes = list_nodes()
        alive = (node.resources for node in self._nodes.values() if node.alive)
        self._shape = SlotShape.of(self._needs, alive)
        self.agents = NodeAgents(setup, self._shape, tell)
        self._say = self.agents.say
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Task[None]] = {}
        self._placed: set[int] = set()
        self._used: set[int] = set()
        self._failed_actors: list[str] = []
        self._had_slot = self._had_room = time.monotonic()

    async def run(self) -> None:
        """Ends only by raising `ConfigError`, when no trial can ever be started."""
        self._announce()
        while True:
            for slot in [slot for slot, holding in self._asked.items() if holding.done()]:
                self._asked.pop(slot).result()
            self._nodes = await asyncio.to_thread(list_nodes)
            self._explain_idleness(time.monotonic())
            for _ in range(await self._wanted() - len(self._asked)):
                slot = next(self._numbers)
                self._asked[slot] = asyncio.create_task(self._hold(slot))
            await asyncio.sleep(_SURVEY_INTERVAL)

    def handle(self, order: Message) -> None:
        match order:
            case Dispatch():
                self._used.add(order.slot.number)
                self.agents.route(order)
            case Resize():
                # The requests that wait are withdrawn. The launcher releases slots that come free.
                self._needs = replace(self._needs, jobs=order.jobs)
                for slot in self._asked.keys() - self._placed:
                    self._asked.pop(slot).cancel()
            case Release(number=slot) if slot in self._asked:
                self._asked.pop(slot).cancel()

    def _large_enough(self) -> list[NodeInfo]:
        nodes = self._nodes.values()
        return [node for node in nodes if node.alive and self._shape.fits(node.resources)]

    def _capacity(self) -> int:
        fit = (node for node in self._large_enough() if node.id not in self.agents.left_out)
        return sum(self._shape.fits(node.resources) for node in fit)

    async def _wanted(self) -> int:
        if self._needs.jobs != "auto":
            return self._needs.jobs
        placed, used = len(self._placed), len(self._used & self._placed)
        free = self._shape.fits(await asyncio.to_thread(ray.available_resources))
        return slots_to_hold(capacity=self._capacity(), free=free, placed=placed, used=used)

    def _announce(self) -> None:
        if not (capacity := self._capacity()):
            return
        room = f"the cluster has room for {counted(capacity, 'trial')} at once"
        self._say(f"{room}, each with {self._shape}", warning=False)
        if self._needs.jobs != "auto" and self._needs.jobs > capacity:
            self._say(f"`n_jobs` is {self._needs.jobs}, but {room}; more run as nodes join")

    def _explain_idleness(self, now: float) -> None:
        """Says why nothing runs, if nothing does."""
        if self._placed:
            self._had_slot = self._had_room = now
        elif len(self._failed_actors) >= ACTOR_TRIES * max(1, self._capacity()):
            raise ConfigError(f"no actor can be started\n{self._failed_actors[-1]}")
        elif self._capacity():
            self._had_room = now
            if now - self._had_slot > _TIME_TO_PLACE:
                self._say(
                    f"still waiting for {self._shape}: a node is slow to start, or other jobs "
                    "hold them (see `ray status`)"
                )
        elif self._large_enough():
            whys = (self.agents.left_out[node.id] for node in self._large_enough())
            raise ConfigError("\n".join(["no node can run trials", *whys]))
        else:
            lack = (
                f"no node has room for a trial, which takes {self._shape} "
                "(see `ranks_per_trial` and `gpus_per_trial`)"
            )
            if now - self._had_room > _TIME_TO_SCALE_UP:
                raise ConfigError(lack)
            self._say(f"{lack}; waiting {_TIME_TO_SCALE_UP / 60:g} minutes for one to join")

    async def _hold(self, slot: int) -> None:
        left_out = ",".join(self.agents.left_out)
        actor = _RESERVATION.options(
            num_cpus=self._shape.cpus,
            num_gpus=self._shape.gpus,
            label_selector={"ray.io/node-id": f"!in({left_out})"} if left_out else {},
        ).remote()
        try:
            node, gpus, sweeper = await actor.locate.remote()
            self._failed_actors.clear()
            self._placed.add(slot)
            await self._offer(slot, node, gpus, sweeper, actor.hold.remote())
        except RayError as error:
            if slot not in self._placed:
                self._failed_actors.append(str(error).strip())
        finally:
            self._placed.discard(slot)
            ray.kill(actor)

    async def _offer(
        self, slot: int, node: str, gpus: tuple[str, ...], sweeper: str | None, held: ray.ObjectRef
    ) -> None:
        """Offer the slot to the launcher. Returns when the slot is lost."""
        info = self._nodes.get(node) or (await asyncio.to_thread(list_nodes))[node]
        if not (handle := await self.agents.admit(info, sweeper)):
            return
        allocation = await handle.allocation(gpus, self._shape.gpus)
        if handle.serving.done():
            return
        allocation = replace(allocation, place=f"node {info.name}")
        self._tell(Slot(agent=node, number=slot, allocation=allocation))
        holding = asyncio.ensure_future(held)
        try:
            await asyncio.wait([holding, handle.serving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            holding.cancel()
        await asyncio.wait([handle.serving], timeout=_TIME_TO_MISS_NODE)
        if not handle.serving.done():
            self._say(f"lost a slot on node {info.name}; its trial will go on")
            self._tell(SlotsLost(node=node, number=slot, why="its reservation was ended"))


def _reservation_class() -> type:
    """Ray sends a local class whole, so this one works on a node that has no Sweeper."""

    class Reservation:
        """Holds one slot's CPUs and GPUs."""

        def locate(self) -> tuple[str, tuple[str, ...], str | None]:
            """Its node, its GPUs, and the Sweeper that is there."""
            try:
                from sweeper.launchers import agent

                sweeper = agent.installed_sweeper()
            except (ImportError, OSError):
                sweeper = None
            gpus = tuple(map(str, ray.get_gpu_ids()))
            return ray.get_runtime_context().get_node_id(), gpus, sweeper

        def hold(self) -> None:
            """Never returns, so that the caller hears when the actor is gone."""
            threading.Event().wait()

    return Reservation


_RESERVATION: Any = ray.remote(_reservation_class())
