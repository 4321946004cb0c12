"""Runs an agent on each Ray node where the sweep has a slot. The node's slots share a fork server.

`NodeAgents` and `AgentHandle` are in the driver. `Node` is the actor at the other end.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sweeper.errors import ConfigError
from sweeper.launchers.agent import (
    SILENCE,
    Agent,
    CoordinatorLink,
    RequiredFiles,
    allocation_of,
    installed_sweeper,
)
from sweeper.launchers.base import GpuAllocation, LauncherNotice
from sweeper.launchers.ray_launcher import SlotsLost
from sweeper.launchers.ray_slots import Resources, SlotShape
from sweeper.launchers.remote import AgentSetup, Dispatch, Relayed, Unusable
from sweeper_workers.protocol.orders import Exit
from sweeper_workers.protocol.wire import Channel, Message, decode, encode

ACTOR_TRIES = 3
_TIME_TO_EXIT = 15.0
_ACTORS_VARIABLES = ("RAY_JOB_ID", "RAY_RAYLET_PID", "RAY_WORKER_ID", "SPT_NOENV")
"""With these, a trial that uses Ray itself would pass for the actor that it descends from."""


@dataclass(frozen=True)
class NodeInfo:
    id: str
    name: str
    resources: Resources
    alive: bool


def list_nodes() -> dict[str, NodeInfo]:
    """The cluster's nodes by id. This call waits for the head node."""
    return {
        node["NodeID"]: NodeInfo(
            node["NodeID"],
            f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})",
            node["Resources"],
            node["Alive"],
        )
        for node in ray.nodes()
    }


class AgentReady(Message):
    """The node has passed its checks."""


class AgentHandle:
    """The driver's end of one node's actor."""

    serving: asyncio.Task[None]
    """It ends when the actor is gone."""

    def __init__(self, node: str) -> None:
        self.ready: asyncio.Future[None] = asyncio.Future()
        self.orders: asyncio.Queue[Message] = asyncio.Queue()
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        # The constructor gets no secrets, for Ray's head node keeps its arguments.
        self.actor = _NODE.options(scheduling_strategy=there).remote()

    async def allocation(self, gpus: tuple[str, ...], per_trial: float) -> GpuAllocation:
        return await self.actor.allocation.remote(gpus, per_trial) if gpus else GpuAllocation()

    async def pass_orders_on(self) -> None:
        """Send orders one at a time, because an actor with threads takes its calls in any order."""
        with contextlib.suppress(RayError):
            while True:
                await self.actor.handle_order.remote(encode(await self.orders.get()))
        self.serving.cancel()  # An order may be lost, so what the node runs is no longer known.


class NodeAgents:
    """The agents on the nodes where the sweep has slots, and the nodes that it leaves out."""

    def __init__(
        self, setup: AgentSetup, shape: SlotShape, tell: Callable[[Message], None]
    ) -> None:
        self.left_out: dict[str, str] = {}
        """For each node that is left out, a sentence that says why."""
        self._setup = setup
        self._shape = shape
        self._tell = tell
        self._sweeper = installed_sweeper()
        self._handles: dict[str, AgentHandle] = {}
        self._have_served: set[str] = set()
        self._failed_actors = Counter[str]()
        self._closing = False

    async def admit(self, node: NodeInfo, sweeper: str | None) -> AgentHandle | None:
        """The node's handle once it is ready for trials, or None if it will not be."""
        if sweeper != self._sweeper and node.id not in self._handles:
            has = f"Sweeper {sweeper}" if sweeper else "no Sweeper"
            fix = "install the same one in the Python that runs Ray there"
            self._leave_out(node, f"has {has}, and this machine has {self._sweeper}: {fix}")
        if node.id in self.left_out or self._closing:
            return None
        if not (handle := self._handles.get(node.id)):
            shared = RequiredFiles.set_up(self._setup.job, self._setup.context.scratch)
            handle = self._handles[node.id] = AgentHandle(node.id)
            handle.serving = asyncio.create_task(self._serve(node, handle, shared))
        await asyncio.wait([handle.ready, handle.serving], return_when=asyncio.FIRST_COMPLETED)
        return None if handle.serving.done() else handle

    def route(self, dispatch: Dispatch) -> None:
        """Pass the order to its node. If that is gone, the launcher is about to be told so."""
        if handle := self._handles.get(dispatch.slot.agent):
            handle.orders.put_nowait(dispatch)

    def say(self, text: str, *, warning: bool = True) -> None:
        self._tell(Relayed(event=LauncherNotice(f"ray: {text}", warning)))

    async def close(self) -> None:
        self._closing = True
        for handle in self._handles.values():
            handle.orders.put_nowait(Exit())
        if serving := [each.serving for each in self._handles.values() if each.ready.done()]:
            await asyncio.wait(serving, timeout=_TIME_TO_EXIT)

    async def _serve(self, node: NodeInfo, handle: AgentHandle, shared: RequiredFiles) -> None:
        """Pass orders on and events back, until the node's actor is gone."""
        passing = asyncio.create_task(handle.pass_orders_on())
        why_gone, why_unusable = "it was cut off from the coordinator", None
        cores, on_gpus = self._shape.cores(node.resources), bool(self._shape.gpus)
        try:
            async for line in handle.actor.serve.remote(
                self._setup, shared, cores, on_gpus, has_served=node.id in self._have_served
            ):
                match message := decode(await line, Message):
                    case AgentReady():
                        handle.ready.set_result(None)
                    case Unusable():
                        why_unusable = message.why
                    case _:
                        self._tell(message)
        except RayTaskError as error:
            why_unusable = f"cannot run Sweeper\n{error}"
        except RayError as error:
            # Ray says what happened after it has listed the actor's particulars.
            why_gone = str(error).strip().rpartition("\n")[2].strip()
        finally:
            passing.cancel()
            ray.kill(handle.actor)
            self._on_agent_gone(node, why_gone, why_unusable)

    def _on_agent_gone(self, node: NodeInfo, why: str, why_unusable: str | None) -> None:
        """With `why_unusable`, another actor on that node would do no better."""
        handle = self._handles.pop(node.id)
        if self._closing:
            return
        self._tell(SlotsLost(node=node.id, why=why))
        if why_unusable:
            self._leave_out(node, why_unusable)
        elif handle.ready.done():
            self._have_served.add(node.id)
            self.say(f"lost node {node.name}, whose trials will go on: {why}")
        elif node.id not in self._have_served:
            self._failed_actors[node.id] += 1
            if self._failed_actors[node.id] >= ACTOR_TRIES:
                self._leave_out(node, f"cannot run Sweeper: {why}")

    def _leave_out(self, node: NodeInfo, why: str) -> None:
        if node.id not in self.left_out:
            self.left_out[node.id] = f"node {node.name} {why}"
            self.say(f"leaving out node {node.name}, which {why}")


class Node:
    """Runs a node's agent in one thread, as a fork server ends with the thread that started it."""

    def __init__(self) -> None:
        # Unlike os.environ, these are from before Ray set thread counts and masks for the actor.
        variables = psutil.Process().environ()
        self._variables = {k: v for k, v in variables.items() if k not in _ACTORS_VARIABLES}
        self._to_agent, inside = socket.socketpair()
        self._orders = Channel(inside)

    def handle_order(self, line: bytes) -> None:
        self._to_agent.sendall(line + b"\n")

    def allocation(self, ids: tuple[str, ...], per_trial: float) -> GpuAllocation:
        return allocation_of(ids, per_trial, self._variables)

    def serve(
        self, setup: AgentSetup, shared: RequiredFiles, cores: int, on_gpus: bool, has_served: bool
    ) -> Iterator[bytes]:
        """Yields the agent's messages, and ends when no trial of it is left.

        A node that `has_served` reached the coordinator once, and is not left out if it cannot now.
        """
        # Ray blocks some signals in its workers, and trials would inherit that.
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        rays = os.path.dirname(ray.__file__) + os.sep
        path = [entry for entry in sys.path if not entry.startswith(rays)]
        try:
            shared.check()
            if link := CoordinatorLink.first_up([setup.job.endpoint], SILENCE):
                with contextlib.closing(link):
                    agent = Agent(
                        setup, shared, self._variables, cores=cores, on_gpus=on_gpus, path=path
                    )
                    # Ray calls the generator's `send`, which `yield from` would pass on to a `map`.
                    for message in self._run(agent, link):
                        yield encode(message)
            elif not has_served:
                raise ConfigError(
                    f"cannot reach the coordinator at {setup.job.endpoint.address}: "
                    "let nodes connect to any TCP port of that machine"
                )
        except ConfigError as error:
            yield encode(Unusable(why=str(error)))

    def _run(self, agent: Agent, link: CoordinatorLink) -> Iterator[Message]:
        with contextlib.closing(agent):
            yield AgentReady()
            while True:
                readable, messages = agent.wait([link.events, self._orders.fileno()])
                yield from messages
                if link.events in readable:
                    return
                for order in self._orders.take():
                    if not isinstance(order, Dispatch):
                        return
                    agent.handle_order(order)


_NODE: Any = ray.remote(num_cpus=0, max_concurrency=3)(Node)
